// Where the cache lives. It is private to its owner, and its folder's name is its format version.
import { chmodSync, lstatSync, mkdirSync } from "node:fs";
import { homedir } from "node:os";
import { join, resolve } from "node:path";
import { hasCode, LazuliError } from "../../errors.js";
import type { CacheOptions } from "../types.js";

const FORMAT = "v1";

/** The folder that the user chose, or the default one, as an absolute path. */
export function cacheRoot({ cacheDir }: CacheOptions): string {
  const chosen = cacheDir || process.env.LAZULI_CACHE_DIR;
  if (chosen) return resolve(chosen);
  if (process.geteuid?.() === 0) return "/var/cache/lazuli";
  return join(process.env.XDG_CACHE_HOME || join(homedir(), ".cache"), "lazuli");
}

export function isDiskFull(error: unknown): boolean {
  return hasCode(error, "ENOSPC", "EDQUOT", "EFBIG");
}

/** Creates the cache's folder, unless the disk is full, and returns it. Anything below it may be evicted. */
export function cacheDirectory(options: CacheOptions): string {
  const directory = join(cacheRoot(options), FORMAT);
  const remedy = "Choose another with --cache-dir or LAZULI_CACHE_DIR.";
  try {
    mkdirSync(directory, { recursive: true, mode: 0o700 });
  } catch (cause) {
    if (isDiskFull(cause)) return directory;
    throw new LazuliError("HOST", `the cache folder cannot be made: ${(cause as Error).message}`, { remedy, cause });
  }
  const stats = lstatSync(directory);
  if (stats.uid !== process.geteuid?.()) {
    throw new LazuliError("DENIED", `the cache folder ${directory} belongs to another user`, { remedy });
  }
  if (stats.mode & 0o077) chmodSync(directory, 0o700);
  return directory;
}
