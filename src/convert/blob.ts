// Turns layers into one blob, as a stream, and a tree for each.
import { LazuliError } from "../errors.js";
import { Codec, ExtentTableBuilder } from "../format/extents.js";
import type { Section } from "../format/head.js";
import { eachNode } from "../format/merge.js";
import { asIs, BlobTail, encodeChunkInfo, FRAMED_FEATURES, packed } from "../format/rafs/blob-tail.js";
import {
  BlobFeature,
  COMPRESSORS,
  DIGESTERS,
  MAX_CHUNK_SIZE,
  MIN_CHUNK_SIZE,
  SectionName,
} from "../format/rafs/layout.js";
import { plainTarHeader } from "../format/tar/header.js";
import type { Blob, Chunk, Compressor, Tree } from "../format/tree.js";
import type { DigestAlgorithm } from "../native/digest.js";
import type { ImageTarget } from "../oci/types.js";
import { Chunker, type FreshChunk } from "./chunker.js";
import type { EntryStream } from "./decompress.js";
import { DIGEST_SIZE, FRAME_SIZE } from "./encode.js";

export interface BlobSettings {
  fsVersion: 5 | 6;
  compressor: Compressor;
  digester: DigestAlgorithm;
  chunkSize: number;
}

/** The settings with their defaults filled in, or a refusal of those that the format cannot express. */
export function blobSettings(given: { [K in keyof BlobSettings]?: BlobSettings[K] | undefined }): BlobSettings {
  const { fsVersion = 6, compressor = "zstd", digester = "sha256", chunkSize = 1024 * 1024 } = given;
  const choices = [
    [fsVersion, [5, 6]],
    [compressor, COMPRESSORS],
    [digester, DIGESTERS],
  ] as [unknown, readonly unknown[]][];
  for (const [value, known] of choices) {
    if (!known.includes(value)) throw new LazuliError("USAGE", `${value} is not one of ${known.join(", ")}`);
  }
  // The table that gzip chunks need cannot hold a stored size of 16 MiB.
  const largest = compressor === "gzip" ? MAX_CHUNK_SIZE / 2 : MAX_CHUNK_SIZE;
  if (!Number.isInteger(Math.log2(chunkSize)) || chunkSize < MIN_CHUNK_SIZE || chunkSize > largest) {
    const range = `from 4K to ${largest / 2 ** 20}M`;
    throw new LazuliError("USAGE", `the chunk size must be a power of two ${range}, not ${chunkSize}`);
  }
  return { fsVersion, compressor, digester, chunkSize };
}

export interface BlobOptions extends BlobSettings {
  /** From `chunkDictionary`. */
  dictionary?: ReadonlyMap<string, Chunk> | undefined;
  /** Serializes the layer's tree, to be stored in the blob itself. The blob has no id at that point. */
  inlineBootstrap?: ((tree: Tree) => Buffer) | undefined;
}

/** Stores a blob as it is produced, wherever the caller wants it. */
export type StoreBlob = ImageTarget["writeBlob"];

export interface BuiltBlob {
  /** What was stored: the blob or, for ZRAN, its meta blob. */
  stored: { digest: string; size: number };
  blob: Blob;
  /** Where the stored blob holds the extent table. A v5 blob has none, nor has one without chunks. */
  index: Section | undefined;
  /** One for each layer, with its whiteouts still in it. */
  trees: Tree[];
}

/** The chunks of `tree` for `BlobOptions.dictionary`. */
export function chunkDictionary(tree: Tree, { chunkSize, digester }: BlobSettings): Map<string, Chunk> {
  if (tree.chunkSize !== chunkSize || tree.blobs.some((blob) => blob.digester !== digester)) {
    const theirs = `${tree.chunkSize}-byte chunks and ${tree.digester}`;
    throw new LazuliError("USAGE", `the chunk dictionary has ${theirs}, not ${chunkSize}-byte chunks and ${digester}`);
  }
  const chunks = new Map<string, Chunk>();
  eachNode(tree.root, (node) => {
    for (const chunk of node.chunks ?? []) chunks.set(chunk.digest.toString("latin1"), chunk);
  });
  return chunks;
}

/** A blob with no chunks yet, under the id that Nydus gives one that is not yet known. */
export function emptyBlob(compressor: Compressor, digester: DigestAlgorithm, features: number): Blob {
  return { id: "x".repeat(64), chunkCount: 0, compressor, digester, features, storedSize: 0, deviceSize: 0 };
}

