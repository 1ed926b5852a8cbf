// Fetches a blob's `blob.meta`, which locates chunks that share a batch or a gzip span.
import { LazuliError } from "../../errors.js";
import { checkLimit } from "../../format/limits.js";
import { type BlobMeta, readBlobMeta } from "../../format/rafs/chunk-extents.js";
import { BlobMetaHeader, SectionName } from "../../format/rafs/layout.js";
import { decodeSection, lastSection, tocEntry } from "../../format/rafs/sections.js";
import { TAR_BLOCK } from "../../format/tar/header.js";
import type { Blob } from "../../format/tree.js";
import { digest } from "../../native/digest.js";
import { readBytes } from "../../oci/manifest.js";
import type { BlobSource } from "../../oci/types.js";
import { againIfDamaged } from "../fetch/remote.js";

/** Where the bootstrap gives no size, a table of contents and its header fit in this. */
const DEFAULT_TOC_BYTES = 4096;

/** The id of the blob that holds the tables of `blob`. */
export const tablesId = (blob: Blob) => blob.metaBlob?.id ?? blob.id;

/** Reads the copy that converters put in the bootstrap layer: the table, padding, then the header. */
export function copiedBlobMeta(blob: Blob, copy: Buffer): BlobMeta {
  return readBlobMeta(blob, copy.subarray(0, blob.chunkInfo?.size), copy.subarray(-BlobMetaHeader.size));
}

/** The blob's table of contents, if the bootstrap pins one. */
async function fetchToc(source: BlobSource, blob: Blob): Promise<Buffer | undefined> {
  const blobSize = blob.metaBlob?.size ?? blob.storedSize;
  if (!blob.toc || blobSize === 0) return undefined;
  const size = Math.min(blobSize, blob.toc.size || DEFAULT_TOC_BYTES);
  checkLimit("documentBytes", size, "bytes in a blob's table of contents");
  const toc = lastSection(await readBytes(source, `sha256:${tablesId(blob)}`, blobSize - size, size), SectionName.toc);
  // Nydus's builder hashes the table with its tar header, and its converter without.
  const pinned = blob.toc.digest;
  if (toc && [toc, toc.subarray(0, -TAR_BLOCK)].some((bytes) => digest("sha256", bytes).equals(pinned))) return toc;
  throw new LazuliError("DIGEST_MISMATCH", `the table of contents of blob ${tablesId(blob)} does not match its digest`);
}

export function fetchBlobMeta(source: BlobSource, blob: Blob): Promise<BlobMeta> {
  return againIfDamaged(() => fetchOnce(source, blob));
}

async function fetchOnce(source: BlobSource, blob: Blob): Promise<BlobMeta> {
  const what = `the blob.meta of blob ${tablesId(blob)}`;
  const { compressor, offset, storedSize, size } = blob.chunkInfo as NonNullable<Blob["chunkInfo"]>;
  checkLimit("metadataBytes", storedSize + BlobMetaHeader.size, `bytes in ${what}`);
  const [stored, toc] = await Promise.all([
    readBytes(source, `sha256:${tablesId(blob)}`, offset, storedSize + BlobMetaHeader.size),
    fetchToc(source, blob),
  ]);
  const table = decodeSection(compressor, stored.subarray(0, storedSize), size, what);
  const pinned = toc && tocEntry(toc, SectionName.chunkInfo);
  if (pinned && !digest("sha256", table).equals(pinned.sha256)) {
    throw new LazuliError("DIGEST_MISMATCH", `${what} does not match its digest`);
  }
  return readBlobMeta(blob, table, stored.subarray(storedSize));
}
