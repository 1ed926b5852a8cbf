// A byte range that fills on demand.
import { LazuliError } from "../errors.js";
import { decodeExtentTable, type ExtentTable, extentAt, extentDigest } from "../format/extents.js";
import { retiredBuffer } from "../native/memory.js";
import type { BlobSource } from "../oci/types.js";
import type { Cache } from "./cache/cache.js";
import type { Entry } from "./cache/entry.js";
import { Store } from "./cache/store.js";
import { pacer } from "./pacer.js";
import { Pending } from "./pending.js";

/** Where a device's table and bytes come from. */
export interface DeviceOrigin {
  size: number;
  /** Its files in the cache. */
  entry: Entry;
  source: Pick<BlobSource, "readRange">;
  blob: string;
  /** The blob that holds ZRAN windows which are not in the table. */
  windowBlob: string;
  /** What `fetchTable` takes from the network. */
  tableBytes: number;
  /** The encoded extent table, if it is at hand. */
  table(): Buffer | undefined;
  /** The encoded extent table, checked. */
  fetchTable(): Promise<Buffer>;
}

export interface DeviceEvents {
  /** Stores the unit if it has been fetched but not yet decoded. Returns whether it did. */
  claim(device: Device, unit: number): boolean;
  /** Resolves when these units, which ascend, have arrived. */
  demand(device: Device, units: number[]): Promise<unknown>;
}

type Span = { offset: number; length: number };

/** Came over the network, and has not been read since. */
const FRESH = 1;
const READ = 2;
/** A try fails where the cache has lost one part of a read while it took in another. */
const READ_TRIES = 4;

export class Device {
  readonly origin: DeviceOrigin;
  /** Whether its cache file is known to hold all that the image refers to. */
  sealed: boolean;
  readonly #cache: Cache;
  readonly #events: DeviceEvents;
  #table: ExtentTable | undefined;
  #loading: Promise<ExtentTable> | undefined;
  #store: Store | undefined;
  #use = new Uint8Array(0);
  /** Extents that other images have not been told of yet. */
  #unshared: number[] = [];

  constructor(origin: DeviceOrigin, cache: Cache, events: DeviceEvents, sealed: boolean) {
    this.origin = origin;
    this.#cache = cache;
    this.#events = events;
    this.sealed = sealed;
  }

  /** The table, if it can be had without waiting. */
  get table(): ExtentTable | undefined {
    const encoded = this.#table ? undefined : this.origin.table();
    return encoded ? this.#adopt(encoded) : this.#table;
  }

  /** How much of it is in the cache. */
  get localBytes(): number {
    return this.sealed ? this.origin.size : this.origin.entry.dataBytes;
  }

  /** Present once `table` has been. */
  get store(): Store {
    return this.#store as Store;
  }

