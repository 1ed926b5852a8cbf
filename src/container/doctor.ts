// What this host has and lacks.
import { closeSync, existsSync } from "node:fs";
import { release } from "node:os";
import { describeError, LazuliError } from "../errors.js";
import { cacheDirectory } from "../image/cache/directory.js";
import type { CacheOptions } from "../image/types.js";
import { isRoot, mountPrivateFuse, openDevFuse } from "../mount/dev-fuse.js";
import { closeSession } from "../mount/session.js";
import { systemLibrary } from "../native/library.js";
import { hasFileSystem } from "../native/mounts.js";
import { findProgram, findRuntime } from "./runtime.js";

export interface Check {
  name: string;
  /** What does not work without it. */
  neededFor: string;
  /** Without it Lazuli is of little use, and `lazuli doctor` fails. */
  essential?: boolean;
  /** Says what it found, or throws an error with the cause and the remedy. */
  probe(): string | Promise<string>;
}

export interface Finding extends Omit<Check, "probe"> {
  ok: boolean;
  detail: string;
  remedy?: string | undefined;
}

export function lacks(problem: string, remedy: string): never {
  throw new LazuliError("HOST", problem, { remedy });
}

function kernelIsAtLeast(major: number, minor: number): boolean {
  const [ours, oursMinor] = release()
    .split(".")
    .map((part) => Number.parseInt(part, 10));
  return ours > major || (ours === major && oursMinor >= minor);
}

function library(file: string, debianPackage: string): string {
  systemLibrary(file, debianPackage);
  return file;
}

async function probeFuse(): Promise<string> {
  if (!kernelIsAtLeast(5, 6)) lacks(`Linux ${release()} is older than 5.6`, "Upgrade the kernel.");
  closeSync(openDevFuse());
  if (!isRoot()) return findProgram("fusermount3") ?? lacks("no fusermount3", "Install it: apt install fuse3.");
  const { session, root } = await mountPrivateFuse();
  closeSession(session);
  closeSync(root);
  return "/dev/fuse";
}

function probeFileSystem(type: string): string {
  if (!isRoot()) lacks("it needs root", "Use sudo.");
  if (!hasFileSystem(type)) lacks(`this kernel offers no ${type}`, `Load it with 'modprobe ${type}'.`);
  return "in the kernel";
}

function probeErofs(): string {
  probeFileSystem("erofs");
  if (!kernelIsAtLeast(5, 16)) lacks(`Linux ${release()} is older than 5.16`, "Upgrade the kernel.");
  if (kernelIsAtLeast(6, 12)) return `Linux ${release()}`;
  if (!existsSync("/dev/loop-control")) lacks("there are no loop devices", "Load them with 'modprobe loop'.");
  return `Linux ${release()}, through loop devices`;
}

export function hostChecks(options: CacheOptions = {}): Check[] {
  return [
    { name: "zstd", neededFor: "everything", essential: true, probe: () => library("libzstd.so.1", "libzstd1") },
    { name: "lz4", neededFor: "lz4_block images", probe: () => library("liblz4.so.1", "liblz4-1") },
    { name: "cache", neededFor: "reading images", essential: true, probe: () => cacheDirectory(options) },
    { name: "fuse", neededFor: "every mount", essential: true, probe: probeFuse },
    { name: "erofs", neededFor: "the faster driver", probe: probeErofs },
    { name: "overlay", neededFor: "containers", probe: () => probeFileSystem("overlay") },
    { name: "runtime", neededFor: "run and optimize", probe: () => findRuntime() },
  ];
}

/** Runs each check in turn. */
export async function diagnose(checks: readonly Check[] = hostChecks()): Promise<Finding[]> {
  const findings: Finding[] = [];
  for (const { probe, ...check } of checks) {
    try {
      findings.push({ ...check, ok: true, detail: await probe() });
    } catch (error) {
      const known = error instanceof LazuliError ? error : undefined;
      findings.push({ ...check, ok: false, detail: known?.message ?? describeError(error), remedy: known?.remedy });
    }
  }
  return findings;
}
