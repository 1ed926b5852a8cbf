// Writes what follows the chunks in a blob: its tables, as sections that each end in a tar header, and their TOC.
import { digest } from "../../native/digest.js";
import { zstdCompress } from "../../native/zstd.js";
import { type ExtentTable, encodeExtentTable } from "../extents.js";
import { packSection, type Section } from "../head.js";
import { plainTarHeader } from "../tar/header.js";
import { type Blob, type Chunk, PAGE } from "../tree.js";
import {
  BLOB_META_MAGIC,
  BlobFeature,
  BlobMetaHeader,
  ChunkInfoFlag,
  ChunkInfoV1,
  ChunkInfoV2,
  COMPRESSORS,
  SectionName,
  TocEntry,
  TocFlag,
} from "./layout.js";

/** The features of every blob that has such a tail. */
export const FRAMED_FEATURES =
  BlobFeature.aligned | BlobFeature.hasTarHeader | BlobFeature.hasToc | BlobFeature.capTarToc;

/** Bytes as they are stored, with the size and the SHA-256 of what they decode to. */
export interface Packed {
  stored: Buffer;
  compressor: "none" | "zstd";
  size: number;
  sha256: Buffer;
}

export function asIs(bytes: Buffer): Packed {
  return { stored: bytes, compressor: "none", size: bytes.length, sha256: digest("sha256", bytes) };
}

/** With zstd, unless that saves nothing. */
export function packed(bytes: Buffer): Packed {
  const stored = zstdCompress(bytes, 3);
  return { ...asIs(bytes), ...(stored.length < bytes.length && { stored, compressor: "zstd" }) };
}

/** The entries of `blob.meta` for chunks that are stored one by one. */
export function encodeChunkInfo({ features }: Blob, chunks: Chunk[]): Buffer {
  const Info = features & BlobFeature.chunkInfoV2 ? ChunkInfoV2 : ChunkInfoV1;
  const table = Buffer.alloc(chunks.length * Info.size);
  for (const { index, deviceOffset, size, storedOffset, storedSize, compressed } of chunks) {
    const flags = compressed ? ChunkInfoFlag.compressed : 0;
    const info = { deviceBlock: deviceOffset / PAGE, size, storedOffset, storedSize, flags };
    Info.write(table, index * Info.size, info);
  }
  return table;
}

export class BlobTail {
  readonly parts: Buffer[] = [];
  readonly #toc: Buffer[] = [];
  /** Where in the blob the next section starts. */
  offset = 0;

  /**
   * Starts the tail after the chunks of `blob`. Their TOC entry gets no digest: no reader checks it, the blob's own
   * digest covers them, and it would cost another pass over every byte.
   */
  endChunks({ storedSize, deviceSize }: Blob): void {
    this.offset = storedSize;
    this.#toc.push(TocEntry.encode({ name: SectionName.chunks, flags: TocFlag.none, storedSize, size: deviceSize }));
    this.#append(plainTarHeader(SectionName.chunks, storedSize));
  }

  add(name: string, content: Packed): void {
    this.#list(name, content);
    this.#append(plainTarHeader(name, content.stored.length));
  }

  /** Adds `blob.meta`, and notes its place in `blob`. Any ZRAN contexts follow the entries. */
  addChunkInfo(blob: Blob, table: Packed, contextCount = 0): void {
    const { compressor, stored, size } = table;
    const contextOffset = contextCount && blob.chunkCount * ChunkInfoV2.size;
    blob.chunkInfo = { compressor, offset: this.offset, storedSize: stored.length, size };
    const header = BlobMetaHeader.encode({
      magic: BLOB_META_MAGIC,
      features: blob.features,
      infoCompressor: COMPRESSORS.indexOf(compressor),
      chunkCount: blob.chunkCount,
      infoOffset: this.offset,
      infoStoredSize: stored.length,
      infoSize: size,
      contextOffset,
      contextSize: contextCount && size - contextOffset,
      contextCount,
      magic2: BLOB_META_MAGIC,
    });
    this.#list(SectionName.chunkInfo, table);
    this.#list(SectionName.chunkInfoHeader, asIs(header));
    this.#append(plainTarHeader(SectionName.chunkInfo, stored.length + header.length));
  }

  addIndex(table: ExtentTable): Section {
    const { stored, section } = packSection(encodeExtentTable(table), this.offset);
    const sha256 = Buffer.from(section.sha256, "hex");
    this.add(SectionName.index, { stored, compressor: "zstd", size: section.size, sha256 });
    return section;
  }

  /** Ends the blob with its TOC, and notes that in `blob`. */
  finish(blob: Blob): void {
    const entries = Buffer.concat(this.#toc);
    const toc = Buffer.concat([entries, plainTarHeader(SectionName.toc, entries.length)]);
    blob.toc = { digest: digest("sha256", toc), size: toc.length };
    this.#append(toc);
  }

  #list(name: string, { stored, compressor, size, sha256 }: Packed): void {
    const { offset } = this;
    this.#toc.push(
      TocEntry.encode({ name, flags: TocFlag[compressor], sha256, offset, storedSize: stored.length, size }),
    );
    this.#append(stored);
  }

  #append(bytes: Buffer): void {
    this.parts.push(bytes);
    this.offset += bytes.length;
  }
}
