// zstd for streams: those too large to hold, and those that are used as they arrive.
import { promisify } from "node:util";
import { koffi, once } from "./library.js";
import type { InflateStep } from "./zlib.js";
import { libzstd, zstdBound, zstdResult } from "./zstd.js";

const api = once(() => ({
  create: libzstd().func("void *ZSTD_createDCtx()"),
  free: libzstd().func("size_t ZSTD_freeDCtx(void *)"),
  decompress: libzstd().func("intptr_t ZSTD_decompressStream(void *, void *, void *)"),
}));

const encoding = once(() => ({
  create: libzstd().func("void *ZSTD_createCCtx()"),
  free: libzstd().func("size_t ZSTD_freeCCtx(void *)"),
  set: libzstd().func("intptr_t ZSTD_CCtx_setParameter(void *, int, int)"),
  pledge: libzstd().func("intptr_t ZSTD_CCtx_setPledgedSrcSize(void *, uint64_t)"),
  compress: promisify(libzstd().func("intptr_t ZSTD_compressStream2(void *, void *, void *, int)").async),
}));

const PARAMETER = { level: 100, windowLog: 101 };
const DIRECTIVE = { flush: 1, end: 2 };

/** `ZSTD_inBuffer` or `ZSTD_outBuffer`: an address, a size and a position. */
function cursor(bytes: Buffer): BigUint64Array {
  const words = new BigUint64Array(new ArrayBuffer(24));
  words.set([koffi().address(bytes), BigInt(bytes.length)]);
  return words;
}

function outcome(result: number, from: BigUint64Array, to: BigUint64Array): InflateStep {
  return { consumed: Number(from[2]), produced: Number(to[2]), ended: zstdResult(result) === 0 };
}

/** Call `close` to free it. */
export class ZstdDecoder {
  readonly #context = api().create();

  /** Decodes, on another thread, until the input or the output runs out or a frame ends. */
  async stepAsync(input: Buffer, output: Buffer): Promise<InflateStep> {
    const [from, to] = [cursor(input), cursor(output)];
    return outcome((await promisify(api().decompress.async)(this.#context, to, from)) as number, from, to);
  }

  close(): void {
    api().free(this.#context);
  }
}

/** One frame of `size` bytes in all, flushed after each of `pieces`, so that each decodes as soon as it is there. */
export async function* zstdFlushedFrame(
  pieces: AsyncIterable<Buffer>,
  { size, level, windowLog }: { size: number; level: number; windowLog: number },
): AsyncGenerator<Buffer, void> {
  const { create, free, set, pledge, compress } = encoding();
  const context = create();
  try {
    zstdResult(set(context, PARAMETER.level, level));
    zstdResult(set(context, PARAMETER.windowLog, windowLog));
    zstdResult(pledge(context, size));
    let left = size;
    for await (const piece of pieces) {
      left -= piece.length;
      const from = cursor(piece);
      for (let done = false; !done; ) {
        const output = Buffer.allocUnsafeSlow(zstdBound(piece.length));
        const to = cursor(output);
        const result = await compress(context, to, from, left > 0 ? DIRECTIVE.flush : DIRECTIVE.end);
        const { produced, ended } = outcome(result as number, from, to);
        done = ended;
        yield output.subarray(0, produced);
      }
    }
  } finally {
    free(context);
  }
}
