// Reads a v6 bootstrap in place. It follows Linux's EROFS driver and ignores the fields that only nydusd reads, so
// both of our drivers show the same bytes. What the two could read differently is refused.
import { LazuliError } from "../../errors.js";
import { alignUp } from "../../native/struct.js";
import { checkLimit } from "../limits.js";
import { type ByteString, PAGE, S_IFBLK, S_IFCHR, S_IFDIR, S_IFLNK, S_IFMT, S_IFREG } from "../tree.js";
import {
  CHUNK_FORMAT_INDEXES,
  ChunkIndex,
  CompactInode,
  DIRENT_TYPES,
  Dirent,
  EROFS_MAGIC,
  EXTENDED_SUPERBLOCK_OFFSET,
  ExtendedInode,
  ExtendedSuperblock,
  FEATURE_INCOMPAT_RAFS,
  INODE_EXTENDED,
  InodeLayout,
  MAX_CHUNK_SIZE,
  MAX_NAME_BYTES,
  MAX_TARGET_BYTES,
  MIN_CHUNK_SIZE,
  SLOT_SIZE,
  SUPERBLOCK_OFFSET,
  Superblock,
  XATTR_PREFIXES,
  XattrEntry,
  XattrHeader,
  xattrPrefix,
} from "./layout.js";
import type { BlockSource, DeviceRange, DirectoryEntry, Inode, TreeView } from "./view.js";

/** The block address by which EROFS marks a hole. RAFS has none. */
const NULL_ADDRESS = 0xffffffff;

interface StoredInode extends Inode {
  nlink: number;
  layout: number;
  /** A block address, a chunk format or a device number, by the type. */
  union: number;
  xattrsAt: number;
  /** Where the xattrs end, and inline data or chunk indexes follow. */
  tailAt: number;
}

export const malformed = (defect: string) => new LazuliError("MALFORMED", `bootstrap: ${defect}`);
const badInode = (nid: number, defect: string) => malformed(`inode ${nid} ${defect}`);

/** The blocks of a bootstrap that is wholly in memory. */
export function blocksIn(bootstrap: Buffer): BlockSource {
  let latest = -1;
  let block = bootstrap;
  return (index) => {
    if (index === latest) return block;
    if (!((index + 1) * PAGE <= bootstrap.length)) throw malformed(`block ${index} is past its end`);
    latest = index;
    block = bootstrap.subarray(index * PAGE, (index + 1) * PAGE);
    return block;
  };
}

export function checkChunkSize(size: number): void {
  if (size < MIN_CHUNK_SIZE || size > MAX_CHUNK_SIZE || size & (size - 1))
    throw malformed(`${size} is not a chunk size`);
}

/** Reads and checks both superblocks from a bootstrap's first block. */
export function readSuperblocks(block: Buffer) {
  const superblock = Superblock.read(block, SUPERBLOCK_OFFSET);
  const extended = ExtendedSuperblock.read(block, EXTENDED_SUPERBLOCK_OFFSET);
  if (superblock.magic !== EROFS_MAGIC) throw malformed("it does not have the magic number of RAFS");
  // Linux gives the last bytes a meaning: the size of directory blocks, more xattr prefixes.
  const later = block.subarray(SUPERBLOCK_OFFSET + Superblock.offsets.deviceSlot + 2, EXTENDED_SUPERBLOCK_OFFSET);
  if (
    2 ** superblock.blockBits !== PAGE ||
    superblock.featureIncompat !== FEATURE_INCOMPAT_RAFS ||
    later.some(Boolean)
  ) {
    throw new LazuliError("UNSUPPORTED", "the bootstrap is tarfs, or uses EROFS features that RAFS v6 does not have");
  }
  checkChunkSize(extended.chunkSize);
  return { superblock, extended };
}

/** Reads the first block at once, and the others as they are needed. */
export function readTree(blocks: BlockSource): TreeView {
  return new Reader(blocks);
}

/** A table, since `**` would be a sixth of the time of a walk. */
const CHUNK_SIZES = Array.from({ length: 32 }, (_, bits) => PAGE * 2 ** bits);
const chunkSizeOf = (file: StoredInode) => CHUNK_SIZES[file.union & 31];
const indexesAt = (file: StoredInode) => alignUp(file.tailAt, ChunkIndex.size);
const nameStart = (block: Buffer, index: number) => block.readUInt16LE(index * Dirent.size + Dirent.offsets.nameOffset);

/** Small values stay small integers, which cost no allocation. A value of 2^63 or more reads as a negative one. */
function int64At(bytes: Buffer, at: number): number {
  const low = bytes.readUInt32LE(at);
  const high = bytes.readInt32LE(at + 4);
  return high === 0 ? low : low + high * 2 ** 32;
}

