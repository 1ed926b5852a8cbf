// The verified bytes of one device: in its cache file, or in memory while the cache has no room.
import { fstatSync, ftruncateSync, readSync, writeSync } from "node:fs";
import { type ExtentTable, extentDigest } from "../../format/extents.js";
import { PAGE } from "../../format/tree.js";
import { digest } from "../../native/digest.js";
import { alignUp } from "../../native/struct.js";
import { MemoryBudget } from "../memory-budget.js";
import type { Cache } from "./cache.js";
import type { Entry } from "./entry.js";

const ABSENT = 0;
/** The map on disk says that it was written. That is only a hint: the bytes are checked before their first use. */
const WRITTEN = 1;
const CHECKED = 2;
const IN_MEMORY = 3;

/** Room for the largest read of the largest units. */
export const OVERFLOW_BYTES = 72 * 2 ** 20;
/** What all stores together hold in memory. */
const overflow = new MemoryBudget(OVERFLOW_BYTES);

const ZEROS = Buffer.alloc(PAGE);

let scratch = Buffer.alloc(0);

function scratchOf(size: number): Buffer {
  if (size > 2 ** 20) return Buffer.allocUnsafe(size);
  if (scratch.length === 0) scratch = Buffer.allocUnsafeSlow(2 ** 20);
  return scratch.subarray(0, size);
}

/** Where the extent's room on the device ends: after its padding, if it has any. */
export function paddedEnd({ extents }: ExtentTable, extent: number): number {
  const end = alignUp(extents.deviceOffset[extent] + extents.size[extent], PAGE);
  return extent + 1 < extents.size.length ? Math.min(end, extents.deviceOffset[extent + 1]) : end;
}

export function matches(table: ExtentTable, extent: number, bytes: Buffer): boolean {
  return digest(table.digester, bytes).equals(extentDigest(table, extent));
}

/** Every method takes the device's table, which its owner may drop and load again. */
export class Store {
  readonly #cache: Cache;
  readonly #entry: Entry;
  readonly #states: Uint8Array;
  readonly #memory = new Map<number, Buffer>();

