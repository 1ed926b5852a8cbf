// From a layer's bytes to its entries. The first bytes decide the compression, whatever the media type says.
import { LazuliError } from "../errors.js";
import { isTarHeader, TAR_BLOCK } from "../format/tar/header.js";
import { type Piece, TarReader } from "../format/tar/reader.js";
import { droppedBuffer } from "../native/memory.js";
import { Inflater } from "../native/zlib.js";
import { ZstdDecoder } from "../native/zstd-stream.js";

/** The entries of one layer with their data, in groups. A buffer is valid until the next group is asked for. */
export type EntryStream = AsyncIterable<Iterable<Piece>>;

/** Large enough that handing a step to another thread costs little. */
const INPUT_SIZE = 512 * 1024;
const OUTPUT_SIZE = 1024 * 1024;

/** A stream's unread bytes, gathered into one buffer. */
export class Input {
  readonly #source: AsyncIterator<Buffer>;
  readonly #store = Buffer.allocUnsafeSlow(INPUT_SIZE);
  #spill: Buffer = Buffer.alloc(0);
  #start = 0;
  #end = 0;
  /** Where `bytes` starts in the stream. */
  offset = 0;
  previousByte = 0;

  constructor(source: AsyncIterable<Buffer>) {
    this.#source = source[Symbol.asyncIterator]();
  }

  get bytes(): Buffer {
    return this.#store.subarray(this.#start, this.#end);
  }

  /** Returns `bytes`, which are fewer than `least` only at the end of the stream. */
  async fill(least: number): Promise<Buffer> {
    if (this.#end - this.#start >= least) return this.bytes;
    this.#end = this.bytes.copy(this.#store);
    this.#start = 0;
    while (this.#end < this.#store.length) {
      if (this.#spill.length === 0) {
        const next = await this.#source.next();
        if (next.done) break;
        this.#spill = next.value;
        droppedBuffer(next.value.length);
      }
      const count = this.#spill.copy(this.#store, this.#end);
      this.#spill = this.#spill.subarray(count);
      this.#end += count;
    }
    return this.bytes;
  }

  consume(count: number): void {
    this.#start += count;
    this.offset += count;
    if (count > 0) this.previousByte = this.#store[this.#start - 1];
  }

  async close(): Promise<void> {
    await this.#source.return?.();
  }
}

/** Told of each deflate block of a gzip layer, before it is inflated. `outOffset` counts in the tar. */
export type OnBlock = (inflater: Inflater, input: Input, bits: number, outOffset: number) => Promise<void> | void;

export function compressionOf(start: Buffer): "gzip" | "zstd" | "none" {
  if (start.length < 4 || isTarHeader(start)) return "none";
  const magic = start.readUInt32LE();
  const isSkippableFrame = magic >>> 4 === 0x184d2a5;
  if (magic === 0xfd2fb528 || isSkippableFrame) return "zstd";
  return (magic & 0xffffff) === 0x088b1f ? "gzip" : "none";
}

/** Some programs pad a compressed file with zeros. */
async function skipZeros(input: Input): Promise<void> {
  for (let bytes = await input.fill(1); bytes[0] === 0; bytes = await input.fill(1)) {
    const other = bytes.findIndex((byte) => byte !== 0);
    input.consume(other < 0 ? bytes.length : other);
  }
}

/** The layer's tar. It fills two buffers in turn, so each piece stays valid while the next is made. */
async function* decompress(input: Input, onBlock?: OnBlock): AsyncGenerator<Buffer> {
  const buffers = [Buffer.allocUnsafeSlow(OUTPUT_SIZE), Buffer.allocUnsafeSlow(OUTPUT_SIZE)];
  const compression = compressionOf(await input.fill(TAR_BLOCK));
  if (compression === "none") {
    for (let bytes = input.bytes; bytes.length > 0; bytes = await input.fill(1)) {
      input.consume(bytes.length);
      yield buffers.reverse()[0].subarray(0, bytes.copy(buffers[0]));
    }
    return;
  }
  const decoder = compression === "gzip" ? new Inflater() : new ZstdDecoder();
  const inflater = decoder instanceof Inflater ? decoder : undefined;
  try {
    for (let filled = 0, outOffset = 0, done = false; !done; ) {
      const bytes = await input.fill(1);
      const room = buffers[0].subarray(filled);
      // One block is inflated sooner than it is handed to another thread and back.
      const { consumed, produced, ended } =
        onBlock && inflater ? inflater.step(bytes, room, true) : await decoder.stepAsync(bytes, room);
      input.consume(consumed);
      filled += produced;
      outOffset += produced;
      if (ended) {
        inflater?.startMember();
        await skipZeros(input);
        done = input.bytes.length === 0;
      } else if (bytes.length === 0 && produced === 0) {
        throw new LazuliError("MALFORMED", `${compression}: the data is cut short`);
      } else if (onBlock && inflater?.bitsAtBoundary !== undefined) {
        await onBlock(inflater, input, inflater.bitsAtBoundary, outOffset);
      }
      if (filled < OUTPUT_SIZE && !done) continue;
      yield buffers.reverse()[1].subarray(0, filled);
      filled = 0;
    }
  } finally {
    decoder.close();
  }
}

/** The entries of a plain, gzip or zstd tar. `layer` is read to its end, so a check of its digest does run. */
export async function* readLayer(layer: AsyncIterable<Buffer> | Input, onBlock?: OnBlock): EntryStream {
  const input = layer instanceof Input ? layer : new Input(layer);
  const tar = decompress(input, onBlock);
  const reader = new TarReader();
  try {
    for (let next = await tar.next(); !next.done; ) {
      // The next piece is decompressed while this one is used. Its failure is seen when it is awaited.
      const ahead = tar.next();
      ahead.catch(() => {});
      yield reader.push(next.value);
      next = await ahead;
    }
    reader.end();
  } finally {
    await tar.return(undefined);
    await input.close();
  }
}
