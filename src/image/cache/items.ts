// The cache as a set of items: the files of one folder that share a name up to the first dot.
// Whoever uses an item holds a shared lock on its `.map` file, whose modification time says when it was last used.
import { close, closeSync, lstatSync, openSync, readdirSync, rmSync } from "node:fs";
import { join } from "node:path";
import { hasCode } from "../../errors.js";
import { lock } from "../../native/lock.js";

export interface Item {
  /** The path of its files, without their extensions. */
  stem: string;
  files: string[];
  /** Bytes on disk. */
  size: number;
  lastUsedMs: number;
}

/** Runs `use`, unless a file that it needs is not there. Other processes evict at any time. */
export function ifPresent<T>(use: () => T): T | undefined {
  try {
    return use();
  } catch (error) {
    if (hasCode(error, "ENOENT", "ENOTDIR")) return undefined;
    throw error;
  }
}

/** All items, least recently used first, and the bytes on disk of the whole cache. */
export function scanItems(directory: string): { items: Item[]; size: number } {
  const items = new Map<string, Item>();
  let size = 0;
  const scan = (folder: string) => {
    for (const name of ifPresent(() => readdirSync(folder)) ?? []) {
      const path = join(folder, name);
      const stats = lstatSync(path, { throwIfNoEntry: false });
      if (!stats) continue;
      size += stats.blocks * 512;
      if (stats.isDirectory()) scan(path);
      else if (folder !== directory) {
        const stem = join(folder, name.split(".")[0]);
        const item = items.get(stem) ?? { stem, files: [], size: 0, lastUsedMs: 0 };
        items.set(stem, item);
        item.files.push(path);
        item.size += stats.blocks * 512;
        item.lastUsedMs = Math.max(item.lastUsedMs, stats.mtimeMs);
      }
    }
  };
  scan(directory);
  return { items: [...items.values()].sort((a, b) => a.lastUsedMs - b.lastUsedMs), size };
}

/** Runs `use` while nobody else uses `item`, and returns true; or returns false if somebody does. */
export function whileUnused(item: Item, use: () => void = () => {}): boolean {
  const pin = ifPresent(() => openSync(`${item.stem}.map`, "r"));
  try {
    if (pin !== undefined && !lock(pin, "exclusive-if-free")) return false;
    use();
    return true;
  } finally {
    if (pin !== undefined) closeSync(pin);
  }
}

function remove(item: Item): void {
  // Freeing gigabytes takes a while. It happens at the last close, which is left to another thread.
  const data = ifPresent(() => openSync(`${item.stem}.data`, "r"));
  // The lock goes last. Whoever finds it gone makes a new one, and must not then open data that is about to go.
  const pin = `${item.stem}.map`;
  for (const file of item.files.toSorted((a, b) => Number(a === pin) - Number(b === pin)))
    rmSync(file, { force: true });
  if (data !== undefined) close(data, () => {});
}

/** Removes unused items, oldest first, until the cache holds at most `goal(its size)` bytes. */
export function evict(directory: string, goal: (size: number) => number): { size: number; freed: number } {
  const { items, size } = scanItems(directory);
  const excess = size - goal(size);
  let freed = 0;
  for (const item of items) {
    if (freed >= excess) break;
    if (whileUnused(item, () => remove(item))) freed += item.size;
  }
  return { size: size - freed, freed };
}
