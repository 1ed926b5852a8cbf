// Writing an OCI archive: a layout in a folder beside it, which `commit` packs.
import { randomUUID } from "node:crypto";
import { readdir, rename, rm, writeFile } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { alignUp } from "../../format/struct.js";
import { plainTarHeader, TAR_BLOCK } from "../../format/tar/header.js";
import type { LocalReference } from "../reference.js";
import type { Document } from "../types.js";
import { openRegion, type Region, readRegion, writeFailure } from "./files.js";
import { LayoutTarget } from "./layout-target.js";

export class ArchiveTarget extends LayoutTarget {
  readonly #path: string;
  readonly #staging: string;

  constructor(reference: LocalReference) {
    const staging = join(dirname(reference.path), `.${basename(reference.path)}-${randomUUID()}`);
    super(reference, staging);
    this.#path = reference.path;
    this.#staging = staging;
  }

  override async commit(document: Document): Promise<void> {
    await super.commit(document);
    const packed = join(this.#staging, "packed");
    try {
      await writeFile(packed, this.#pack(), { flush: true });
      await rename(packed, this.#path);
    } catch (error) {
      throw writeFailure(this.#path, error);
    }
  }

  override async close(): Promise<void> {
    await rm(this.#staging, { recursive: true, force: true, maxRetries: 3 });
  }

  async *#pack(): AsyncGenerator<Buffer> {
    const buffer = Buffer.allocUnsafeSlow(1024 * 1024);
    const blobs = await readdir(join(this.#staging, "blobs"), { recursive: true });
    for (const name of ["oci-layout", "index.json", "blobs", ...blobs.sort().map((blob) => `blobs/${blob}`)]) {
      if (/^blobs(\/\w+)?$/.test(name)) {
        yield plainTarHeader(`${name}/`, 0, 0o755, "5");
        continue;
      }
      const region = (await openRegion(join(this.#staging, name))) as Region;
      try {
        // A SHA-512 digest makes a name that only GNU's extra entry can hold.
        if (name.length > 100) yield* padded(plainTarHeader("././@LongLink", name.length, 0, "L"), Buffer.from(name));
        yield plainTarHeader(name, region.size, 0o644);
        yield* readRegion(region, buffer);
        yield padding(region.size);
      } finally {
        await region.file.close();
      }
    }
    yield Buffer.alloc(2 * TAR_BLOCK);
  }
}

const padding = (size: number) => Buffer.alloc(alignUp(size, TAR_BLOCK) - size);
const padded = (header: Buffer, body: Buffer) => [header, body, padding(body.length)];
