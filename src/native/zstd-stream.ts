// zstd decompression for streams too large to hold.
import { promisify } from "node:util";
import { koffi, once } from "./library.js";
import type { InflateStep } from "./zlib.js";
import { libzstd, zstdResult } from "./zstd.js";

const api = once(() => ({
  create: libzstd().func("void *ZSTD_createDCtx()"),
  free: libzstd().func("size_t ZSTD_freeDCtx(void *)"),
  decompress: promisify(libzstd().func("intptr_t ZSTD_decompressStream(void *, void *, void *)").async),
}));

/** `ZSTD_inBuffer` or `ZSTD_outBuffer`: an address, a size and a position. */
function cursor(bytes: Buffer): BigUint64Array {
  const words = new BigUint64Array(new ArrayBuffer(24));
  words.set([koffi.address(bytes), BigInt(bytes.length)]);
  return words;
}

/** Call `close` to free it. */
export class ZstdDecoder {
  readonly #context = api().create();

  /** Decodes, on another thread, until the input or the output runs out or a frame ends. */
  async stepAsync(input: Buffer, output: Buffer): Promise<InflateStep> {
    const [from, to] = [cursor(input), cursor(output)];
    const wanted = zstdResult((await api().decompress(this.#context, to, from)) as number);
    return { consumed: Number(from[2]), produced: Number(to[2]), ended: wanted === 0 };
  }

  close(): void {
    api().free(this.#context);
  }
}
