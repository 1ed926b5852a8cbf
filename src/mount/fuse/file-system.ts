// What the FUSE protocol asks of a read-only tree that never changes.
import type { DirectoryEntry, Inode } from "../../format/rafs/view.js";
import type { ByteString } from "../../format/tree.js";

export const ROOT_NODE = 1;

/**
 * Nodes are numbers below 2^53, and are all the state there is. The peer may be hostile and name any node, offset or
 * name. Any method may throw `Pending`, to be called again, or an `Errno`; whatever else it throws is logged and is EIO.
 */
export interface FileSystem {
  /** For `statfs`. */
  readonly usage: { bytes: number; names: number };
  /** Whether file data bypasses the page cache, because the reader caches it itself. */
  readonly directIo?: boolean;
  /** Its `nid` is shown as the inode number. */
  attributes(node: number): Inode;
  lookup(directory: number, name: ByteString): number | undefined;
  /** As `TreeView.entries`. Each `nid` is an inode number; `nodeOf` turns it into a node. */
  entries(directory: number, from: number): Iterable<DirectoryEntry>;
  nodeOf(nid: number): number;
  target(symlink: number): ByteString;
  xattrs(node: number): Map<ByteString, Buffer>;
  /** Copies bytes of `file` from `offset` and returns their count, which is short only at the end of the file. */
  read(file: number, offset: number, into: Buffer): number;
  /** Whether to fail this readahead, so that the kernel asks for just the page that it needs. */
  declinesReadahead?(file: number, offset: number, length: number): boolean;
  /** Marks the one exception: a directory that gains and loses entries, and whose mtime changes whenever it does. */
  mayChange?(directory: number): boolean;
}

/** An error number to answer with. It is thrown, but is no `Error`, as it needs no stack. */
export class Errno {
  readonly errno: number;

  constructor(errno: number) {
    this.errno = errno;
  }
}

export const ENOENT = new Errno(2);
export const EIO = new Errno(5);
export const ENOTDIR = new Errno(20);
export const EINVAL = new Errno(22);
export const ENOTTY = new Errno(25);
export const EROFS = new Errno(30);
export const ERANGE = new Errno(34);
export const ENAMETOOLONG = new Errno(36);
export const ENOSYS = new Errno(38);
export const ENODATA = new Errno(61);
export const EPROTO = new Errno(71);