  /** With `sealed`, what the map lists is taken as checked. */
  constructor(cache: Cache, entry: Entry, table: ExtentTable, sealed = false) {
    this.#cache = cache;
    this.#entry = entry;
    this.#states = new Uint8Array(table.extents.size.length);
    const files = entry.files;
    if (!files || this.#states.length === 0) return;
    readSync(files.map, this.#states, 0, this.#states.length, 0);
    const present = sealed ? CHECKED : WRITTEN;
    for (let i = 0; i < this.#states.length; i++) this.#states[i] = this.#states[i] === WRITTEN ? present : ABSENT;
    const end = paddedEnd(table, this.#states.length - 1);
    if (fstatSync(files.data).size < end) cache.space.spend(0, () => ftruncateSync(files.data, end));
  }

  /** Whether the extent is probably here. It costs nothing. */
  seems(extent: number): boolean {
    return this.#states[extent] !== ABSENT;
  }

  /** Whether the extent is here and right, even if another process brought it. */
  has(table: ExtentTable, extent: number): boolean {
    if (this.#states[extent] === IN_MEMORY) this.#holdLongest(extent);
    if (this.#states[extent] >= CHECKED) return true;
    const files = this.#entry.files;
    if (!files) return false;
    const mark = scratchOf(1);
    if (this.#states[extent] === ABSENT && !(readSync(files.map, mark, 0, 1, extent) && mark[0] === WRITTEN)) {
      return false;
    }
    // The padding counts too: a mapping shows it after the end of a file.
    const [offset, size] = [table.extents.deviceOffset[extent], table.extents.size[extent]];
    const padded = scratchOf(paddedEnd(table, extent) - offset);
    const right =
      this.#entry.readData(offset, padded) &&
      ZEROS.compare(padded, size, padded.length, 0, padded.length - size) === 0 &&
      matches(table, extent, padded.subarray(0, size));
    this.#states[extent] = right ? CHECKED : ABSENT;
    return right;
  }

  /** Whether the extent is right, and in the file rather than in memory. */
  hasOnDisk(table: ExtentTable, extent: number): boolean {
    return this.has(table, extent) && this.#states[extent] === CHECKED;
  }

  /** Copies the extent from another image's data, if this host has it. */
  borrow(table: ExtentTable, extent: number): boolean {
    const size = table.extents.size[extent];
    const padded = scratchOf(paddedEnd(table, extent) - table.extents.deviceOffset[extent]);
    const bytes = padded.subarray(0, size);
    if (!this.#cache.borrow(extentDigest(table, extent), bytes, () => matches(table, extent, bytes))) return false;
    this.put(table, extent, extent + 1, padded.fill(0, size));
    return true;
  }

  /** Stores the verified extents from `first` up to `end`, which `bytes` hold as the device does, padding included. */
  put(table: ExtentTable, first: number, end: number, bytes: Buffer): void {
    const { deviceOffset, size } = table.extents;
    const files = this.#entry.files;
    const write = ({ data, map }: NonNullable<typeof files>) => {
      for (let done = 0; done < bytes.length; ) {
        done += writeSync(data, bytes, done, bytes.length - done, deviceOffset[first] + done);
      }
      writeSync(map, Buffer.alloc(end - first, WRITTEN), 0, end - first, first);
    };
    const written = files && this.#cache.space.spend(bytes.length, () => write(files));
    for (let extent = first; extent < end; extent++) {
      this.#forget(extent);
      const at = deviceOffset[extent] - deviceOffset[first];
      if (written) this.#states[extent] = CHECKED;
      else if (this.#states[extent] !== CHECKED) this.#remember(extent, bytes.subarray(at, at + size[extent]));
    }
  }

  #remember(extent: number, bytes: Buffer): void {
    const copy = Buffer.allocUnsafeSlow(bytes.length);
    bytes.copy(copy);
    this.#memory.set(extent, copy);
    this.#states[extent] = IN_MEMORY;
    this.#holdLongest(extent);
  }

  #holdLongest(extent: number): void {
    overflow.add(this.#memory.get(extent) as Buffer, () => this.#forget(extent));
  }

  #forget(extent: number): void {
    const bytes = this.#memory.get(extent);
    if (!bytes) return;
    this.#memory.delete(extent);
    this.#states[extent] = ABSENT;
    overflow.remove(bytes);
  }

  /**
   * Copies the device's bytes from `offset`. They lie in the extents from `first` up to `end`, which it `has`.
   * Returns false if one has left memory since; or, doubting everything, if the file turns out to have been cut short.
   */
  copy(table: ExtentTable, first: number, end: number, offset: number, into: Buffer): boolean {
    const { deviceOffset, size } = table.extents;
    for (let extent = first; extent < end; extent++) if (this.#states[extent] < CHECKED) return false;
    const inside = first < end && deviceOffset[first] <= offset && offset + into.length <= paddedEnd(table, end - 1);
    if (inside && this.#memory.size === 0 && this.#entry.readData(offset, into)) return true;
    into.fill(0);
    for (let extent = first; extent < end; extent++) {
      const from = Math.max(offset, deviceOffset[extent]);
      const part = into.subarray(from - offset, deviceOffset[extent] + size[extent] - offset);
      const held = this.#memory.get(extent);
      if (held) held.copy(part, 0, from - deviceOffset[extent]);
      else if (!this.#entry.readData(from, part)) {
        for (let i = 0; i < this.#states.length; i++) if (this.#states[i] === CHECKED) this.#states[i] = WRITTEN;
        return false;
      }
    }
    return true;
  }

  /** Gives back the memory that it holds. */
  close(): void {
    for (const extent of this.#memory.keys()) this.#forget(extent);
  }
}
