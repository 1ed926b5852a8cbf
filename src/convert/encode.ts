// The heavy step of a conversion: hashing and compressing a batch of chunks. It runs on worker threads.
import { gzipSync } from "node:zlib";
import type { Compressor } from "../format/tree.js";
import { type DigestAlgorithm, digest } from "../native/digest.js";
import { lz4Compress } from "../native/lz4.js";
import { zstdBound, zstdCompress } from "../native/zstd.js";

/** A chunk is stored as frames of this many bytes, which a reader can fetch, decode and check one by one. */
export const FRAME_SIZE = 64 * 1024;
export const DIGEST_SIZE = 32;
const ZSTD_LEVEL = 3;

/** What a batch's output needs beyond the size of its input: compression stops once it is seen not to pay. */
export const OUTPUT_SLACK = zstdBound(FRAME_SIZE);

export interface Batch {
  /** The chunks, back to back. */
  input: ArrayBuffer;
  sizes: number[];
  /** Receives their stored bytes, back to back. */
  output: ArrayBuffer;
  /** Without one, the chunks are only hashed. */
  compressor: Compressor | undefined;
  digester: DigestAlgorithm;
}

/** A chunk is raw if its stored size is its own. One that is compressed but not by zstd has no frames. */
export interface EncodedBatch extends Pick<Batch, "input" | "output"> {
  storedSizes: Uint32Array;
  digests: Uint8Array;
  /** For each `FRAME_SIZE` of each chunk. */
  frameStoredSizes: Uint32Array;
  frameDigests: Uint8Array;
}

export const frameCount = (chunkSize: number) => Math.ceil(chunkSize / FRAME_SIZE);

/** Returns the compressed size, which is less than the chunk's unless compression did not pay. */
function compress(chunk: Buffer, output: Buffer, compressor: Compressor, frameSizes: Uint32Array): number {
  if (compressor === "none") return chunk.length;
  if (compressor === "lz4_block") return lz4Compress(chunk, output.subarray(0, chunk.length)) || chunk.length;
  if (compressor === "gzip") return gzipSync(chunk).copy(output);
  let size = 0;
  for (let at = 0, frame = 0; at < chunk.length && size < chunk.length; at += FRAME_SIZE, frame++) {
    frameSizes[frame] = zstdCompress(chunk.subarray(at, at + FRAME_SIZE), ZSTD_LEVEL, output.subarray(size)).length;
    size += frameSizes[frame];
  }
  return size;
}

export function encodeBatch({ input, sizes, output, compressor, digester }: Batch): EncodedBatch {
  const frames = sizes.reduce((sum, size) => sum + frameCount(size), 0);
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
      storedSizes[i] = compressed < size ? compressed : chunk.copy(room);
      written += storedSizes[i];
    }
    const isFramed = compressor === "zstd" || !compressor || storedSizes[i] === size;
    for (let at = 0; at < size; at += FRAME_SIZE, frame++) {
      if (size <= FRAME_SIZE) frameDigests.set(whole, frame * DIGEST_SIZE);
      else if (isFramed) frameDigests.set(digest(digester, chunk.subarray(at, at + FRAME_SIZE)), frame * DIGEST_SIZE);
    }
    read += size;
  }
  return { input, output, storedSizes, digests, frameStoredSizes, frameDigests };
}
