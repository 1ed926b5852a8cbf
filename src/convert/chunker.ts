// Cuts the files of layers into chunks, has them encoded in batches, and gives each file its chunks.
// Batches are settled in the order in which they were cut, so the result does not depend on the count of threads.
import { LayerBuilder } from "../format/layer.js";
import { checkLimit } from "../format/limits.js";
import type { Entry } from "../format/tar/reader.js";
import { type Blob, type Chunk, type Compressor, type Node, PAGE } from "../format/tree.js";
import { copyShared } from "../native/memory.js";
import { alignUp } from "../native/struct.js";
import type { EntryStream } from "./decompress.js";
import { type Batch, DIGEST_SIZE, type EncodedBatch, encodeBatch, frameSizeFor, OUTPUT_SLACK } from "./encode.js";
import { runJob, WORKERS } from "./pool.js";

const BATCH_BYTES = 1024 * 1024;
const BATCH_SLOTS = 4096;
/** The most that one blob's batches hold, whatever the chunk size and the count of threads. */
const FLIGHT_BYTES = 32 * 1024 * 1024;
/** A blob smaller than this is encoded sooner than a thread starts. */
const INLINE_BYTES = 256 * 1024;

export interface ChunkerOptions {
  chunkSize: number;
  /** Without one, the chunks are only hashed. */
  compressor: Compressor | undefined;
  /** Chunks of other blobs, by their digests as byte strings, to use in place of equal ones. */
  dictionary?: ReadonlyMap<string, Chunk> | undefined;
}

/** A chunk that the blob did not have. Its views are valid until the next group is asked for. */
export interface FreshChunk {
  chunk: Chunk;
  stored: Buffer;
  frameStoredSizes: Uint32Array;
  frameDigests: Uint8Array;
  /** Where it lies in the tar; NaN if it is not there in one piece. */
  tarOffset: number;
}

/** One chunk of one file. A chunk of zeros is encoded once: later ones have size 0. */
interface Slot {
  file: Node;
  position: number;
  size: number;
  isZeros: boolean;
  tarOffset: number;
}

type Buffers = Pick<Batch, "input" | "output">;

export class Chunker {
  readonly roots: Node[] = [];
  readonly chunks: Chunk[] = [];
  /** The dictionary's blobs that are in use. */
  readonly borrowed = new Set<Blob>();
  readonly #blob: Blob;
  readonly #options: ChunkerOptions;
  readonly #known = new Map<string, Chunk>();
  readonly #zeros: Buffer;
  readonly #capacity: number;
  readonly #spare: Buffers[] = [];
  readonly #flight: { slots: Slot[]; buffers: Buffers; encoded: Promise<EncodedBatch> | EncodedBatch }[] = [];
  #zeroChunk: Chunk | undefined;
  #hasCutZeros = false;
  #slotCount = 0;

  // The batch that is being filled: whole chunks up to `#chunkStart`, then part of one.
  #buffers: Buffers | undefined;
  #slots: Slot[] = [];
  #chunkStart = 0;
  #filled = 0;
  // The file that is being cut, and how many of its bytes are in whole chunks.
  #file: Node | undefined;
  #fileOffset = 0;
  #tarOffset = 0;

  /** Keeps the counts and sizes of `blob` up to date. */
  constructor(blob: Blob, options: ChunkerOptions) {
    this.#blob = blob;
    this.#options = options;
    this.#zeros = Buffer.alloc(options.chunkSize);
    this.#capacity = BATCH_BYTES + options.chunkSize;
  }

