// A table that survives crashes at the price of one fdatasync a change: a header line, then a line of JSON for each.
import {
  closeSync,
  fdatasyncSync,
  fsyncSync,
  ftruncateSync,
  openSync,
  readFileSync,
  renameSync,
  writeFileSync,
} from "node:fs";
import { dirname } from "node:path";
import { hasCode, LazuliError } from "../errors.js";
import { isDiskFull } from "../image/cache/directory.js";

const FORMAT = 1;

const line = (value: unknown) => `${JSON.stringify(value)}\n`;

/** Replaces `path` with a file for its owner alone. After a crash it holds the old text or the new. */
export function writeDurably(path: string, text: string): void {
  writeFileSync(`${path}.new`, text, { mode: 0o600, flush: true });
  renameSync(`${path}.new`, path);
  const folder = openSync(dirname(path), "r");
  try {
    fsyncSync(folder);
  } finally {
    closeSync(folder);
  }
}

export class Journal<Row extends { id: number }> {
  readonly #rows = new Map<number, Row>();
  readonly #path: string;
  #fd: number;
  #bytes = 0;
  #lines = 0;

  constructor(path: string) {
    this.#path = path;
    try {
      this.#replay(readFileSync(path));
    } catch (error) {
      if (!hasCode(error, "ENOENT")) throw error;
      this.#rewrite();
    }
    this.#fd = openSync(path, "a");
    ftruncateSync(this.#fd, this.#bytes);
  }

  /** In the order of their first `put`. */
  get rows(): Iterable<Row> {
    return this.#rows.values();
  }

  put(row: Row): void {
    this.#append(row);
    this.#rows.set(row.id, row);
    this.#compact();
  }

  /** It works on a full disk, since removal is how room is made. The row may then be back after a restart. */
  remove(id: number): void {
    try {
      this.#append({ removed: id });
    } catch (error) {
      if (!isDiskFull(error)) throw error;
    }
    this.#rows.delete(id);
    this.#compact();
  }

  close(): void {
    closeSync(this.#fd);
  }

  #replay(bytes: Buffer): void {
    const remedy = "Restore it, or start again from an empty --root as docs/containerd.md describes.";
    const lines = bytes.toString().split("\n").slice(0, -1);
    const values = lines.flatMap((text, at) => {
      try {
        return [JSON.parse(text)];
      } catch (cause) {
        // Only the last line can be torn, and nobody was told that it was written.
        if (at > 0 && at === lines.length - 1) return [];
        throw new LazuliError("MALFORMED", `line ${at + 1} of ${this.#path} is damaged`, { remedy, cause });
      }
    });
    const [header, ...changes] = values;
    if (header?.format !== FORMAT) {
      throw new LazuliError("UNSUPPORTED", `${this.#path} has format ${header?.format}, not ${FORMAT}`, { remedy });
    }
    for (const change of changes) {
      if ("removed" in change) this.#rows.delete(change.removed);
      else this.#rows.set(change.id, change);
    }
    this.#lines = changes.length;
    this.#bytes = lines.slice(0, values.length).reduce((sum, text) => sum + Buffer.byteLength(text) + 1, 0);
  }

  #append(change: unknown): void {
    const bytes = Buffer.from(line(change));
    try {
      writeFileSync(this.#fd, bytes);
      fdatasyncSync(this.#fd);
    } catch (error) {
      ftruncateSync(this.#fd, this.#bytes);
      throw error;
    }
    this.#bytes += bytes.length;
    this.#lines++;
  }

  #compact(): void {
    if (this.#lines < 2 * this.#rows.size + 256) return;
    try {
      this.#rewrite();
    } catch (error) {
      if (isDiskFull(error)) return;
      throw error;
    }
    closeSync(this.#fd);
    this.#fd = openSync(this.#path, "a");
  }

  #rewrite(): void {
    const text = [{ format: FORMAT }, ...this.rows].map(line).join("");
    writeDurably(this.#path, text);
    this.#bytes = Buffer.byteLength(text);
    this.#lines = this.#rows.size;
  }
}
