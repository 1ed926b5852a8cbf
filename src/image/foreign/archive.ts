import { createGunzip } from "node:zlib";
import { LazuliError } from "../../errors.js";
import { checkLimit } from "../../format/limits.js";
import { TarReader } from "../../format/tar/reader.js";

/** The files of a gzipped tar that `wanted` picks before they are read, by their path without a leading `./`. */
export async function readArchive(
  stored: Buffer,
  what: string,
  wanted: (path: string, size: number) => boolean,
): Promise<Map<string, Buffer>> {
  const files = new Map<string, Buffer>();
  const reader = new TarReader();
  let file: Buffer | undefined;
  let filled = 0;
  let declared = 0;
  try {
    for await (const bytes of createGunzip({ chunkSize: 1 << 18 }).end(stored)) {
      for (const piece of reader.push(bytes)) {
        if (typeof piece === "number") filled += piece;
        else if (Buffer.isBuffer(piece)) filled += file ? piece.copy(file, filled) : 0;
        else {
          const path = piece.path.replace(/^\.?\//, "");
          declared += piece.size;
          checkLimit("metadataBytes", declared, `bytes in ${what}`);
          [file, filled] = [wanted(path, piece.size) ? Buffer.alloc(piece.size) : undefined, 0];
          if (file) checkLimit("layers", files.set(path, file).size, `files in ${what}`);
        }
      }
      checkLimit("metadataBytes", reader.offset, `bytes in ${what}`);
    }
    reader.end();
  } catch (cause) {
    if (cause instanceof LazuliError) throw cause;
    throw new LazuliError("MALFORMED", `${what} is not a gzipped tar: ${(cause as Error).message}`, { cause });
  }
  return files;
}
