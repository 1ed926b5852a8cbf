// The heavy step of a conversion: hashing and compressing a batch of chunks. It runs on worker threads.
import { gzipSync } from "node:zlib";
import type { Compressor } from "../format/tree.js";
import { type DigestAlgorithm, digest } from "../native/digest.js";
import { once } from "../native/library.js";
import { lz4Compress } from "../native/lz4.js";
import { copyShared } from "../native/memory.js";
import { zstdBound, zstdTuned } from "../native/zstd.js";

/**
 * A chunk is stored as frames of this many bytes, which a reader can fetch, decode and check one by one. Smaller ones
 * would make an image over 6% larger than whole chunks do, or need a slower level.
 */
export const FRAME_SIZE = 96 * 1024;
/** A chunk that is only hashed gets a digest for each so many bytes. */
export const ZRAN_FRAME_SIZE = 64 * 1024;
export const DIGEST_SIZE = 32;

/** The fast strategy with a table that suits a frame: a quarter less time than level 3, for 1.5% more bytes. */
const compressFrame = once(() => zstdTuned({ level: 1, hashLog: 16, minMatch: 5 }));

/** What a batch's output needs beyond the size of its input: compression stops once it is seen not to pay. */
export const OUTPUT_SLACK = zstdBound(FRAME_SIZE);

export interface Batch {
  /** The chunks, back to back. Shared, since each buffer moved between threads brings a full collection nearer. */
  input: SharedArrayBuffer;
  sizes: number[];
  /** Receives their stored bytes, back to back. */
  output: SharedArrayBuffer;
  /** Without one, the chunks are only hashed. */
  compressor: Compressor | undefined;
  digester: DigestAlgorithm;
}

/** A chunk is raw if its stored size is its own. One that is compressed but not by zstd has no frames. */
export interface EncodedBatch {
  storedSizes: Uint32Array;
  digests: Uint8Array;
  /** For each frame of each chunk. */
  frameStoredSizes: Uint32Array;
  frameDigests: Uint8Array;
}

export const frameSizeFor = (compressor: Batch["compressor"]) => (compressor ? FRAME_SIZE : ZRAN_FRAME_SIZE);

/** Returns the compressed size, which is less than the chunk's unless compression did not pay. */
function compress(chunk: Buffer, output: Buffer, compressor: Compressor, frameSizes: Uint32Array): number {
  if (compressor === "none") return chunk.length;
  if (compressor === "lz4_block") return lz4Compress(chunk, output.subarray(0, chunk.length)) || chunk.length;
  if (compressor === "gzip") return copyShared(gzipSync(chunk), output);
  let size = 0;
  for (let at = 0, frame = 0; at < chunk.length && size < chunk.length; at += FRAME_SIZE, frame++) {
    frameSizes[frame] = compressFrame()(chunk.subarray(at, at + FRAME_SIZE), output.subarray(size));
    size += frameSizes[frame];
  }
  return size;
}

export function encodeBatch({ input, sizes, output, compressor, digester }: Batch): EncodedBatch {
  const frameSize = frameSizeFor(compressor);
  const frames = sizes.reduce((sum, size) => sum + Math.ceil(size / frameSize), 0);
  const storedSizes = new Uint32Array(sizes.length);
  const digests = new Uint8Array(sizes.length * DIGEST_SIZE);
  const frameStoredSizes = new Uint32Array(frames);
  const frameDigests = new Uint8Array(frames * DIGEST_SIZE);
  let [read, written, frame] = [0, 0, 0];
  for (const [i, size] of sizes.entries()) {
    const chunk = Buffer.from(input, read, size);
    const whole = digest(digester, chunk);
    digests.set(whole, i * DIGEST_SIZE);
    if (compressor) {
      const room = Buffer.from(output, written);
      const compressed = compress(chunk, room, compressor, frameStoredSizes.subarray(frame));
      storedSizes[i] = compressed < size ? compressed : copyShared(chunk, room);
      written += storedSizes[i];
    }
    const isFramed = compressor === "zstd" || !compressor || storedSizes[i] === size;
    for (let at = 0; at < size; at += frameSize, frame++) {
      if (size <= frameSize) frameDigests.set(whole, frame * DIGEST_SIZE);
      else if (isFramed) frameDigests.set(digest(digester, chunk.subarray(at, at + frameSize)), frame * DIGEST_SIZE);
    }
    read += size;
  }
  return { storedSizes, digests, frameStoredSizes, frameDigests };
}
