// Keeps the cache under its limit, across all the processes that share it.
import { closeSync, constants, openSync, readSync, statfsSync, writeSync } from "node:fs";
import { join } from "node:path";
import { lock } from "../../native/lock.js";
import { parseSize } from "../../units.js";
import type { CacheOptions } from "../types.js";
import { cacheRoot, isDiskFull } from "./directory.js";
import { evict, ifPresent } from "./items.js";

const MiB = 2 ** 20;
/** The rest of the limit covers what is not reserved: indexes, and other processes' unspent grants. */
const USABLE = 0.96;
/** Evicting this far down makes room for a while. */
const AFTER_EVICTION = 0.85;
const RETRY_MS = 1000;

export function cacheLimit(options: CacheOptions): number {
  const fromEnv = process.env.LAZULI_CACHE_LIMIT;
  const chosen = options.cacheLimit ?? (fromEnv ? parseSize(fromEnv, "LAZULI_CACHE_LIMIT") : undefined);
  if (chosen !== undefined) return chosen;
  const disk = ifPresent(() => statfsSync(cacheRoot(options)));
  return disk ? Math.floor((disk.blocks * disk.bsize) / 10) : 1024 * MiB;
}

/** What those who write to the cache need of its `Space`. */
export type Room = Pick<Space, "full" | "spend" | "refused">;

/**
 * Processes add to a shared counter in grants, which they then spend alone. The counter only ever runs high: when it
 * reaches the limit, the files are measured, and evicted if need be.
 */
export class Space {
  readonly limit: number;
  readonly #directory: string;
  #granted = 0;
  #fullUntil = 0;

  constructor(directory: string, limit: number) {
    this.#directory = directory;
    this.limit = limit;
  }

  /** Whether a write was refused just now. */
  get full(): boolean {
    return performance.now() < this.#fullUntil;
  }

  /** Runs `write`, which adds `bytes` to the cache, if there is room. Returns whether it succeeded. */
  spend(bytes: number, write: () => void): boolean {
    if (this.full) return false;
    try {
      if (bytes > this.#granted && !this.#grant(bytes + Math.min(16 * MiB, this.limit / 256))) {
        this.#fullUntil = performance.now() + RETRY_MS;
        return false;
      }
      this.#granted -= bytes;
      write();
      return true;
    } catch (error) {
      this.refused(error);
      return false;
    }
  }

  /** Takes note that the disk failed a write. Reads go on from memory, and writing is tried again shortly. */
  refused(error: unknown): void {
    if (!(error instanceof Error && "syscall" in error)) throw error;
    const evicted = !this.full && isDiskFull(error);
    if (evicted) evict(this.#directory, (size) => Math.min(size * AFTER_EVICTION, size - 64 * MiB));
    this.#fullUntil = performance.now() + RETRY_MS;
  }

  #grant(bytes: number): boolean {
    const fd = openSync(join(this.#directory, "usage"), constants.O_RDWR | constants.O_CREAT, 0o600);
    try {
      lock(fd, "exclusive");
      const usable = this.limit * USABLE;
      const counter = new Float64Array(1);
      readSync(fd, counter, 0, counter.byteLength, 0);
      // A counter that is missing or damaged is measured anew.
      if (!(counter[0] >= 1 && counter[0] + bytes <= usable)) {
        const goal = (size: number) => (size + bytes > usable ? this.limit * AFTER_EVICTION - bytes : size);
        counter[0] = evict(this.#directory, goal).size;
        this.#granted = 0;
      }
      if (counter[0] + bytes > usable) return false;
      counter[0] += bytes;
      writeSync(fd, counter, 0, counter.byteLength, 0);
      this.#granted += bytes;
      return true;
    } finally {
      closeSync(fd);
    }
  }
}
