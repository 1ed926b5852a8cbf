// Turns the chunks of an upstream blob into an extent table. Sizes and digests come from the bootstrap alone;
// `blob.meta` only says where to look, so a wrong one fails a read and never changes it.
import { LazuliError } from "../../errors.js";
import type { Infer } from "../../native/struct.js";
import { WINDOW_SIZE } from "../../native/zlib.js";
import { Codec, type ExtentTable, ExtentTableBuilder } from "../extents.js";
import { type Blob, type Chunk, PAGE } from "../tree.js";
import {
  BatchContext,
  BLOB_META_MAGIC,
  BlobFeature,
  BlobMetaHeader,
  ChunkInfoFlag,
  ChunkInfoV1,
  ChunkInfoV2,
  ZranContext,
} from "./layout.js";

/** A blob's `blob.meta`: its decompressed table, and what its header adds. */
export interface BlobMeta {
  table: Buffer;
  contextCount: number;
}

/** Checks the `header` of a blob's `table` against the bootstrap. */
export function readBlobMeta(blob: Blob, table: Buffer, header: Buffer): BlobMeta {
  const fields = header.length === BlobMetaHeader.size ? BlobMetaHeader.read(header) : undefined;
  if (fields?.magic !== BLOB_META_MAGIC || fields.chunkCount !== blob.chunkCount || fields.infoSize !== table.length) {
    throw malformed(blob, "the header of blob.meta does not agree with the bootstrap");
  }
  return { table, contextCount: fields.contextCount };
}

/** Whether the chunk table alone cannot locate the chunks of `blob`. */
export function needsChunkInfo(blob: Blob): boolean {
  return (blob.features & (BlobFeature.batch | BlobFeature.zran)) !== 0;
}

const malformed = (blob: Blob, defect: string) => new LazuliError("MALFORMED", `blob ${blob.id}: ${defect}`);

/** What `blob.meta` says of `chunk`, which must agree with the bootstrap. */
function placeOf(chunk: Chunk, info: Buffer): Infer<typeof ChunkInfoV2> {
  const { blob, index } = chunk;
  const isV2 = (blob.features & BlobFeature.chunkInfoV2) !== 0;
  const size = isV2 ? ChunkInfoV2.size : ChunkInfoV1.size;
  if (index >= blob.chunkCount || blob.chunkCount * size > info.length) {
    throw malformed(blob, `chunk ${index} is missing from blob.meta`);
  }
  const place = isV2
    ? ChunkInfoV2.read(info, index * size)
    : { ...ChunkInfoV1.read(info, index * size), flags: 0, context: 0, contextOffset: 0 };
  const isAlone = !(place.flags & (ChunkInfoFlag.batch | ChunkInfoFlag.zran));
  const moved = isAlone && (place.storedOffset !== chunk.storedOffset || place.storedSize !== chunk.storedSize);
  if (moved || place.deviceBlock * PAGE !== chunk.deviceOffset || place.size !== chunk.size) {
    throw malformed(blob, `blob.meta and the bootstrap disagree about chunk ${index}`);
  }
  return place;
}

function plainUnit({ blob, compressed, storedOffset, storedSize, size }: Chunk) {
  const codec = compressed ? Codec[blob.compressor] : Codec.none;
  // In a blob that was made from an eStargz table, stored sizes are upper bounds.
  const room = codec === Codec.gzip && blob.storedSize > storedOffset ? blob.storedSize - storedOffset : storedSize;
  return { codec, storedOffset, storedSize: Math.min(storedSize, room), size };
}

/**
 * The table of the `chunks` that an image uses in `blob`, in the order of their device offsets. `meta` is
 * required if `needsChunkInfo`, and otherwise only compared with the chunks.
 */
export function chunkExtents(blob: Blob, chunks: Chunk[], meta?: BlobMeta): ExtentTable {
  const info = meta?.table;
  const builder = new ExtentTableBuilder();
  const places = info ? chunks.map((chunk) => placeOf(chunk, info)) : [];
  const contexts = info?.subarray(blob.chunkCount * ChunkInfoV2.size) ?? Buffer.alloc(0);
  const isShared = (i: number) => (places[i]?.flags & (ChunkInfoFlag.batch | ChunkInfoFlag.zran)) !== 0;
  const windowsStart = (meta?.contextCount ?? 0) * ZranContext.size;
  const windows: Buffer[] = [];
  let windowBytes = 0;

  function sharedUnit(first: number, size: number) {
    const { flags, context, storedOffset } = places[first];
    const at = context * ZranContext.size;
    if (at + ZranContext.size > contexts.length) throw malformed(blob, `context ${context} is out of range`);
    if (flags & ChunkInfoFlag.batch) {
      const batch = BatchContext.read(contexts, at);
      return { codec: batch.storedSize === batch.size ? Codec.none : Codec[blob.compressor], storedOffset, ...batch };
    }
    const { inOffset, inSize, bits, windowOffset, windowSize } = ZranContext.read(contexts, at);
    const windowAt = windowsStart + windowOffset;
    const partial = bits > 0 ? 1 : 0;
    windowBytes += windowSize;
    const fits = windowSize <= WINDOW_SIZE && Math.max(windowAt + windowSize, windowBytes) <= contexts.length;
    if (!fits || inOffset < partial || inOffset > 2 ** 40) throw malformed(blob, `context ${context} is out of range`);
    windows.push(contexts.subarray(windowAt, windowAt + windowSize));
    const window = { windowOffset: windowBytes - windowSize, windowSize };
    return { codec: Codec.zran, storedOffset: inOffset - partial, storedSize: inSize + partial, size, bits, ...window };
  }

  for (let i = 0; i < chunks.length; ) {
    let end = i + 1;
    if (isShared(i)) {
      while (isShared(end) && places[end].context === places[i].context) end++;
      const size = places.slice(i, end).reduce((most, place) => Math.max(most, place.contextOffset + place.size), 0);
      builder.addUnit(sharedUnit(i, size));
    } else {
      builder.addUnit(plainUnit(chunks[i]));
    }
    for (; i < end; i++) {
      const { deviceOffset, size, digest } = chunks[i];
      builder.addExtent(deviceOffset, size, digest, isShared(i) ? places[i].contextOffset : 0);
    }
  }
  return builder.finish(blob.digester, Buffer.concat(windows));
}
