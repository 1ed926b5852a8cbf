// Indexes a gzip layer rather than converting it. The meta blob holds the index in two forms: Nydus's contexts, and
// Lazuli's extent table, whose units are several times smaller and whose windows are fetched on demand.
import { createHash } from "node:crypto";
import { LazuliError } from "../errors.js";
import { Codec, ExtentTableBuilder } from "../format/extents.js";
import type { Section } from "../format/head.js";
import { BlobTail, FRAMED_FEATURES, type Packed, packed } from "../format/rafs/blob-tail.js";
import {
  BlobFeature,
  ChunkInfoFlag,
  ChunkInfoV2,
  MAX_CHUNK_SIZE,
  SectionName,
  ZranContext,
} from "../format/rafs/layout.js";
import { TAR_BLOCK } from "../format/tar/header.js";
import { type Chunk, PAGE } from "../format/tree.js";
import { struct, u32 } from "../native/struct.js";
import { WINDOW_SIZE } from "../native/zlib.js";
import { zstdCompress, zstdDecompress } from "../native/zstd.js";
import { digestHex } from "../oci/reference.js";
import { type BlobOptions, type BuiltBlob, emptyBlob, inlinedBootstrap, layerTrees, type StoreBlob } from "./blob.js";
import { Chunker } from "./chunker.js";
import { compressionOf, Input, readLayer } from "./decompress.js";
import { DIGEST_SIZE, ZRAN_FRAME_SIZE } from "./encode.js";
import { type AccessPoint, AccessPoints, firstByte } from "./zran-points.js";

/** Nydus opens a context once so much input is consumed, or when the next chunk could pass so much output. */
const CONTEXT = { input: 512 * 1024, output: 2 * 1024 * 1024 };

const SkippableFrame = struct({ magic: u32, size: u32 });
const SKIPPABLE_MAGIC = 0x184d2a50;

const FEATURES = FRAMED_FEATURES | BlobFeature.chunkInfoV2 | BlobFeature.zran | BlobFeature.separate;

/** The layer is sound, but cannot be read in place. */
export class NotIndexable extends LazuliError {
  constructor(reason: string) {
    super("UNSUPPORTED", reason);
  }
}

interface Located {
  chunk: Chunk;
  tarOffset: number;
  frameDigests: Uint8Array;
}

/** Consecutive items that are read from one access point. `end` is where the last one ends in the tar. */
interface Span<Item> {
  point: AccessPoint;
  end: number;
  items: Item[];
}

function checkSpan({ point, end }: Span<unknown>, inputEnd: number): void {
  if (Math.max(end - point.outOffset, inputEnd - point.inOffset) > MAX_CHUNK_SIZE) {
    throw new NotIndexable("some of it takes over 16 MiB of inflating to reach");
  }
}

/** The entries and contexts of Nydus's table. It also gives each chunk the input that went by while it was made. */
function chunkInfoTable(chunks: Located[], points: AccessPoints, chunkSize: number) {
  const contexts: Span<Located>[] = [];
  for (const located of chunks) {
    const { tarOffset, chunk } = located;
    const point = points.before(tarOffset);
    const open = contexts.at(-1);
    const isFull = ({ inOffset, outOffset }: AccessPoint) =>
      point.inOffset - inOffset >= CONTEXT.input || tarOffset - outOffset + chunkSize >= CONTEXT.output;
    if (!open || (open.point !== point && isFull(open.point))) contexts.push({ point, end: 0, items: [] });
    const context = contexts[contexts.length - 1];
    context.items.push(located);
    context.end = tarOffset + chunk.size;
  }

  const contextsAt = chunks.length * ChunkInfoV2.size;
  const fixed = Buffer.alloc(contextsAt + contexts.length * ZranContext.size);
  let windowOffset = 0;
  let storedEnd = 0;
  for (const [context, span] of contexts.entries()) {
    const { point, end, items } = span;
    checkSpan(span, points.blockAfter(end));
    const [inSize, outSize] = [points.blockAfter(end) - point.inOffset, end - point.outOffset];
    const windowSize = point.window.size;
    ZranContext.write(fixed, contextsAt + context * ZranContext.size, {
      ...point,
      inSize,
      outSize,
      windowOffset,
      windowSize,
    });
    windowOffset += windowSize;
    for (const { chunk, tarOffset } of items) {
      chunk.compressed = true;
      chunk.storedOffset = Math.max(storedEnd, point.inOffset);
      storedEnd = Math.max(chunk.storedOffset, points.inputFor(tarOffset + chunk.size));
      chunk.storedSize = Math.min(storedEnd - chunk.storedOffset, MAX_CHUNK_SIZE - 1);
      ChunkInfoV2.write(fixed, chunk.index * ChunkInfoV2.size, {
        ...chunk,
        deviceBlock: chunk.deviceOffset / PAGE,
        flags: ChunkInfoFlag.compressed | ChunkInfoFlag.zran,
        context,
        contextOffset: tarOffset - point.outOffset,
      });
    }
  }
  return { fixed, opening: new Set(contexts.map(({ point }) => point)) };
}

/**
 * Nydus's table as a run of zstd frames, which holds every window once: those of points that open no context lie in
 * skippable frames, where only Lazuli looks. Returns also where each point's frame is.
 */