const nidAt = (block: Buffer, index: number) => int64At(block, index * Dirent.size);

function direntCount(block: Buffer): number {
  const first = block.length < Dirent.size ? 0 : nameStart(block, 0);
  if (first === 0 || first % Dirent.size || first >= block.length) throw malformed("a directory block has no entries");
  return first / Dirent.size;
}

function nameEnd(block: Buffer, index: number, count: number): number {
  const start = nameStart(block, index);
  let end = start;
  if (index + 1 < count) end = nameStart(block, index + 1);
  else while (end < block.length && block[end] !== 0) end++;
  if (start < count * Dirent.size || end <= start || end > block.length || end - start > MAX_NAME_BYTES) {
    throw malformed("a name in a directory is empty, too long or out of range");
  }
  return end;
}

/** Negative, zero or positive as `name` sorts before, at or after entry `index`. */
function compareName(name: ByteString, block: Buffer, index: number, count: number): number {
  const start = nameStart(block, index);
  const length = nameEnd(block, index, count) - start;
  for (let i = 0, shared = Math.min(length, name.length); i < shared; i++) {
    const difference = name.charCodeAt(i) - block[start + i];
    if (difference !== 0) return difference;
  }
  return name.length - length;
}

class Reader implements TreeView {
  readonly rootNid: number;
  readonly chunkSize: number;
  readonly names: number;
  readonly #block: BlockSource;
  readonly #header: ReturnType<typeof readSuperblocks>;
  readonly #inodesAt: number;
  readonly #devices: number;
  /** Linux keeps only as many bits of a device id as the count of devices needs. */
  readonly #deviceMask: number;

  constructor(blocks: BlockSource) {
    this.#block = blocks;
    this.#header = readSuperblocks(blocks(0));
    const { superblock, extended } = this.#header;
    this.rootNid = superblock.rootNid;
    this.chunkSize = extended.chunkSize;
    this.names = superblock.names;
    this.#inodesAt = superblock.metaBlock * PAGE;
    this.#devices = superblock.devices;
    this.#deviceMask = 2 ** (32 - Math.clz32(this.#devices)) - 1;
  }

  /** A view where the bytes lie in one block, else a copy. */
  #bytes(at: number, length: number): Buffer {
    checkLimit("metadataBytes", at + length, "an offset in the bootstrap");
    const parts: Buffer[] = [];
    for (let index = Math.floor(at / PAGE); index * PAGE < at + length; index++) {
      parts.push(this.#block(index).subarray(Math.max(0, at - index * PAGE), at + length - index * PAGE));
    }
    return parts.length === 1 ? parts[0] : Buffer.concat(parts);
  }

  inode(nid: number): Inode {
    const start = this.#inodesAt + nid * SLOT_SIZE;
    if (!(nid >= 0 && start < 2 ** 31)) throw badInode(nid, "is out of range");
    let at = start % PAGE;
    let bytes = this.#block((start - at) / PAGE);
    const format = bytes.readUInt16LE(at);
    const isExtended = (format & INODE_EXTENDED) !== 0;
    const size = isExtended ? ExtendedInode.size : CompactInode.size;
    if (at + size > PAGE) [bytes, at] = [this.#bytes(start, size), 0];
    const field = ExtendedInode.offsets;
    const xattrCount = bytes.readUInt16LE(at + field.xattrCount);
    const inode: StoredInode = {
      nid,
      mode: bytes.readUInt16LE(at + field.mode),
      nlink: 0,
      size: bytes.readUInt32LE(at + field.size),
      uid: 0,
      gid: 0,
      mtime: 0,
      mtimeNsec: 0,
      rdev: 0,
      layout: format >> 1,
      union: bytes.readUInt32LE(at + field.data),
      xattrsAt: start + size,
      tailAt: start + size + (xattrCount && XattrHeader.size + 4 * (xattrCount - 1)),
    };
    if (isExtended) {
      inode.nlink = bytes.readUInt32LE(at + field.nlink);
      inode.size = int64At(bytes, at + field.size);
      inode.uid = bytes.readUInt32LE(at + field.uid);
      inode.gid = bytes.readUInt32LE(at + field.gid);
      inode.mtime = int64At(bytes, at + field.mtime);
      inode.mtimeNsec = bytes.readUInt32LE(at + field.mtimeNsec);
    } else {
      const { nlink, uid, gid } = CompactInode.read(bytes, at);
      const { buildTime, buildTimeNsec } = this.#header.superblock;
      Object.assign(inode, { nlink, uid, gid, mtime: buildTime, mtimeNsec: buildTimeNsec });
    }
    return this.#checked(inode);
  }

  #checked(inode: StoredInode): StoredInode {
    const { nid, layout, size } = inode;
    const type = inode.mode & S_IFMT;
    const isFlat = layout === InodeLayout.plain || layout === InodeLayout.inline;
    if (!isFlat && layout !== InodeLayout.chunked) throw badInode(nid, "has an unknown layout");
    if (size < 0) throw badInode(nid, "has a negative size");
    if (inode.mtimeNsec >= 1e9 || !Number.isSafeInteger(inode.mtime)) throw badInode(nid, "has an impossible time");
    if (nid === this.rootNid && type !== S_IFDIR) throw badInode(nid, "is the root, but not a directory");
    if (type === S_IFREG) {
      checkLimit("fileBytes", size, "bytes in a file");
      const isChunked = !isFlat && (inode.union & 0xffe0) === CHUNK_FORMAT_INDEXES;
      if (size > 0 && !isChunked) throw badInode(nid, "is a file without chunk indexes");
    } else if (type === S_IFDIR || type === S_IFLNK) {
      if (!isFlat || size === 0) throw badInode(nid, "is a directory or a symlink without data");
      if (size > (type === S_IFLNK ? MAX_TARGET_BYTES : 2 ** 31)) throw badInode(nid, "is too large for its type");
      if (layout === InodeLayout.inline && (inode.tailAt % PAGE) + ((size - 1) % PAGE) >= PAGE) {
        throw badInode(nid, "has inline data that crosses a block");
      }
    } else if (type !== 0 && DIRENT_TYPES.includes(type)) {
      inode.size = 0;
      if (type === S_IFCHR || type === S_IFBLK) inode.rdev = inode.union;
    } else {
      throw badInode(nid, "has an unknown type");
    }
    return inode;
  }

