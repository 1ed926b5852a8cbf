// The pages of an image's start-up pack. Only the pack vouches for them, so they lie in a file of this image alone.
import { describeError } from "../../errors.js";
import { Codec, type ExtentTable, ExtentTableBuilder } from "../../format/extents.js";
import {
  decodePageList,
  PAGES_PER_PIECE,
  type PackedRead,
  type PageList,
  PIECE_BYTES,
  pieceSize,
} from "../../format/pack.js";
import { PAGE } from "../../format/tree.js";
import type { Log } from "../../log.js";
import type { Descriptor } from "../../oci/types.js";
import type { Cache } from "../cache/cache.js";
import type { Entry } from "../cache/entry.js";
import { Store } from "../cache/store.js";
import { type Remote, untilIntact } from "../fetch/remote.js";
import { Pending } from "../pending.js";
import { streamPack } from "./stream.js";

export class Pack {
  /** Resolves when it is known which pages the pack holds: none, if it could not be read. */
  readonly listed: Promise<void>;
  /** Resolves when no more pages will come. */
  readonly ended: Promise<void>;
  /** The count of its pages. */
  size = 0;
  reads: PackedRead[] = [];
  readonly #cache: Cache;
  readonly #entry: Entry;
  /** For each device, the position in the pack of each page. */
  readonly #slots = new Map<number, Map<number, number>>();
  #pieces: { table: ExtentTable; store: Store } | undefined;
  /** While it streams: the first piece that has not come, and who waits for which. */
  #stream: { next: number; waiting: Map<number, { arrival: Pending; resolve(): void }> } | undefined;

  /** Starts to stream the pack, unless the cache has all of it. */
  constructor(layer: Descriptor, entry: Entry, remote: Remote, cache: Cache, log: Log) {
    this.#cache = cache;
    this.#entry = entry;
    const cached = entry.read("pages");
    const list = cached && decodePageList(cached);
    if (list) this.#adopt(list);
    if (list?.digests.every((_, piece) => this.#pieces?.store.seems(piece))) {
      this.listed = this.ended = Promise.resolve();
      return;
    }
    let markListed = () => {};
    this.listed = list ? Promise.resolve() : new Promise((resolve) => (markListed = resolve));
    this.ended = this.#fetch(layer, remote, () => markListed())
      .catch((error) => {
        if (remote.signal.aborted) return;
        log("warn", "the start-up pack failed; its pages are read on demand", { cause: describeError(error) });
      })
      .finally(() => markListed());
  }

  async #fetch(layer: Descriptor, remote: Remote, markListed: () => void): Promise<void> {
    const stream = { next: 0, waiting: new Map<number, { arrival: Pending; resolve(): void }>() };
    const onList = (list: PageList, encoded: Buffer) => {
      if (this.#pieces) return;
      this.#adopt(list);
      this.#entry.write("pages", encoded);
      markListed();
    };
    const onPiece = (piece: number, bytes: Buffer) => {
      remote.signal.throwIfAborted();
      if (piece < stream.next) return;
      this.#pieces?.store.put(this.#pieces.table, piece, piece + 1, bytes);
      stream.next = piece + 1;
      stream.waiting.get(piece)?.resolve();
    };
    this.#stream = stream;
    try {
      await untilIntact(() => streamPack(remote, layer, { onList, onPiece }));
    } finally {
      this.#stream = undefined;
      for (const { resolve } of stream.waiting.values()) resolve();
    }
  }

  #adopt(list: PageList): void {
    this.reads = list.reads;
    const builder = new ExtentTableBuilder();
    for (const [piece, digest] of list.digests.entries()) {
      const size = pieceSize(list, piece);
      builder.addUnit({ codec: Codec.none, storedOffset: piece * PIECE_BYTES, storedSize: size, size });
      builder.addExtent(piece * PIECE_BYTES, size, digest);
    }
    const table = builder.finish("sha256");
    this.#pieces = { table, store: new Store(this.#cache, this.#entry, table) };
    for (const { device, page } of list.pages) {
      const slots = this.#slots.get(device) ?? new Map<number, number>();
      this.#slots.set(device, slots.set(page, this.size++));
    }
  }

  get entryName(): string {
    return this.#entry.name;
  }

  get localBytes(): number {
    return this.#entry.dataBytes;
  }

  lists(device: number, page: number): boolean {
    return this.#slots.get(device)?.has(page) ?? false;
  }

  /**
   * Fills `into` from `offset` of a device; the range lies within one page. Returns false if the pack cannot, and
   * throws `Pending` if it soon will.
   */
  read(device: number, offset: number, into: Buffer): boolean {
    const slot = this.#slots.get(device)?.get(Math.floor(offset / PAGE));
    if (slot === undefined || !this.#pieces) return false;
    const { table, store } = this.#pieces;
    const piece = Math.floor(slot / PAGES_PER_PIECE);
    if (store.has(table, piece)) return store.copy(table, piece, piece + 1, slot * PAGE + (offset % PAGE), into);
    if (!this.#stream || piece < this.#stream.next) return false;
    let waiter = this.#stream.waiting.get(piece);
    if (!waiter) {
      let resolve = () => {};
      waiter = { arrival: new Pending(new Promise<void>((done) => (resolve = done))), resolve };
      this.#stream.waiting.set(piece, waiter);
    }
    throw waiter.arrival;
  }

  close(): void {
    this.#pieces?.store.close();
  }
}