  /** Reads `layers` in turn, and yields their new chunks in order. */
  async *cut(layers: Iterable<EntryStream>): AsyncGenerator<FreshChunk[]> {
    const depth = Math.min(WORKERS + 2, Math.floor(FLIGHT_BYTES / this.#capacity));
    for (const layer of layers) {
      const builder = new LayerBuilder();
      this.roots.push(builder.root);
      for await (const pieces of layer) {
        for (const piece of pieces) {
          if (typeof piece !== "number" && !(piece instanceof Uint8Array)) {
            this.#startFile(builder.add(piece), piece);
            continue;
          }
          const length = typeof piece === "number" ? piece : piece.length;
          for (let at = 0; at < length && this.#file; ) {
            at += this.#take(this.#file, piece, at, length - at);
            if (this.#chunkStart < BATCH_BYTES && this.#slots.length < BATCH_SLOTS) continue;
            this.#submit(false);
            if (this.#flight.length >= depth) yield* this.#settleOldest();
          }
        }
      }
    }
    if (this.#slots.length > 0) this.#submit(this.#chunkStart < INLINE_BYTES);
    while (this.#flight.length > 0) yield* this.#settleOldest();
  }

  #startFile(file: Node | undefined, { offset = Number.NaN }: Entry): void {
    this.#file = file;
    this.#fileOffset = 0;
    this.#tarOffset = offset;
    if (!file) return;
    const count = Math.ceil(file.size / this.#options.chunkSize);
    this.#slotCount += count;
    checkLimit("extents", this.#slotCount, "chunks in a layer");
    file.chunks = new Array(count);
  }

  /** Adds up to `left` bytes of `piece` from `at` to the current chunk, and returns their count. */
  #take(file: Node, piece: Buffer | number, at: number, left: number): number {
    const { chunkSize } = this.#options;
    const size = Math.min(chunkSize, file.size - this.#fileOffset);
    const count = Math.min(left, this.#chunkStart + size - this.#filled);
    if (count <= 0) throw new RangeError("a file has more data than its size");
    this.#buffers ??= this.#spare.pop() ?? this.#allocate();
    const chunk = Buffer.from(this.#buffers.input, this.#chunkStart, size);
    const from = this.#filled - this.#chunkStart;
    const isKnownHole = typeof piece === "number" && count === chunkSize && this.#hasCutZeros;
    if (typeof piece !== "number") copyShared(piece.subarray(at), chunk.subarray(from));
    else if (!isKnownHole) chunk.fill(0, from, from + count);
    this.#filled += count;
    if (from + count < size) return count;

    const isZeros = isKnownHole || (size === chunkSize && chunk.equals(this.#zeros));
    const kept = isZeros && this.#hasCutZeros ? 0 : size;
    const position = this.#fileOffset / chunkSize;
    this.#slots.push({ file, position, size: kept, isZeros, tarOffset: this.#tarOffset + this.#fileOffset });
    this.#hasCutZeros ||= isZeros;
    this.#fileOffset += size;
    this.#filled = this.#chunkStart += kept;
    return count;
  }

  #allocate(): Buffers {
    const outputSize = this.#options.compressor ? this.#capacity + OUTPUT_SLACK : 0;
    return { input: new SharedArrayBuffer(this.#capacity), output: new SharedArrayBuffer(outputSize) };
  }

  #submit(inline: boolean): void {
    const slots = this.#slots;
    const sizes = slots.map((slot) => slot.size).filter(Boolean);
    const { compressor } = this.#options;
    const buffers = this.#buffers as Buffers;
    const batch = { ...buffers, sizes, compressor, digester: this.#blob.digester };
    this.#flight.push({ slots, buffers, encoded: inline ? encodeBatch(batch) : runJob("encodeBatch", batch) });
    this.#buffers = undefined;
    this.#slots = [];
    this.#filled = this.#chunkStart = 0;
  }

  async *#settleOldest(): AsyncGenerator<FreshChunk[]> {
    const [{ slots, buffers, encoded }] = this.#flight.splice(0, 1);
    yield this.#settle(slots, await encoded, buffers.output);
    this.#spare.push(buffers);
  }

  #settle(slots: Slot[], batch: EncodedBatch, output: SharedArrayBuffer): FreshChunk[] {
    const digests = Buffer.from(batch.digests.buffer);
    const frameSize = frameSizeFor(this.#options.compressor);
    const fresh: FreshChunk[] = [];
    let [i, storedAt, frame] = [0, 0, 0];
    for (const { file, position, size, isZeros, tarOffset } of slots) {
      let chunk = this.#zeroChunk;
      if (size > 0) {
        const [storedSize, frameEnd] = [batch.storedSizes[i], frame + Math.ceil(size / frameSize)];
        const digest = digests.subarray(i * DIGEST_SIZE, ++i * DIGEST_SIZE);
        const key = digest.toString("latin1");
        chunk = this.#known.get(key) ?? this.#options.dictionary?.get(key);
        if (!chunk) {
          chunk = this.#addChunk(digest, size, storedSize);
          this.#known.set(key, chunk);
          fresh.push({
            chunk,
            stored: Buffer.from(output, storedAt, storedSize),
            frameStoredSizes: batch.frameStoredSizes.subarray(frame, frameEnd),
            frameDigests: batch.frameDigests.subarray(frame * DIGEST_SIZE, frameEnd * DIGEST_SIZE),
            tarOffset,
          });
        } else if (chunk.blob !== this.#blob) this.borrowed.add(chunk.blob);
        if (isZeros) this.#zeroChunk = chunk;
        storedAt += storedSize;
        frame = frameEnd;
      }
      (file.chunks as Chunk[])[position] = chunk as Chunk;
    }
    return fresh;
  }

  #addChunk(digest: Buffer, size: number, storedSize: number): Chunk {
    const blob = this.#blob;
    const chunk: Chunk = {
      blob,
      index: blob.chunkCount++,
      digest,
      compressed: storedSize < size,
      storedOffset: blob.storedSize,
      storedSize,
      deviceOffset: blob.deviceSize,
      size,
    };
    blob.storedSize += storedSize;
    blob.deviceSize += alignUp(size, PAGE);
    this.chunks.push(chunk);
    return chunk;
  }
}
