// What the rest of Lazuli sees of a v6 bootstrap: inodes by number, read in place.
import type { Attributes, ByteString } from "../tree.js";

/**
 * Returns the 4096 bytes of block `index` of a bootstrap. The buffer is never changed or reused.
 * Whatever it throws (`Pending`, for a block that has not arrived) passes through the reader, which may be called again.
 */
export type BlockSource = (index: number) => Buffer;

export interface Inode extends Attributes {
  /** The EROFS node id, which is also the inode number. */
  readonly nid: number;
  readonly nlink: number;
}

export interface DirectoryEntry {
  name: ByteString;
  nid: number;
  /** The `S_IFMT` bits of the entry's mode. */
  type: number;
  /** Pass this to `entries` to go on after this entry. It is never 0. */
  next: number;
}

/** A piece of a file that lies in one piece on a device. Device 0 is the bootstrap; blobs count from 1. */
export interface DeviceRange {
  device: number;
  offset: number;
  length: number;
}

/** Every method checks what it reads, and throws MALFORMED or LIMIT for a defect. */
export interface TreeView {
  readonly rootNid: number;
  readonly chunkSize: number;
  /** The count of names that the superblock gives. */
  readonly names: number;
  inode(nid: number): Inode;
  /** The nid of `name` in `directory`. */
  lookup(directory: Inode, name: ByteString): number | undefined;
  /** Entries in stored order, `.` and `..` among them, from the position `from` (0 or an entry's `next`). */
  entries(directory: Inode, from?: number): Iterable<DirectoryEntry>;
  target(symlink: Inode): ByteString;
  xattrs(inode: Inode): Map<ByteString, Buffer>;
  /** Where the bytes of `file` from `offset` lie, up to `length` or its end. Neighbouring chunks are joined. */
  ranges(file: Inode, offset: number, length: number): DeviceRange[];
  /** The bootstrap blocks that hold `inode`: its record, xattrs and chunk indexes, and its entries or target. */
  blocksOf(inode: Inode): number[];
  /**
   * Checks the xattrs and the target of `inode`, and that all its metadata lies in the bootstrap. Returns how many bytes
   * that takes, and where the last of them ends.
   */
  audit(inode: Inode): { bytes: number; end: number };
  /** The nids of the prefetch table, most wanted first. */
  prefetch(): number[];
}
