// One image's view of the cache. Knowing a digest is no permission to read its bytes, so the cache has a folder for
// each scope (see `BlobSource.scope`), and an image reuses only what lies in its own or in the public one.
import { join } from "node:path";
import type { CacheOptions } from "../types.js";
import { DigestIndex } from "./digest-index.js";
import { cacheDirectory } from "./directory.js";
import { Entry, readRecord, writeRecord } from "./entry.js";
import { cacheLimit, type Room, Space } from "./space.js";

/** By folder and limit: what all images of this process share. */
const shared = new Map<string, { space: Space; index: DigestIndex }>();

export class Cache {
  readonly space: Room;
  readonly #index: DigestIndex;
  readonly #folder: string;
  readonly #readable: string[];
  readonly #entries = new Map<string, Entry>();
  readonly #unwritten = new Map<string, Buffer>();
  #storing = true;

  constructor(options: CacheOptions, scope: string) {
    const directory = cacheDirectory(options);
    const limit = cacheLimit(options);
    const key = `${limit} ${directory}`;
    const parts = shared.get(key) ?? { space: new Space(directory, limit), index: new DigestIndex(directory, limit) };
    shared.set(key, parts);
    const storing = () => this.#storing;
    this.space = {
      get full() {
        return !storing() || parts.space.full;
      },
      spend: (bytes, write) => storing() && parts.space.spend(bytes, write),
      refused: (error) => parts.space.refused(error),
    };
    this.#index = parts.index;
    this.#folder = join(directory, scope);
    this.#readable = [...new Set([this.#folder, join(directory, "public")])];
  }

  /** The item `name`, pinned until the cache is closed. A name holds no dot, and nothing that an image chose. */
  entry(name: string): Entry {
    const entry = this.#entries.get(name) ?? new Entry(join(this.#folder, name), this.space);
    this.#entries.set(name, entry);
    return entry;
  }

  /** A record, such as `image-….manifest`, without pinning its item. */
  read(name: string): Buffer | undefined {
    return readRecord(join(this.#folder, name));
  }

  /** Stores a record once the requests that follow from this moment have been sent, or when it is closed. */
  writeSoon(name: string, content: Buffer): void {
    this.#unwritten.set(name, content);
    setImmediate(() => this.#flush());
  }

  #flush(): void {
    for (const [name, content] of this.#unwritten) writeRecord(this.space, join(this.#folder, name), content);
    this.#unwritten.clear();
  }

  /** Offers the bytes at `offset` of an entry's data to other images. */
  share(digest: Buffer, entry: Entry, offset: number): void {
    this.space.spend(0, () => this.#index.add(digest, `${entry.stem}.data`, offset));
  }

  /** Fills `into` with what other images offered under `digest`, until `accept` takes the bytes. */
  borrow(digest: Buffer, into: Buffer, accept: () => boolean): boolean {
    try {
      return this.#index.find(digest, this.#readable, into, accept);
    } catch (error) {
      this.space.refused(error);
      return false;
    }
  }

  /** From now on it acts as if it were full, for this image alone. */
  stopStoring(): void {
    this.#storing = false;
  }

  /** Lets go of what can be had again. */
  rest(): void {
    this.#index.release();
  }

  close(): void {
    this.#flush();
    for (const entry of this.#entries.values()) entry.close();
    this.rest();
  }
}
