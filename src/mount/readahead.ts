// Turns the kernel's readahead on an EROFS mount off and on. Where /sys is read-only it stays on, which is only slower.
import { closeSync, fstatSync, openSync, readFileSync, writeFileSync } from "node:fs";
import { basename } from "node:path";
import { sysfsPath } from "../native/mounts.js";

/** A `read_ahead_kb` file, and what it held. */
export interface Readahead {
  file: string;
  kilobytes: number;
}

/** `root` is a descriptor of the mount's root, whose inode the kernel holds: no request comes of this. */
export function stopReadahead(root: number): Readahead | undefined {
  try {
    const file = `/sys/class/bdi/${backingName(root)}/read_ahead_kb`;
    const kilobytes = Number(readFileSync(file, "latin1"));
    writeFileSync(file, "0");
    // A loop device keeps its setting from one use to the next.
    return { file, kilobytes: kilobytes || 128 };
  } catch {
    return undefined;
  }
}

export function restoreReadahead({ file, kilobytes }: Readahead): void {
  try {
    writeFileSync(file, String(kilobytes), { flag: "r+" });
  } catch {
    // The mount has ended.
  }
}

/** A block device goes by its number; a mount of files, by the name of its own folder in /sys/fs. */
function backingName(root: number): string {
  const { dev } = fstatSync(root);
  const major = (dev >>> 8) & 0xfff;
  if (major !== 0) return `${major}:${(dev & 0xff) | ((dev >>> 20) << 8)}`;
  const directory = openSync(`/proc/self/fd/${root}`, "r");
  try {
    return basename(sysfsPath(directory) ?? "");
  } finally {
    closeSync(directory);
  }
}
