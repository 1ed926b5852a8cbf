// The file tree that builders assemble, whatever it was read from, and that bootstrap writers take.
import type { DigestAlgorithm } from "../native/digest.js";

/** Raw bytes, one per character (latin1): names and link targets need not be UTF-8. Sorts bytewise. */
export type ByteString = string;

export function toByteString(text: string): ByteString {
  return Buffer.from(text).toString("latin1");
}

export function fromByteString(bytes: ByteString): string {
  return Buffer.from(bytes, "latin1").toString();
}

export const PAGE = 4096;

export const S_IFMT = 0o170000;
export const S_IFSOCK = 0o140000;
export const S_IFLNK = 0o120000;
export const S_IFREG = 0o100000;
export const S_IFBLK = 0o060000;
export const S_IFDIR = 0o040000;
export const S_IFCHR = 0o020000;
export const S_IFIFO = 0o010000;

export type Compressor = "none" | "lz4_block" | "gzip" | "zstd";

export interface Attributes {
  /** Type and permission bits. */
  mode: number;
  uid: number;
  gid: number;
  /** Whole seconds since 1970; may be negative. */
  mtime: number;
  mtimeNsec: number;
  /** Bytes of a regular file or of a symlink's target. */
  size: number;
  /** A device's number, in the kernel's 32-bit encoding. */
  rdev: number;
}

/** Hardlinks are one `Node` under several names. */
export interface Node extends Attributes {
  xattrs?: Map<ByteString, Buffer>;
  target?: ByteString;
  /** A regular file's data, one per chunk size. Equal chunks may be one object. */
  chunks?: Chunk[];
  children?: Map<ByteString, Node>;
}

export interface Chunk {
  blob: Blob;
  /** Position among the blob's chunks. */
  index: number;
  digest: Buffer;
  compressed: boolean;
  storedOffset: number;
  storedSize: number;
  /** Where the chunk lies in the blob's decompressed image. */
  deviceOffset: number;
  size: number;
}

/** An entry of a bootstrap's blob table. */
export interface Blob {
  /** Hex SHA-256 of the blob that holds the data. */
  id: string;
  chunkCount: number;
  compressor: Compressor;
  digester: DigestAlgorithm;
  /** RAFS blob feature bits. */
  features: number;
  storedSize: number;
  deviceSize: number;
  /** The table of chunk positions (`blob.meta`). */
  chunkInfo?: { compressor: Compressor; offset: number; storedSize: number; size: number };
  toc?: { digest: Buffer; size: number };
  /** The blob that holds the tables, where `id` names an untouched layer. */
  metaBlob?: { id: string; size: number };
}

export interface Tree {
  root: Node;
  /** Blobs in device order. Every chunk's blob is listed, once by its id. */
  blobs: Blob[];
  chunkSize: number;
  compressor: Compressor;
  digester: DigestAlgorithm;
  /** What to fetch in the background, most wanted first. A directory stands for all below it. */
  prefetch: Node[];
}
