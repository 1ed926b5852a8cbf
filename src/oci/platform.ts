import { LazuliError } from "../errors.js";
import type { Platform } from "./types.js";

/** Node's and the kernel's names for architectures, and OCI's. */
const ARCHITECTURES = new Map([
  ["x64", "amd64"],
  ["x86_64", "amd64"],
  ["x86-64", "amd64"],
  ["aarch64", "arm64"],
  ["ia32", "386"],
  ["i386", "386"],
]);

/** The variant that is meant when none is given. */
const DEFAULT_VARIANTS = new Map([
  ["amd64", "v1"],
  ["arm64", "v8"],
  ["arm", "v7"],
]);

const architectureOf = (name: string) => ARCHITECTURES.get(name) ?? name;

export function hostPlatform(): Platform {
  return { os: "linux", architecture: process.arch === "ppc64" ? "ppc64le" : architectureOf(process.arch) };
}

/** Reads `os/architecture[/variant]`, or an architecture alone. With no text, this host's platform. */
export function parsePlatform(text?: string): Platform {
  if (text === undefined) return hostPlatform();
  const match = /^(?:([\w-]+)\/)?([\w-]+)(?:\/([\w.-]+))?$/.exec(text.trim().toLowerCase());
  if (!match) throw new LazuliError("USAGE", `"${text}" is not a platform such as linux/amd64 or linux/arm/v7`);
  const [, os = "linux", architecture, variant] = match;
  if (architecture === "linux") return hostPlatform();
  return { os, architecture: architectureOf(architecture), ...(variant && { variant }) };
}

export function formatPlatform({ os, architecture, variant }: Platform): string {
  return variant ? `${os}/${architecture}/${variant}` : `${os}/${architecture}`;
}

/** How far `offered` is from `wanted`: 0 if they are the same, more for an older variant, Infinity if it cannot run. */
export function platformDistance(wanted: Platform, offered: Platform): number {
  const architecture = architectureOf(offered.architecture);
  if (wanted.os !== offered.os || wanted.architecture !== architecture) return Infinity;
  const [want, have] = [wanted, offered].map(({ variant }) => variant || DEFAULT_VARIANTS.get(architecture) || "");
  if (want === have) return 0;
  const gap = Number(want.replace("v", "")) - Number(have.replace("v", ""));
  return gap >= 0 ? gap : Infinity;
}
