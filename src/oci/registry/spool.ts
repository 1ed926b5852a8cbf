import { createHash } from "node:crypto";
import { writeFileSync } from "node:fs";
import type { FileHandle } from "node:fs/promises";
import { openScratchFile, readRegion, writeFailure } from "../local/files.js";
import { deferred } from "../stream.js";

/**
 * A blob on its way to a registry, kept in a nameless file. Few registries resume a broken upload, so a retry needs
 * every byte again; and the producer need not wait for the network.
 */
export class Spool {
  readonly #file: FileHandle;
  readonly #folder: string;
  #size = 0;
  #state: "filling" | "full" | "failed" = "filling";
  #changed = deferred();

  static async open(): Promise<Spool> {
    const { file, folder } = await openScratchFile();
    return new Spool(file, folder);
  }

  private constructor(file: FileHandle, folder: string) {
    this.#file = file;
    this.#folder = folder;
  }

  /** Stores all of `content`, or stops early once `signal` has fired. */
  async fill(content: Iterable<Buffer> | AsyncIterable<Buffer>, signal: AbortSignal) {
    const hash = createHash("sha256");
    try {
      for await (const bytes of content) {
        signal.throwIfAborted();
        try {
          writeFileSync(this.#file.fd, bytes);
        } catch (error) {
          throw writeFailure(this.#folder, error, "Set TMPDIR to a folder with room for the largest layer.");
        }
        hash.update(bytes);
        this.#size += bytes.length;
        this.#notify();
      }
      this.#state = "full";
      return { digest: `sha256:${hash.digest("hex")}`, size: this.#size };
    } finally {
      if (this.#state !== "full") this.#state = "failed";
      this.#notify();
    }
  }

  /** Waits until `size` bytes are stored or no more will be, and tells how many of them there are. */
  async available(size: number): Promise<number> {
    while (this.#size < size && this.#state === "filling") await this.#changed.promise;
    if (this.#state === "failed") throw new Error("the blob's producer failed");
    return Math.min(size, this.#size);
  }

  /** The bytes from `start` to `end`, as they come. Each buffer is done with when the next is asked for. */
  async *read(start: number, end = Infinity): AsyncGenerator<Buffer> {
    const buffer = Buffer.allocUnsafeSlow(1024 * 1024);
    for (let at = start; at < end && (await this.available(at + 1)) > at; ) {
      const size = Math.min(end, this.#size) - at;
      yield* readRegion({ file: this.#file, name: this.#folder, start: at, size }, buffer);
      at += size;
    }
  }

  close(): Promise<void> {
    return this.#file.close();
  }

  #notify(): void {
    this.#changed.resolve();
    this.#changed = deferred();
  }
}
