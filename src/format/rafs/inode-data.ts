// Writes what comes with a v6 inode: its extended attributes, and a directory's entries.
import { LazuliError } from "../../errors.js";
import { alignUp } from "../../native/struct.js";
import { checkLimit } from "../limits.js";
import { type ByteString, fromByteString, type Node, PAGE, S_IFMT } from "../tree.js";
import {
  DIRENT_TYPES,
  Dirent,
  MAX_NAME_BYTES,
  MAX_XATTR_VALUE_BYTES,
  XATTR_PREFIXES,
  XattrEntry,
  XattrHeader,
  xattrPrefix,
} from "./layout.js";

type Xattrs = Map<ByteString, Buffer>;

function splitXattrName(name: ByteString): { prefix: number; rest: ByteString } {
  const prefix = xattrPrefix(name);
  if (prefix < 0) {
    throw new LazuliError("UNSUPPORTED", `EROFS cannot store the extended attribute "${fromByteString(name)}"`);
  }
  return { prefix, rest: name.slice(XATTR_PREFIXES[prefix]?.length) };
}

/** The bytes that `xattrs` take after their inode. Refuses those that do not fit. */
export function xattrAreaSize(xattrs: Xattrs | undefined): number {
  if (!xattrs?.size) return 0;
  let size = XattrHeader.size;
  for (const [name, value] of xattrs) {
    if (name.length > MAX_NAME_BYTES || value.length > MAX_XATTR_VALUE_BYTES) {
      throw new LazuliError("LIMIT", "an extended attribute has a name over 255 bytes or a value over 65535");
    }
    size += alignUp(XattrEntry.size + splitXattrName(name).rest.length + value.length, 4);
  }
  checkLimit("xattrBytes", size, "bytes of extended attributes on one file");
  return size;
}

export function writeXattrs(out: Buffer, offset: number, xattrs: Xattrs): void {
  let at = offset + XattrHeader.size;
  for (const [name, value] of [...xattrs].sort(([a], [b]) => (a < b ? -1 : 1))) {
    const { prefix, rest } = splitXattrName(name);
    XattrEntry.write(out, at, { nameSize: rest.length, prefix, valueSize: value.length });
    out.write(rest, at + XattrEntry.size, "latin1");
    out.set(value, at + XattrEntry.size + rest.length);
    at += alignUp(XattrEntry.size + rest.length + value.length, 4);
  }
}

export interface Listing {
  /** In stored order, `.` and `..` among them. */
  names: ByteString[];
  /** The position in `names` at which each block starts. */
  blockStarts: number[];
  size: number;
}

export function listDirectory(directory: Node): Listing {
  const names = [".", "..", ...(directory.children?.keys() ?? [])].sort();
  const blockStarts = [0];
  let used = 0;
  for (let i = 0; i < names.length; i++) {
    const length = Dirent.size + names[i].length;
    if (used + length > PAGE) {
      blockStarts.push(i);
      used = 0;
    }
    used += length;
  }
  return { names, blockStarts, size: (blockStarts.length - 1) * PAGE + used };
}

/** Writes each block of `listing` where `blockAt` says. */
export function writeListing(
  out: Buffer,
  blockAt: (block: number) => number,
  { names, blockStarts }: Listing,
  directory: Node,
  parent: Node,
  nidOf: (node: Node) => number,
): void {
  for (const [block, start] of blockStarts.entries()) {
    const at = blockAt(block);
    const inBlock = names.slice(start, blockStarts[block + 1]);
    let nameOffset = inBlock.length * Dirent.size;
    out.write(inBlock.join(""), at + nameOffset, "latin1");
    inBlock.forEach((name, i) => {
      const node = directory.children?.get(name) ?? (name === "." ? directory : parent);
      const fileType = DIRENT_TYPES.indexOf(node.mode & S_IFMT);
      Dirent.write(out, at + i * Dirent.size, { nid: nidOf(node), nameOffset, fileType });
      nameOffset += name.length;
    });
  }
}