export function layerTrees(chunker: Chunker, blob: Blob, { chunkSize }: BlobSettings): Tree[] {
  const blobs = [...chunker.borrowed, ...(blob.chunkCount > 0 ? [blob] : [])];
  const { compressor, digester } = blob;
  return chunker.roots.map((root) => ({ root, blobs, chunkSize, compressor, digester, prefetch: [] }));
}

/** The bootstrap that `options` want inside the blob, if any. */
export function inlinedBootstrap(blob: Blob, [tree]: Tree[], options: BlobOptions): Buffer | undefined {
  const { features } = blob;
  blob.features |= BlobFeature.inlinedBootstrap;
  const bootstrap = options.inlineBootstrap?.(tree);
  blob.features = features;
  return bootstrap;
}

function addExtents(table: ExtentTableBuilder, { chunk, frameStoredSizes, frameDigests }: FreshChunk): void {
  const codec = chunk.compressed ? Codec[chunk.blob.compressor] : Codec.none;
  if (codec === Codec.lz4_block || codec === Codec.gzip) {
    table.addUnit({ codec, storedOffset: chunk.storedOffset, storedSize: chunk.storedSize, size: chunk.size });
    table.addExtent(chunk.deviceOffset, chunk.size, chunk.digest);
    return;
  }
  for (let at = 0, frame = 0, { storedOffset } = chunk; at < chunk.size; at += FRAME_SIZE, frame++) {
    const size = Math.min(FRAME_SIZE, chunk.size - at);
    const storedSize = chunk.compressed ? frameStoredSizes[frame] : size;
    table.addUnit({ codec, storedOffset, storedSize, size });
    table.addExtent(
      chunk.deviceOffset + at,
      size,
      frameDigests.subarray(frame * DIGEST_SIZE, (frame + 1) * DIGEST_SIZE),
    );
    storedOffset += storedSize;
  }
}

/** The stored bytes of a batch's new chunks, in as few pieces as the duplicates between them allow. */
function* storedRuns(group: FreshChunk[]): Generator<Buffer> {
  for (let first = 0, i = 0; i < group.length; i++) {
    const { buffer, byteOffset, length } = group[i].stored;
    if (group[i + 1]?.stored.byteOffset === byteOffset + length) continue;
    const start = group[first].stored.byteOffset;
    yield Buffer.from(buffer, start, byteOffset + length - start);
    first = i + 1;
  }
}

function featuresOf({ fsVersion, compressor }: BlobSettings): number {
  if (fsVersion === 5) return BlobFeature.aligned | BlobFeature.hasTarHeader | BlobFeature.capTarToc;
  // Nydus takes a gzip blob with the older chunk table for a stargz layer.
  return FRAMED_FEATURES | BlobFeature.inlinedChunkDigest | (compressor === "gzip" ? BlobFeature.chunkInfoV2 : 0);
}

/** Builds the blob that holds the data of `layers`. It depends only on them and on `options`. */
export async function buildBlob(layers: EntryStream[], options: BlobOptions, store: StoreBlob): Promise<BuiltBlob> {
  const blob = emptyBlob(options.compressor, options.digester, featuresOf(options));
  const chunker = new Chunker(blob, options);
  let index: Section | undefined;

  async function* content(): AsyncGenerator<Buffer> {
    const table = new ExtentTableBuilder();
    for await (const group of chunker.cut(layers)) {
      if (options.fsVersion === 6) for (const fresh of group) addExtents(table, fresh);
      yield* storedRuns(group);
    }
    const { chunks } = chunker;
    const bootstrap = () => inlinedBootstrap(blob, layerTrees(chunker, blob, options), options);
    if (options.fsVersion === 5) {
      yield plainTarHeader(SectionName.chunks, blob.storedSize);
      const inlined = bootstrap();
      if (inlined) yield* [inlined, plainTarHeader(SectionName.bootstrap, inlined.length)];
      return;
    }
    const tail = new BlobTail();
    if (chunks.length > 0) {
      tail.endChunks(blob);
      tail.addChunkInfo(blob, packed(encodeChunkInfo(blob, chunks)));
      tail.add(SectionName.digests, asIs(Buffer.concat(chunks.map((chunk) => chunk.digest))));
      index = tail.addIndex(table.finish(blob.digester));
    }
    blob.storedSize = tail.offset;
    const inlined = bootstrap();
    if (inlined) tail.add(SectionName.bootstrap, packed(inlined));
    tail.finish(blob);
    yield Buffer.concat(tail.parts);
  }

  const stored = await store(content());
  blob.id = stored.digest.slice("sha256:".length);
  blob.storedSize = stored.size;
  return { stored, blob, index, trees: layerTrees(chunker, blob, options) };
}
