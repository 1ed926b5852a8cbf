// Writing an OCI archive: a layout in a folder beside it, which `commit` packs.
import { readdir, realpath } from "node:fs/promises";
import { dirname, join } from "node:path";
import { hasCode, LazuliError } from "../../errors.js";
import { plainTarHeader } from "../../format/tar/header.js";
import { TAR_END, tarPadding } from "../../format/tar/writer.js";
import { removeTemporary } from "../../temporary.js";
import type { LocalReference } from "../reference.js";
import type { Document } from "../types.js";
import { archiveNames } from "./archive.js";
import { openRegion, partialFile, type Region, readRegion, replaceFile } from "./files.js";
import { LayoutTarget } from "./layout-target.js";

/** A tag reads as if it added an image, as it does to a layout. But an archive is replaced whole. */
async function refuseToLoseImages({ path, tag }: LocalReference): Promise<void> {
  if (tag === undefined) return;
  const images = await archiveNames(path).catch((error) => (hasCode(error, "MALFORMED") ? [] : Promise.reject(error)));
  const other = images.find((names) => !names.includes(tag));
  if (!other) return;
  const message = `${path} holds another image (${other[0] ?? "with no name"}), and an archive is replaced whole`;
  throw new LazuliError("BUSY", message, {
    remedy: "Remove it, name another file, or keep several images in oci:DIR.",
  });
}

export class ArchiveTarget extends LayoutTarget {
  readonly #path: string;
  readonly #staging: string;

  /** It refuses a directory, a FIFO or a device before any work is done. */
  static async open(reference: LocalReference): Promise<ArchiveTarget> {
    const old = await openRegion(reference.path);
    await old?.file.close();
    if (!old) return new ArchiveTarget(reference, reference.path);
    await refuseToLoseImages(reference);
    return new ArchiveTarget(reference, await realpath(reference.path));
  }

  private constructor(reference: LocalReference, path: string) {
    const staging = partialFile(dirname(path));
    super(reference, staging);
    this.#path = path;
    this.#staging = staging;
  }

  override async commit(document: Document): Promise<void> {
    await super.commit(document);
    await replaceFile(this.#path, this.#pack());
  }

  override async close(): Promise<void> {
    await super.close();
    removeTemporary(this.#staging);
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
        yield tarPadding(region.size);
      } finally {
        await region.file.close();
      }
    }
    yield TAR_END;
  }
}

const padded = (header: Buffer, body: Buffer) => [header, body, tarPadding(body.length)];
