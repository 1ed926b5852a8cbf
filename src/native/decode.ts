import { LazuliError } from "../errors.js";
import { Codec } from "./codec.js";
import { lz4Decompress } from "./lz4.js";
import { gunzipInto, type Resume } from "./zlib.js";
import { zstdDecompress } from "./zstd.js";

const NO_WINDOW: Resume = { bits: 0, window: Buffer.alloc(0) };

function decode(codec: number, stored: Buffer, output: Buffer, resume: Resume): number {
  switch (codec) {
    case Codec.none:
      stored.copy(output);
      return stored.length;
    case Codec.zstd:
      return zstdDecompress(stored, output);
    case Codec.lz4_block:
      return lz4Decompress(stored, output);
    case Codec.gzip:
      return gunzipInto(stored, output);
    case Codec.zran:
      return gunzipInto(stored, output, resume);
    default:
      throw new LazuliError("MALFORMED", `there is no codec ${codec}`);
  }
}

/** Fills `output` exactly from a unit's stored bytes, or throws MALFORMED. Only `Codec.zran` takes `resume`. */
export function decodeUnit(codec: number, stored: Buffer, output: Buffer, resume: Resume = NO_WINDOW): void {
  const size = decode(codec, stored, output, resume);
  if (size !== output.length) throw new LazuliError("MALFORMED", `a chunk holds ${size} bytes, not ${output.length}`);
}
