// Looking at the cache, and clearing it.
import { rmSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import type { CacheOptions } from "../types.js";
import { INDEX_FILE } from "./digest-index.js";
import { cacheDirectory, cacheRoot } from "./directory.js";
import { readRecord } from "./entry.js";
import { evict, scanItems, whileUnused } from "./items.js";
import { cacheLimit } from "./space.js";

/** What an image leaves in its own item, as the record `about`. */
export interface About {
  name: string;
  digest: string | undefined;
  /** The items that it uses, its own among them. */
  items: string[];
}

export interface CacheListing {
  directory: string;
  /** Bytes on disk, and the most that are allowed. */
  size: number;
  limit: number;
  /** Images that were opened, latest first. Data that several share counts for each. */
  images: { name: string; digest: string | undefined; size: number; lastUsed: string; inUse: boolean }[];
}

export function listCache(options: CacheOptions = {}): CacheListing {
  const { items, size } = scanItems(cacheDirectory(options));
  const sizes = new Map(items.map((item) => [item.stem, item.size]));
  const images = items.toReversed().flatMap((item) => {
    const record = basename(item.stem).startsWith("image-") && readRecord(`${item.stem}.about`);
    if (!record) return [];
    const about: About = JSON.parse(record.toString());
    const size = [...new Set(about.items)].reduce(
      (sum, name) => sum + (sizes.get(join(dirname(item.stem), name)) ?? 0),
      0,
    );
    const lastUsed = new Date(item.lastUsedMs).toISOString();
    return [{ name: about.name, digest: about.digest, size, lastUsed, inUse: !whileUnused(item) }];
  });
  return { directory: cacheRoot(options), size, limit: cacheLimit(options), images };
}

/** Removes what no open image uses, least recently used first, until at most `keep` bytes are left. */
export function pruneCache(options: CacheOptions & { keep?: number | undefined } = {}): {
  size: number;
  freed: number;
} {
  const directory = cacheDirectory(options);
  const evicted = evict(directory, () => options.keep ?? 0);
  if (scanItems(directory).items.length > 0) return evicted;
  rmSync(join(directory, INDEX_FILE), { force: true });
  const { size } = scanItems(directory);
  return { size, freed: evicted.freed + evicted.size - size };
}
