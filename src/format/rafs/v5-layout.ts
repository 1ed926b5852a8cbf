// The disk structures of a RAFS v5 bootstrap. Its flags and chunk records are those of v6.
import { type DigestAlgorithm, digest } from "../../native/digest.js";
import { i64, raw, struct, u16, u32, u64 } from "../../native/struct.js";
import type { Node } from "../tree.js";

export const V5_MAGIC = 0x52414653;
export const V5_VERSION = 0x500;
export const V5_SUPERBLOCK_SIZE = 8192;
/** Every table and every part of an inode's record starts on a multiple of this. */
export const V5_ALIGNMENT = 8;

export const V5Superblock = struct({
  magic: u32,
  version: u32,
  size: u32,
  chunkSize: u32,
  flags: u64,
  inodes: u64,
  inodeTableOffset: u64,
  prefetchTableOffset: u64,
  blobTableOffset: u64,
  inodeTableEntries: u32,
  prefetchTableEntries: u32,
  blobTableSize: u32,
  extendedBlobEntries: u32,
  extendedBlobOffset: u64,
});

/** The bytes before each id in the blob table, which nothing uses. */
export const V5_BLOB_PREFIX_SIZE = 8;

export const V5BlobEntry = struct({ chunkCount: u32, features: u32, deviceSize: u64, storedSize: u64, reserved: 40 });

/** The name follows, then a symlink's target, the xattrs and a file's chunk records. */
export const V5Inode = struct({
  digest: raw(32),
  parent: u64,
  ino: u64,
  uid: u32,
  gid: u32,
  project: 4,
  mode: u32,
  size: u64,
  blocks: u64,
  flags: u64,
  nlink: u32,
  firstChild: u32,
  /** Of children, or of chunks. */
  count: u32,
  nameSize: u16,
  targetSize: u16,
  rdev: u32,
  mtimeNsec: u32,
  mtime: i64,
  reserved: 8,
});
export const V5InodeFlag = { symlink: 1, hardlink: 2, xattr: 4, holes: 8 } as const;

/** The digest of `node` in the Merkle tree. A directory needs those of its children, in the order of their names. */
export function inodeDigest(digester: DigestAlgorithm, node: Node, children: Buffer[]): Buffer {
  if (node.target !== undefined) return digest(digester, Buffer.from(node.target, "latin1"));
  return digest(digester, Buffer.concat(node.chunks?.map((chunk) => chunk.digest) ?? children));
}
