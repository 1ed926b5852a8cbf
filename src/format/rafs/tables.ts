// Reads the tables that RAFS adds to EROFS: the blobs, and the position and digest of every chunk.
import { LazuliError } from "../../errors.js";
import type { Infer } from "../../native/struct.js";
import type { Blob, Chunk, Tree } from "../tree.js";
import { checkBlobId } from "./blob-id.js";
import {
  BlobEntry,
  BlobFeature,
  ChunkFlag,
  ChunkRecord,
  COMPRESSORS,
  DIGESTERS,
  MAX_BLOBS,
  SuperFlag,
} from "./layout.js";
import { blocksIn, malformed, readSuperblocks } from "./reader.js";

/** `size` bytes at `offset`, which must lie in `bytes`. */
export function slice(bytes: Buffer, offset: number, size: number, what: string): Buffer {
  if (size > 0 && offset + size > bytes.length) throw malformed(`${what} is out of range`);
  return bytes.subarray(offset, offset + size);
}

/** The algorithms that a superblock's flags name. The oldest images name none. */
export function algorithmsOf(flags: number): Pick<Tree, "compressor" | "digester"> {
  if (flags & SuperFlag.encrypted) throw new LazuliError("UNSUPPORTED", "the image is encrypted");
  return {
    compressor: COMPRESSORS.find((name) => flags & SuperFlag[name]) ?? "lz4_block",
    digester: DIGESTERS.find((name) => flags & SuperFlag[name]) ?? "blake3",
  };
}

function blobOf(entry: Infer<typeof BlobEntry>): Blob {
  const { chunkCount, features, storedSize, deviceSize } = entry;
  const id = checkBlobId(entry.id);
  const [compressor, infoCompressor] = [COMPRESSORS[entry.compressor], COMPRESSORS[entry.infoCompressor]];
  const digester = DIGESTERS[entry.digester];
  if (!compressor || !infoCompressor || !digester) throw malformed(`blob ${id} names an unknown algorithm`);
  if (chunkCount > 2 ** 24 || storedSize > 2 ** 40 || deviceSize > 2 ** 44) throw malformed(`blob ${id} is too large`);
  const refused = (["encrypted", "tarfs", "external"] as const).find((name) => features & BlobFeature[name]);
  if (refused) throw new LazuliError("UNSUPPORTED", `blob ${id} is ${refused}, which Lazuli does not read`);
  const chunkInfo = {
    compressor: infoCompressor,
    offset: entry.infoOffset,
    storedSize: entry.infoStoredSize,
    size: entry.infoSize,
  };
  return {
    ...{ id, chunkCount, compressor, digester, features, storedSize, deviceSize, chunkInfo },
    ...(entry.tocDigest.some(Boolean) && { toc: { digest: entry.tocDigest, size: entry.tocSize } }),
    ...(features & BlobFeature.separate && {
      metaBlob: { id: entry.metaDigest.toString("hex"), size: entry.metaSize },
    }),
  };
}

/** The chunk record at `at`, in either version of the format. */
export function readChunk(bytes: Buffer, at: number, blobs: Blob[]): Chunk {
  const { digest, blobIndex, flags, storedSize, size, storedOffset, deviceOffset, index } = ChunkRecord.read(bytes, at);
  const blob = blobs[blobIndex];
  if (!blob || size === 0 || storedOffset > 2 ** 40 || deviceOffset > 2 ** 44 || index >= 2 ** 24) {
    throw malformed("a chunk is empty, out of range, or on none of the image's blobs");
  }
  if (flags & ChunkFlag.encrypted) throw new LazuliError("UNSUPPORTED", "the image is encrypted");
  const compressed = (flags & ChunkFlag.compressed) !== 0;
  return { blob, index, digest, compressed, storedOffset, storedSize, deviceOffset, size };
}

export function readBlobs(bootstrap: Buffer): Blob[] {
  const { superblock, extended } = readSuperblocks(blocksIn(bootstrap)(0));
  if (superblock.devices > MAX_BLOBS + 1 || extended.blobTableSize !== superblock.devices * BlobEntry.size) {
    throw malformed("its blob table and its device table disagree");
  }
  const table = slice(bootstrap, extended.blobTableOffset, extended.blobTableSize, "the blob table");
  return Array.from({ length: superblock.devices }, (_, i) => blobOf(BlobEntry.read(table, i * BlobEntry.size)));
}

/** The chunk table of a v6 bootstrap: for each of its `blobs`, the chunks that files use, by their device offset. */
export function readChunks(bootstrap: Buffer, blobs: Blob[]): Map<number, Chunk>[] {
  const { extended } = readSuperblocks(blocksIn(bootstrap)(0));
  const table = slice(bootstrap, extended.chunkTableOffset, extended.chunkTableSize, "the chunk table");
  const byBlob = new Map(blobs.map((blob) => [blob, new Map<number, Chunk>()]));
  for (let at = 0; at + ChunkRecord.size <= table.length; at += ChunkRecord.size) {
    const chunk = readChunk(table, at, blobs);
    addChunk(byBlob.get(chunk.blob) as Map<number, Chunk>, chunk.deviceOffset, chunk);
  }
  return [...byBlob.values()];
}

/** Files `chunk` under its position, and returns the one object that stands for the chunk there. */
export function addChunk(chunks: Map<number, Chunk>, position: number, chunk: Chunk): Chunk {
  const known = chunks.get(position);
  if (!known) chunks.set(position, chunk);
  else if (known.size !== chunk.size || !known.digest.equals(chunk.digest)) {
    throw malformed(`two chunks claim one place in blob ${chunk.blob.id}`);
  }
  return known ?? chunk;
}
