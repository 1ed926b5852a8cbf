import { LazuliError } from "../../errors.js";
import { verified } from "../stream.js";
import type { BlobSource, Descriptor, RangeOptions } from "../types.js";
import { type Files, type Region, readRegion } from "./files.js";

/** Blobs in files of this host. */
export class LocalBlobs implements BlobSource {
  readonly name: string;
  readonly #files: Files;
  readonly #fileOf: (digest: string) => string;

  constructor(name: string, files: Files, fileOf: (digest: string) => string) {
    this.name = name;
    this.#files = files;
    this.#fileOf = fileOf;
  }

  async scope(): Promise<string> {
    return "local";
  }

  async readRange(
    digest: string,
    offset: number,
    length: number,
    onData: (bytes: Buffer) => void,
    options?: RangeOptions,
  ) {
    const region = await this.region(digest);
    if (!(offset >= 0 && offset + length <= region.size)) {
      throw new LazuliError("MALFORMED", `the blob ${digest} of ${this.name} has fewer than ${offset + length} bytes`);
    }
    for await (const piece of readRegion({ ...region, start: region.start + offset, size: length })) {
      options?.signal?.throwIfAborted();
      onData(piece);
    }
  }

  async blobSize(digest: string): Promise<number> {
    return (await this.region(digest)).size;
  }

  async *openBlob(blob: Descriptor, signal?: AbortSignal): AsyncGenerator<Buffer> {
    const region = await this.region(blob.digest);
    if (region.size !== blob.size) {
      const message = `the blob ${blob.digest} of ${this.name} should have ${blob.size} bytes, but has ${region.size}`;
      throw new LazuliError("DIGEST_MISMATCH", message);
    }
    for await (const piece of verified(readRegion(region), blob, this.name)) {
      signal?.throwIfAborted();
      yield piece;
    }
  }

  warmUp(): void {}

  close(): void {
    this.#files.close();
  }

  protected async region(digest: string): Promise<Region> {
    const region = await this.#files.find(this.#fileOf(digest));
    if (!region) throw new LazuliError("NOT_FOUND", `${this.name} lacks the blob ${digest}`);
    return region;
  }
}
