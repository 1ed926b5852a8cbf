// Finds data that another image brought, by its digest. The index is a lossy hash table of hints, shared by processes
// without locks: whoever follows a hint checks the bytes that it leads to.
import { closeSync, constants, fstatSync, ftruncateSync, openSync, readdirSync, readSync, writeSync } from "node:fs";
import { basename, join } from "node:path";
import { struct, u32, u64 } from "../../native/struct.js";
import { ifPresent } from "./items.js";

export const INDEX_FILE = "digests";

/** `tag` is more of the digest, and `file` the start of the hash in the data file's name. */
const Slot = struct({ tag: u32, file: u32, offset: u64 });
const BUCKET = 8 * Slot.size;
/** Bytes of cache per slot. Images hold about 20 KiB per extent. */
const BYTES_PER_SLOT = 16 * 1024;
const MAX_BYTES = 256 * 2 ** 20;

const bucket = Buffer.alloc(BUCKET);

/** Only blobs are shared: a bootstrap and a pack belong to their image. */
function isBlobData(name: string): boolean {
  return name.startsWith("blob-") && name.endsWith(".data");
}

function fileId(path: string): number {
  return Number.parseInt(basename(path).slice("blob-".length, "blob-".length + 8), 16);
}

export class DigestIndex {
  readonly #directory: string;
  readonly #limit: number;
  #table: { fd: number; buckets: number } | undefined;
  /** Per folder, the data files by id; null for an id that was looked for and is not there. */
  readonly #folders = new Map<string, Map<number, string | null>>();

  constructor(directory: string, limit: number) {
    this.#directory = directory;
    this.#limit = limit;
  }

  /** Reads the bucket of `digest`, and returns its position. */
  #load(digest: Buffer): { fd: number; position: number } {
    if (!this.#table) {
      const fd = openSync(join(this.#directory, INDEX_FILE), constants.O_RDWR | constants.O_CREAT, 0o600);
      const wanted = Math.min(MAX_BYTES, (this.#limit / BYTES_PER_SLOT) * Slot.size);
      const found = Math.floor(fstatSync(fd).size / BUCKET);
      this.#table = { fd, buckets: found || Math.ceil((wanted + 1) / BUCKET) };
      if (!found) ftruncateSync(fd, this.#table.buckets * BUCKET);
    }
    const { fd, buckets } = this.#table;
    const position = (digest.readUInt32LE(0) % buckets) * BUCKET;
    bucket.fill(0, readSync(fd, bucket, 0, BUCKET, position));
    return { fd, position };
  }

  /** Notes that the data file `path` holds the bytes of `digest` at `offset`. */
  add(digest: Buffer, path: string, offset: number): void {
    if (!isBlobData(basename(path))) return;
    const { fd, position } = this.#load(digest);
    const entry = { tag: digest.readUInt32LE(4), file: fileId(path), offset };
    let at = 0;
    for (; at < BUCKET; at += Slot.size) {
      const { tag, file } = Slot.read(bucket, at);
      if (file === 0 || (tag === entry.tag && file === entry.file)) break;
    }
    if (at === BUCKET) at = Math.floor((Math.random() * BUCKET) / Slot.size) * Slot.size;
    Slot.write(bucket, 0, entry);
    writeSync(fd, bucket, 0, Slot.size, position + at);
  }

  /** Fills `into` from each place in `folders` that may hold `digest`, until `accept` takes the bytes. */
  find(digest: Buffer, folders: string[], into: Buffer, accept: () => boolean): boolean {
    this.#load(digest);
    const tag = digest.readUInt32LE(4);
    for (let at = 0; at < BUCKET; at += Slot.size) {
      if (bucket.readUInt32LE(at) !== tag) continue;
      const { file, offset } = Slot.read(bucket, at);
      for (const folder of folders) {
        const path = this.#path(folder, file);
        const fd = path && Number.isSafeInteger(offset) ? ifPresent(() => openSync(path, "r")) : undefined;
        if (fd === undefined) continue;
        try {
          if (readSync(fd, into, 0, into.length, offset) === into.length && accept()) return true;
        } finally {
          closeSync(fd);
        }
      }
    }
    return false;
  }

  #path(folder: string, file: number): string | undefined {
    const known = this.#folders.get(folder) ?? new Map<number, string | null>();
    this.#folders.set(folder, known);
    if (!known.has(file)) {
      known.set(file, null);
      for (const name of ifPresent(() => readdirSync(folder)) ?? []) {
        if (isBlobData(name)) known.set(fileId(name), join(folder, name));
      }
    }
    return known.get(file) ?? undefined;
  }

  /** Drops what it holds open and remembers. It can be used again. */
  release(): void {
    if (this.#table) closeSync(this.#table.fd);
    this.#table = undefined;
    this.#folders.clear();
  }
}
