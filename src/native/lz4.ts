// Bare LZ4 blocks, with no frame and no length prefix.
import { LazuliError } from "../errors.js";
import { once, systemLibrary } from "./library.js";

const lz4 = once(() => {
  const library = systemLibrary("liblz4.so.1", "liblz4-1");
  return {
    compress: library.func("int LZ4_compress_default(const void *, void *, int, int)"),
    decompress: library.func("int LZ4_decompress_safe(const void *, void *, int, int)"),
  };
});

/** Compresses `input` into `output` and returns the count of bytes written, or 0 if they do not fit. */
export function lz4Compress(input: Uint8Array, output: Uint8Array): number {
  return lz4().compress(input, output, input.length, output.length);
}

/** Decodes one block into `output`, and returns the count of bytes written. */
export function lz4Decompress(input: Uint8Array, output: Uint8Array): number {
  const size = lz4().decompress(input, output, input.length, output.length);
  if (size < 0) throw new LazuliError("MALFORMED", "lz4: the block is damaged");
  return size;
}
