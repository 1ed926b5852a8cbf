// Inflate through the zlib in Node's binary, which can start and stop at deflate blocks. `node:zlib` hides that.
import { promisify } from "node:util";
import { LazuliError } from "../errors.js";
import { koffi, once, self, systemLibrary } from "./library.js";

/** How far back deflate data can refer. */
export const WINDOW_SIZE = 32768;

const Z_STREAM_END = 1;
const Z_BUF_ERROR = -5;
const Z_NO_FLUSH = 0;
const Z_BLOCK = 5;
const RAW_BITS = -15;
const GZIP_BITS = 31;
const GZIP_TRAILER_SIZE = 8;

/** Offsets in `z_stream`, on 64-bit hosts. */
const Z = { nextIn: 0, availIn: 8, nextOut: 24, availOut: 32, message: 48, dataType: 88, size: 112 } as const;

function bind(library: ReturnType<typeof self>) {
  const inflate = library.func("int inflate(void *, int)");
  return {
    inflate,
    inflateAsync: promisify(inflate.async) as (stream: Buffer, flush: number) => Promise<number>,
    init: library.func("int inflateInit2_(void *, int, const char *, int)"),
    reset: library.func("int inflateReset2(void *, int)"),
    prime: library.func("int inflatePrime(void *, int, int)"),
    setWindow: library.func("int inflateSetDictionary(void *, const void *, uint32_t)"),
    getWindow: library.func("int inflateGetDictionary(void *, void *, void *)"),
    end: library.func("int inflateEnd(void *)"),
  };
}

const zlib = once(() => {
  try {
    return bind(self());
  } catch {
    // Some builds of Node keep their zlib to themselves.
    return bind(systemLibrary("libz.so.1", "zlib1g"));
  }
});

/** A place inside a gzip member from which inflating can go on: a deflate block boundary. */
export interface Resume {
  /** How many high bits of the first stored byte belong to the block; 0 means all eight. */
  bits: number;
  /** The decoded bytes before it, as far back as the data refers. */
  window: Buffer;
}

export interface InflateStep {
  consumed: number;
  produced: number;
  /** The member's last byte has been consumed. */
  ended: boolean;
}

/** One inflate state, which starts at a gzip header. Call `close` to free it. */
export class Inflater {
  // zlib keeps this address, so the bytes must be outside the JavaScript heap.
  readonly #stream = Buffer.allocUnsafeSlow(Z.size).fill(0);

  constructor() {
    if (zlib().init(this.#stream, GZIP_BITS, "1", Z.size) !== 0) throw new LazuliError("HOST", "zlib did not start");
  }

  startMember(): void {
    zlib().reset(this.#stream, GZIP_BITS);
  }

  /** Starts at the block boundary in `firstByte`, and returns how many bytes of input that takes: 0 or 1. */
  startBlock({ bits, window }: Resume, firstByte: number): number {
    zlib().reset(this.#stream, RAW_BITS);
    if (window.length > 0) zlib().setWindow(this.#stream, window, window.length);
    if (bits > 0) zlib().prime(this.#stream, bits, firstByte >> (8 - bits));
    return bits > 0 ? 1 : 0;
  }

  /** Inflates until the input or the output runs out, the member ends or, with `byBlock`, a block ends. */
  step(input: Buffer, output: Buffer, byBlock = false): InflateStep {
    this.#point(input, output);
    return this.#outcome(zlib().inflate(this.#stream, byBlock ? Z_BLOCK : Z_NO_FLUSH), input, output);
  }

  /** As `step`, on another thread. */
  async stepAsync(input: Buffer, output: Buffer): Promise<InflateStep> {
    this.#point(input, output);
    return this.#outcome(await zlib().inflateAsync(this.#stream, Z_NO_FLUSH), input, output);
  }

  /** After a step by block that stopped just before a block: the unread bits of the last consumed byte. */
  get bitsAtBoundary(): number | undefined {
    const state = this.#stream.readInt32LE(Z.dataType);
    const [atBoundary, afterLastBlock] = [state & 128, state & 64];
    return atBoundary && !afterLastBlock ? state & 7 : undefined;
  }

  /** Copies the latest output of this member, up to `WINDOW_SIZE` bytes, and returns that part of `into`. */
  window(into: Buffer): Buffer {
    const size = new Uint32Array(1);
    zlib().getWindow(this.#stream, into, size);
    return into.subarray(0, size[0]);
  }

  close(): void {
    zlib().end(this.#stream);
  }

  #point(input: Buffer, output: Buffer): void {
    this.#stream.writeBigUInt64LE(koffi().address(input), Z.nextIn);
    this.#stream.writeUInt32LE(input.length, Z.availIn);
    this.#stream.writeBigUInt64LE(koffi().address(output), Z.nextOut);
    this.#stream.writeUInt32LE(output.length, Z.availOut);
  }

  #outcome(status: number, input: Buffer, output: Buffer): InflateStep {
    if (status !== 0 && status !== Z_STREAM_END && status !== Z_BUF_ERROR) {
      const message = koffi().decode(this.#stream, Z.message, "const char *");
      throw new LazuliError("MALFORMED", `gzip: ${message ?? `error ${status}`}`);
    }
    return {
      consumed: input.length - this.#stream.readUInt32LE(Z.availIn),
      produced: output.length - this.#stream.readUInt32LE(Z.availOut),
      ended: status === Z_STREAM_END,
    };
  }
}

const shared = once(() => new Inflater());

/**
 * Inflates gzip data, from a member's start or from `resume` and on through later members, until `output` is full or
 * `stored` runs out. Returns the count of bytes written.
 */
export function gunzipInto(stored: Buffer, output: Buffer, resume?: Resume): number {
  const inflater = shared();
  let read = 0;
  let written = 0;
  if (resume) read = inflater.startBlock(resume, stored[0]);
  else inflater.startMember();
  // A raw inflate leaves its member's trailer unread.
  for (let trailer = resume ? GZIP_TRAILER_SIZE : 0; written < output.length; trailer = 0) {
    const { consumed, produced, ended } = inflater.step(stored.subarray(read), output.subarray(written));
    read += consumed + trailer;
    written += produced;
    if (!ended || read >= stored.length) break;
    inflater.startMember();
  }
  return written;
}
