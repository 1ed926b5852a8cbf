// The files of one item of the cache. Nothing is ever synced, because whatever is read back is checked first.
import {
  closeSync,
  constants,
  fstatSync,
  futimesSync,
  mkdirSync,
  openSync,
  readFileSync,
  readSync,
  renameSync,
  rmSync,
  writeFileSync,
} from "node:fs";
import { basename, dirname } from "node:path";
import { PAGE } from "../../format/tree.js";
import { digest } from "../../native/digest.js";
import { lock } from "../../native/lock.js";
import { alignUp } from "../../native/struct.js";
import { ifPresent } from "./items.js";
import type { Room } from "./space.js";

const CHECKSUM = 32;

/** A small file that starts with its own checksum. One that is damaged reads as absent. */
export function readRecord(path: string): Buffer | undefined {
  const stored = ifPresent(() => readFileSync(path));
  const content = stored?.subarray(CHECKSUM);
  return content && stored?.subarray(0, CHECKSUM).equals(digest("sha256", content)) ? content : undefined;
}

/** Stores a record if there is room. */
export function writeRecord(space: Room, path: string, content: Buffer): void {
  space.spend(alignUp(CHECKSUM + content.length, PAGE), () => {
    const draft = `${path}.${process.pid}`;
    try {
      mkdirSync(dirname(path), { recursive: true, mode: 0o700 });
      writeFileSync(draft, digest("sha256", content), { mode: 0o600 });
      writeFileSync(draft, content, { flag: "a", mode: 0o600 });
      renameSync(draft, path);
    } catch (error) {
      rmSync(draft, { force: true });
      throw error;
    }
  });
}

const openOrCreate = (path: string) => openSync(path, constants.O_RDWR | constants.O_CREAT, 0o600);

/** An item that is pinned against eviction until it is closed. */
export class Entry {
  /** The path of its files, without their extensions. */
  readonly stem: string;
  readonly #space: Room;
  #files: { map: number; data: number } | undefined;
  #closed = false;

  constructor(stem: string, space: Room) {
    this.stem = stem;
    this.#space = space;
    this.#open();
  }

  /** `data` holds the device's bytes, and `map` a byte for each extent. Absent while the disk cannot create them. */
  get files(): { map: number; data: number } | undefined {
    if (!this.#files && !this.#closed && !this.#space.full) this.#open();
    return this.#files;
  }

  get name(): string {
    return basename(this.stem);
  }

  /** The bytes that its data takes on disk. */
  get dataBytes(): number {
    return this.#files ? fstatSync(this.#files.data).blocks * 512 : 0;
  }

  #open(): void {
    let map: number | undefined;
    try {
      // An eviction may remove the file between the open and the lock.
      do {
        if (map !== undefined) closeSync(map);
        map = undefined;
        mkdirSync(dirname(this.stem), { recursive: true, mode: 0o700 });
        map = openOrCreate(`${this.stem}.map`);
        lock(map, "shared");
      } while (fstatSync(map).nlink === 0);
      this.#files = { map, data: openOrCreate(`${this.stem}.data`) };
      this.#markUsed();
    } catch (error) {
      if (map !== undefined) closeSync(map);
      this.#space.refused(error);
    }
  }

  #markUsed(): void {
    if (this.#files) futimesSync(this.#files.map, new Date(), new Date());
  }

  /** Fills `into` from its data, unchecked. Returns false if that is too short. */
  readData(offset: number, into: Buffer): boolean {
    const files = this.files;
    return files !== undefined && readSync(files.data, into, 0, into.length, offset) === into.length;
  }

  read(record: string): Buffer | undefined {
    return readRecord(`${this.stem}.${record}`);
  }

  write(record: string, content: Buffer): void {
    if (!this.#closed) writeRecord(this.#space, `${this.stem}.${record}`, content);
  }

  close(): void {
    this.#markUsed();
    for (const fd of Object.values(this.#files ?? {})) closeSync(fd);
    this.#files = undefined;
    this.#closed = true;
  }
}
