// Writing an OCI image layout. Every file appears under its name only once it is whole.
import { createHash } from "node:crypto";
import { closeSync, existsSync, mkdirSync, openSync, renameSync, statSync, writeFileSync } from "node:fs";
import { rename, writeFile } from "node:fs/promises";
import { dirname } from "node:path";
import { LazuliError } from "../../errors.js";
import { lock } from "../../native/lock.js";
import { removeTemporary } from "../../temporary.js";
import { parseIndex } from "../manifest.js";
import { ANNOTATION, MEDIA } from "../media.js";
import { formatReference, type LocalReference } from "../reference.js";
import { oneAtATime, referrersUpdate } from "../referrers.js";
import { readGivenFile } from "../settings.js";
import type { Descriptor, Document, ImageSource, ImageTarget, Index } from "../types.js";
import { partialFile, writeFailure } from "./files.js";
import { blobPath, LayoutSource } from "./layout.js";

export class LayoutTarget implements ImageTarget {
  readonly name: string;
  readonly #folder: string;
  readonly #tag: string;
  readonly #inTurn = oneAtATime();
  #closed = false;

  constructor(reference: LocalReference, folder = reference.path) {
    this.name = formatReference(reference);
    this.#folder = folder;
    this.#tag = reference.tag ?? "latest";
    // A folder with an index.json of another kind is refused before anything is written to it.
    this.#readIndex();
  }

  async hasBlob(digest: string): Promise<boolean> {
    return existsSync(this.#path(digest));
  }

  async writeBlob(content: Iterable<Buffer> | AsyncIterable<Buffer>): Promise<{ digest: string; size: number }> {
    const hash = createHash("sha256");
    let size = 0;
    async function* measured() {
      for await (const bytes of content) {
        hash.update(bytes);
        size += bytes.length;
        yield bytes;
      }
    }
    const digest = await this.#store(measured(), () => `sha256:${hash.digest("hex")}`);
    return { digest, size };
  }

  async copyBlob(source: ImageSource, blob: Descriptor): Promise<void> {
    if ((await this.hasBlob(blob.digest)) && statSync(this.#path(blob.digest)).size === blob.size) return;
    await this.#store(source.openBlob(blob), () => blob.digest);
  }

  async writeManifest(document: Document, tag?: string): Promise<void> {
    await this.#store([document.bytes], () => document.descriptor.digest);
    if (tag !== undefined) this.#setTag(tag, document.descriptor);
    if (!document.bytes.includes('"subject"')) return;
    await this.#inTurn(async () => {
      const layout = new LayoutSource({ transport: "oci", path: this.#folder });
      const update = await referrersUpdate((name) => layout.readTag(name), document).finally(() => layout.close());
      if (update) await this.writeManifest(update.index, update.tag);
    });
  }

  commit(document: Document): Promise<void> {
    return this.writeManifest(document, this.#tag);
  }

  async close(): Promise<void> {
    this.#closed = true;
  }

  #readIndex(): Index {
    const file = `${this.#folder}/index.json`;
    if (existsSync(file)) return parseIndex(readGivenFile(file), file);
    return { schemaVersion: 2, mediaType: MEDIA.ociIndex, manifests: [] };
  }

  #path(digest: string): string {
    return `${this.#folder}/${blobPath(digest)}`;
  }

  /** A write that outlives a failed job must not bring back a folder that `close` removed. */
  #makeFolder(path: string): void {
    if (this.#closed) throw new LazuliError("UNAVAILABLE", `${this.name} was closed`);
    mkdirSync(path, { recursive: true });
  }

  async #store(content: Iterable<Buffer> | AsyncIterable<Buffer>, digestAtEnd: () => string): Promise<string> {
    let temporary: string | undefined;
    try {
      this.#makeFolder(this.#folder);
      temporary = partialFile(this.#folder);
      await writeFile(temporary, content);
      const digest = digestAtEnd();
      this.#makeFolder(dirname(this.#path(digest)));
      await rename(temporary, this.#path(digest));
      return digest;
    } catch (error) {
      throw writeFailure(this.#folder, error);
    } finally {
      if (temporary) removeTemporary(temporary);
    }
  }

  /** Under a lock on the folder, so that two processes that each add a tag lose neither. */
  #setTag(tag: string, { mediaType, digest, size }: Descriptor): void {
    const file = `${this.#folder}/index.json`;
    const temporary = partialFile(this.#folder);
    const folder = openSync(this.#folder, "r");
    try {
      lock(folder, "exclusive");
      const index = this.#readIndex();
      index.manifests = index.manifests.filter(({ annotations }) => annotations?.[ANNOTATION.refName] !== tag);
      index.manifests.push({ mediaType, digest, size, annotations: { [ANNOTATION.refName]: tag } });
      writeFileSync(`${this.#folder}/oci-layout`, JSON.stringify({ imageLayoutVersion: "1.0.0" }));
      writeFileSync(temporary, JSON.stringify(index), { flush: true });
      renameSync(temporary, file);
    } catch (error) {
      throw writeFailure(file, error);
    } finally {
      closeSync(folder);
      removeTemporary(temporary);
    }
  }
}