function packTable(fixed: Buffer, points: readonly AccessPoint[], opening: Set<AccessPoint>) {
  const parts: Uint8Array[] = [];
  const hash = createHash("sha256");
  let [storedSize, size] = [0, 0];
  const add = (stored: Uint8Array, plain?: Buffer) => {
    parts.push(stored);
    storedSize += stored.length;
    size += plain?.length ?? 0;
    if (plain) hash.update(plain);
  };
  add(zstdCompress(fixed, 3), fixed);
  const room = Buffer.alloc(WINDOW_SIZE);
  const windowOffsets = new Map<AccessPoint, number>();
  for (const point of points) {
    const { frame } = point.window;
    const isHidden = frame.length > 0 && !opening.has(point);
    if (isHidden) add(SkippableFrame.encode({ magic: SKIPPABLE_MAGIC, size: frame.length }));
    windowOffsets.set(point, storedSize);
    if (frame.length > 0) add(frame, isHidden ? undefined : room.subarray(0, zstdDecompress(frame, room)));
  }
  if (storedSize >= size) {
    // Nydus refuses a table that grew by being compressed.
    const filler = Buffer.alloc(storedSize + PAGE);
    add(zstdCompress(filler, 3), filler);
  }
  const table: Packed = { stored: Buffer.concat(parts), compressor: "zstd", size, sha256: hash.digest() };
  return { table, windowOffsets };
}

function extentTable(chunks: Located[], points: AccessPoints, windowOffsets: Map<AccessPoint, number>) {
  const table = new ExtentTableBuilder();
  let unit: Span<Parameters<ExtentTableBuilder["addExtent"]>> | undefined;
  const close = () => {
    if (!unit) return;
    const { point, end, items } = unit;
    const [storedOffset, windowSize] = [firstByte(point), point.window.frame.length];
    const [storedSize, size] = [points.inputFor(end) - storedOffset, end - point.outOffset];
    const windowOffset = windowOffsets.get(point) as number;
    table.addUnit({ codec: Codec.zran, storedOffset, storedSize, size, bits: point.bits, windowOffset, windowSize });
    for (const extent of items) table.addExtent(...extent);
  };
  for (const { chunk, tarOffset, frameDigests } of chunks) {
    for (let at = 0, digestAt = 0; at < chunk.size; at += ZRAN_FRAME_SIZE, digestAt += DIGEST_SIZE) {
      const point = points.before(tarOffset + at);
      if (point !== unit?.point) {
        close();
        unit = { point, end: 0, items: [] };
      }
      const size = Math.min(ZRAN_FRAME_SIZE, chunk.size - at);
      const digest = frameDigests.subarray(digestAt, digestAt + DIGEST_SIZE);
      unit.items.push([chunk.deviceOffset + at, size, digest, tarOffset + at - point.outOffset]);
      unit.end = tarOffset + at + size;
    }
  }
  close();
  return table.finish("sha256");
}

async function* hashing(layer: AsyncIterable<Buffer>, hash: { update(bytes: Buffer): unknown }) {
  for await (const bytes of layer) {
    hash.update(bytes);
    yield bytes;
  }
}

/**
 * Builds the meta blob of a gzip layer, or throws `NotIndexable` with nothing stored. Give `layerDigest` if reading
 * `layer` checks it anyway.
 */
export async function buildZranBlob(
  layer: AsyncIterable<Buffer>,
  options: BlobOptions,
  store: StoreBlob,
  layerDigest?: string,
): Promise<BuiltBlob> {
  if (layerDigest && !layerDigest.startsWith("sha256:")) throw new NotIndexable("its digest is not a SHA-256");
  const hash = createHash("sha256");
  const input = new Input(layerDigest ? layer : hashing(layer, hash));
  if (compressionOf(await input.fill(TAR_BLOCK)) !== "gzip") {
    await input.close();
    throw new NotIndexable("it is not compressed with gzip");
  }
  const blob = emptyBlob("gzip", "sha256", FEATURES);
  const chunker = new Chunker(blob, { chunkSize: options.chunkSize, compressor: undefined });
  const points = new AccessPoints();
  const chunks: Located[] = [];
  for await (const group of chunker.cut([readLayer(input, points.onBlock)])) {
    for (const { chunk, tarOffset, frameDigests } of group) {
      if (Number.isNaN(tarOffset)) throw new NotIndexable("it holds a sparse file");
      chunks.push({ chunk, tarOffset, frameDigests });
    }
  }
  await points.finish(input.offset);
  blob.id = layerDigest ? digestHex(layerDigest) : hash.digest("hex");
  blob.storedSize = input.offset;

  const tail = new BlobTail();
  let index: Section | undefined;
  if (chunks.length > 0) {
    const { fixed, opening } = chunkInfoTable(chunks, points, options.chunkSize);
    // The table starts the meta blob, so its offsets are the blob's.
    const { table, windowOffsets } = packTable(fixed, points.all, opening);
    tail.addChunkInfo(blob, table, opening.size);
    index = tail.addIndex(extentTable(chunks, points, windowOffsets));
  }
  const trees = layerTrees(chunker, blob, options);
  const inlined = inlinedBootstrap(blob, trees, options);
  if (inlined) tail.add(SectionName.bootstrap, packed(inlined));
  tail.finish(blob);
  const stored = await store([Buffer.concat(tail.parts)]);
  blob.metaBlob = { id: digestHex(stored.digest), size: stored.size };
  return { stored, blob, index, trees };
}