  /** The used bytes of block `index` of a directory or a symlink. */
  #data(inode: StoredInode, index: number): Buffer {
    const rest = inode.size - index * PAGE;
    if (rest <= PAGE && inode.layout === InodeLayout.inline) {
      const at = inode.tailAt % PAGE;
      return this.#block((inode.tailAt - at) / PAGE).subarray(at, at + rest);
    }
    const block = this.#block(inode.union + index);
    return rest < PAGE ? block.subarray(0, rest) : block;
  }

  lookup(directory: Inode, name: ByteString): number | undefined {
    for (let low = 0, high = Math.ceil(stored(directory, S_IFDIR).size / PAGE); low < high; ) {
      const middle = (low + high) >>> 1;
      const block = this.#data(directory as StoredInode, middle);
      const count = direntCount(block);
      let after = 0;
      for (let before = count; after < before; ) {
        const index = (after + before) >>> 1;
        const order = compareName(name, block, index, count);
        if (order === 0) return nidAt(block, index);
        if (order < 0) before = index;
        else after = index + 1;
      }
      if (after === 0) high = middle;
      else if (after === count) low = middle + 1;
      else break;
    }
    return undefined;
  }

  *entries(directory: Inode, from = 0): Generator<DirectoryEntry, void> {
    const inode = stored(directory, S_IFDIR);
    let index = Math.ceil((from % PAGE) / Dirent.size);
    for (let number = Math.floor(from / PAGE); number * PAGE < inode.size; number++, index = 0) {
      const block = this.#data(inode, number);
      const count = direntCount(block);
      // One conversion for the block costs less than one for each name.
      const text = block.toString("latin1");
      for (; index < count; index++) {
        const name = text.slice(nameStart(block, index), nameEnd(block, index, count));
        const type = DIRENT_TYPES[block[index * Dirent.size + Dirent.offsets.fileType]];
        if (!type || name.includes("/") || name.includes("\0")) {
          throw badInode(inode.nid, "lists an entry of no known type, or a name with a slash or a NUL");
        }
        yield { name, nid: nidAt(block, index), type, next: number * PAGE + (index + 1) * Dirent.size };
      }
    }
  }

  target(symlink: Inode): ByteString {
    const target = this.#data(stored(symlink, S_IFLNK), 0).toString("latin1");
    if (target.includes("\0")) throw badInode(symlink.nid, "is a symlink with a NUL in its target");
    return target;
  }

  xattrs(inode: Inode): Map<ByteString, Buffer> {
    const { nid, xattrsAt, tailAt } = inode as StoredInode;
    const xattrs = new Map<ByteString, Buffer>();
    if (tailAt === xattrsAt) return xattrs;
    checkLimit("xattrBytes", tailAt - xattrsAt, "bytes of extended attributes");
    const area = this.#bytes(xattrsAt, tailAt - xattrsAt);
    if (XattrHeader.read(area).sharedCount > 0) throw badInode(nid, "has shared xattrs");
    for (let at = XattrHeader.size; at < area.length; ) {
      const { nameSize, prefix, valueSize } = XattrEntry.read(area, at);
      const valueAt = at + XattrEntry.size + nameSize;
      const name = `${XATTR_PREFIXES[prefix]}${area.toString("latin1", valueAt - nameSize, valueAt)}`;
      if (
        xattrPrefix(name) !== prefix ||
        valueAt + valueSize > area.length ||
        name.includes("\0") ||
        xattrs.has(name)
      ) {
        throw badInode(nid, "has an xattr that is out of range, repeated or badly named");
      }
      xattrs.set(name, area.subarray(valueAt, valueAt + valueSize));
      at = alignUp(valueAt + valueSize, 4);
    }
    return xattrs;
  }

  ranges(file: Inode, offset: number, length: number): DeviceRange[] {
    const inode = stored(file, S_IFREG);
    const chunkSize = chunkSizeOf(inode);
    const ranges: DeviceRange[] = [];
    let last: DeviceRange | undefined;
    for (let position = offset, end = Math.min(inode.size, offset + length); position < end; ) {
      const chunk = Math.floor(position / chunkSize);
      const start = indexesAt(inode) + chunk * ChunkIndex.size;
      const at = start % PAGE;
      const block = this.#block((start - at) / PAGE);
      // The device id is these two bytes to Linux, though nydusd keeps part of a chunk's number in the second.
      const device = block.readUInt16LE(at + ChunkIndex.offsets.device) & this.#deviceMask;
      const address = block.readUInt32LE(at + ChunkIndex.offsets.block);
      if (device === 0 || device > this.#devices || address === NULL_ADDRESS) {
        throw badInode(inode.nid, "has a chunk that is on none of the image's blobs");
      }
      const from = address * PAGE + position - chunk * chunkSize;
      const size = Math.min(end, (chunk + 1) * chunkSize) - position;
      if (last?.device === device && last.offset + last.length === from) {
        last.length += size;
      } else {
        last = { device, offset: from, length: size };
        ranges.push(last);
      }
      position += size;
    }
    return ranges;
  }

  /** The two places of an inode: its record with all that follows it, and its data blocks. */
  #places(inode: StoredInode) {
    const { mode, size, layout, union, tailAt } = inode;
    const start = this.#inodesAt + inode.nid * SLOT_SIZE;
    if ((mode & S_IFMT) === S_IFREG && size > 0) {
      // A file that Linux reads as one large chunk still has an index for each of the image's chunks.
      const end = indexesAt(inode) + Math.ceil(size / Math.min(chunkSizeOf(inode), this.chunkSize)) * ChunkIndex.size;
      return { start, end, dataAt: 0, dataSize: 0 };
    }
    const tail = layout === InodeLayout.inline && size > 0 ? ((size - 1) % PAGE) + 1 : 0;
    return { start, end: tailAt + tail, dataAt: size > tail ? union * PAGE : 0, dataSize: size - tail };
  }

  blocksOf(inode: Inode): number[] {
    const { start, end, dataAt, dataSize } = this.#places(inode as StoredInode);
    checkLimit("metadataBytes", Math.max(end, dataAt + dataSize), "an offset in the bootstrap");
    const blocks: number[] = [];
    for (let index = Math.floor(start / PAGE); index * PAGE < end; index++) blocks.push(index);
    for (let at = dataAt; at < dataAt + dataSize; at += PAGE) blocks.push(at / PAGE);
    return blocks;
  }

  audit(inode: Inode): { bytes: number; end: number } {
    const { xattrsAt, tailAt } = inode as StoredInode;
    const { start, end, dataAt, dataSize } = this.#places(inode as StoredInode);
    const reach = Math.max(end, dataAt + dataSize);
    this.#block(Math.floor((reach - 1) / PAGE));
    if (tailAt > xattrsAt) this.xattrs(inode);
    if ((inode.mode & S_IFMT) === S_IFLNK) this.target(inode);
    return { bytes: end - start + dataSize, end: reach };
  }

  prefetch(): number[] {
    const { prefetchTableOffset: at, prefetchTableSize: size } = this.#header.extended;
    if (at === 0 || size === 0) return [];
    checkLimit("entries", size / 4, "entries in the prefetch table");
    const table = this.#bytes(at, size);
    const nids = new Set<number>();
    for (let i = 0; i + 4 <= size && table.readUInt32LE(i) !== 0; i += 4) nids.add(table.readUInt32LE(i));
    return [...nids];
  }
}

function stored(inode: Inode, type: number): StoredInode {
  if ((inode.mode & S_IFMT) !== type) throw badInode(inode.nid, "is not of the type that this call needs");
  return inode as StoredInode;
}