  async loadTable(): Promise<ExtentTable> {
    if (this.#loading) return this.#loading;
    const table = this.table;
    if (table) return table;
    this.#loading = this.origin.fetchTable().then((encoded) => this.#table ?? this.#adopt(encoded));
    return this.#loading.finally(() => {
      this.#loading = undefined;
    });
  }

  #adopt(encoded: Buffer): ExtentTable {
    // About as much was just dropped: its compressed form, or the copy from before a rest.
    retiredBuffer(encoded.length);
    const table = decodeExtentTable(encoded);
    if (!this.#store) {
      this.#store = new Store(this.#cache, this.origin.entry, table, this.sealed);
      this.#use = new Uint8Array(table.extents.size.length);
    }
    this.#table = table;
    return table;
  }

  /** Fills `into` with verified bytes from `offset`, or throws `Pending`. */
  read(offset: number, into: Buffer): void {
    const table = this.#loading ? undefined : this.table;
    if (!table) throw new Pending(this.loadTable());
    const [first, end] = extentsOf(table, offset, into.length);
    for (let tries = 0; tries < READ_TRIES; tries++) {
      let missing: number[] | undefined;
      for (let extent = first; extent < end; extent++) {
        const unit = table.extents.unit[extent];
        if (this.store.has(table, extent) || this.#events.claim(this, unit) || this.borrow(table, extent)) continue;
        missing ??= [];
        if (missing.at(-1) !== unit) missing.push(unit);
      }
      if (missing) throw new Pending(this.#events.demand(this, missing));
      if (this.store.copy(table, first, end, offset, into)) return;
    }
    throw new LazuliError("LIMIT", "the cache is full, and the chunks of one read do not fit in memory");
  }

  /** Reads what the tree refers to from a sealed file, with no table. Returns false if it is not sealed after all. */
  readSealed(offset: number, into: Buffer): boolean {
    this.sealed &&= this.origin.entry.readData(offset, into);
    return this.sealed;
  }

  /** Whether a read of this range would be answered without the network, as far as that is known for free. */
  seemsLocal(offset: number, length: number): boolean {
    const table = this.table;
    if (!table) return false;
    const [first, end] = extentsOf(table, offset, length);
    for (let extent = first; extent < end; extent++) if (!this.store.seems(extent)) return false;
    return true;
  }

  seemsToHold(ranges: Iterable<Span>): boolean {
    for (const { offset, length } of ranges) if (!this.seemsLocal(offset, length)) return false;
    return this.table !== undefined;
  }

  /**
   * Whether the cache file holds all of `ranges`, checked. It stops at the first gap, unless it is to be `exhaustive`,
   * so that all that is damaged becomes known as missing.
   */
  async verify(ranges: Iterable<Span>, { exhaustive }: { exhaustive: boolean }): Promise<boolean> {
    const table = this.table;
    if (!table) return false;
    const pace = pacer();
    let whole = true;
    for (const { offset, length } of ranges) {
      const [first, end] = extentsOf(table, offset, length);
      for (let extent = first; extent < end && (whole || exhaustive); extent++) {
        whole = this.store.hasOnDisk(table, extent) && whole;
        if (pace.isDue()) await pace.pause();
      }
    }
    return whole;
  }

  /** Notes that a program reads this range. Returns whether that is the first use of something from the network. */
  noteRead(offset: number, length: number): boolean {
    if (!this.#table) return false;
    const [first, end] = extentsOf(this.#table, offset, length);
    let isNew = false;
    for (let extent = first; extent < end; extent++) {
      if (this.#use[extent] === READ) continue;
      isNew ||= this.#use[extent] === FRESH || !this.store.seems(extent);
      this.#use[extent] = READ;
    }
    return isNew;
  }

  borrow(table: ExtentTable, extent: number): boolean {
    if (!this.store.borrow(table, extent)) return false;
    this.#unshared.push(extent);
    return true;
  }

  /** Stores verified extents that were fetched; see `Store.put`. */
  land(table: ExtentTable, first: number, end: number, bytes: Buffer): void {
    this.store.put(table, first, end, bytes);
    for (let extent = first; extent < end; extent++) {
      this.#use[extent] ||= FRESH;
      this.#unshared.push(extent);
    }
  }

  /** Tells other images of up to `count` extents that arrived. Returns whether more are left. */
  share(count: number): boolean {
    const table = this.#unshared.length > 0 ? this.table : undefined;
    if (!table) return false;
    for (const extent of this.#unshared.splice(-count)) {
      this.#cache.share(extentDigest(table, extent), this.origin.entry, table.extents.deviceOffset[extent]);
    }
    return this.#unshared.length > 0;
  }

  /** Drops the table, which is loaded again at the next read. */
  rest(): void {
    this.#table = undefined;
  }

  close(): void {
    this.#store?.close();
  }
}

/** The first extent that overlaps the range, and the one after the last. */
export function extentsOf(table: ExtentTable, offset: number, length: number): [first: number, end: number] {
  const { deviceOffset } = table.extents;
  const first = extentAt(table, offset);
  let end = first;
  while (end < deviceOffset.length && deviceOffset[end] < offset + length) end++;
  return [first, end];
}
