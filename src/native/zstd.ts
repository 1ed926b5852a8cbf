import { LazuliError } from "../errors.js";
import { once, systemLibrary } from "./library.js";

export const libzstd = once(() => systemLibrary("libzstd.so.1", "libzstd1"));

const decoder = once(() => ({
  context: libzstd().func("void *ZSTD_createDCtx()")(),
  decompress: libzstd().func("intptr_t ZSTD_decompressDCtx(void *, void *, size_t, const void *, size_t)"),
}));

const encoder = once(() => ({
  context: libzstd().func("void *ZSTD_createCCtx()")(),
  compress: libzstd().func("intptr_t ZSTD_compressCCtx(void *, void *, size_t, const void *, size_t, int)"),
}));

const errorName = once(() => libzstd().func("const char *ZSTD_getErrorName(intptr_t)"));

/** Passes on a size that libzstd returned, or throws the error that it stands for. */
export function zstdResult(result: number): number {
  if (result < 0) throw new LazuliError("MALFORMED", `zstd: ${errorName()(result)}`);
  return result;
}

/** Decodes all frames of `input` into `output`, and returns the count of bytes written. */
export function zstdDecompress(input: Uint8Array, output: Uint8Array): number {
  const { context, decompress } = decoder();
  return zstdResult(decompress(context, output, output.length, input, input.length));
}

/** The most that `size` bytes can compress to. */
export function zstdBound(size: number): number {
  return size + Math.ceil(size / 256) + 64;
}

/** Compresses `input` to one frame at the start of `output`, and returns that part of it. */
export function zstdCompress(
  input: Uint8Array,
  level: number,
  output: Buffer = Buffer.allocUnsafe(zstdBound(input.length)),
): Buffer {
  const { context, compress } = encoder();
  return output.subarray(0, zstdResult(compress(context, output, output.length, input, input.length, level)));
}

/** `ZSTD_cParameter`. */
const PARAMETERS = { level: 100, hashLog: 102, minMatch: 105 } as const;

/** As `zstdCompress`, with parameters that no level has. The function returns the frame's size. */
export function zstdTuned(parameters: Record<keyof typeof PARAMETERS, number>) {
  const context = libzstd().func("void *ZSTD_createCCtx()")();
  const set = libzstd().func("intptr_t ZSTD_CCtx_setParameter(void *, int, int)");
  const compress = libzstd().func("intptr_t ZSTD_compress2(void *, void *, size_t, const void *, size_t)");
  for (const [name, id] of Object.entries(PARAMETERS)) zstdResult(set(context, id, parameters[name as "level"]));
  return (input: Uint8Array, output: Uint8Array) =>
    zstdResult(compress(context, output, output.length, input, input.length));
}
