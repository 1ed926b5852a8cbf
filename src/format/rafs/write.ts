// Serializes a tree as a RAFS v6 bootstrap.
//
// Inodes go depth first: a directory with its entries, then its files, then its subdirectories. So a lookup touches
// few blocks, and those of one package lie together. The chunk table, which no mount reads, comes last.
import { LazuliError } from "../../errors.js";
import { alignUp } from "../../native/struct.js";
import { checkLimit } from "../limits.js";
import { type Blob, type Chunk, type Node, PAGE, S_IFLNK, S_IFMT, S_IFREG, type Tree } from "../tree.js";
import { type Listing, listDirectory, writeListing, writeXattrs, xattrAreaSize } from "./inode-data.js";
import {
  BlobEntry,
  BlobFeature,
  CHUNK_FORMAT_INDEXES,
  ChunkFlag,
  ChunkIndex,
  ChunkRecord,
  COMPRESSORS,
  DEVICE_TABLE_OFFSET,
  DeviceSlot,
  DIGESTERS,
  EROFS_MAGIC,
  EXTENDED_SUPERBLOCK_OFFSET,
  ExtendedInode,
  ExtendedSuperblock,
  FEATURE_COMPAT_RAFS,
  FEATURE_INCOMPAT_RAFS,
  INODE_EXTENDED,
  InodeLayout,
  MAX_BLOBS,
  SLOT_SIZE,
  SUPERBLOCK_OFFSET,
  Superblock,
  SuperFlag,
  XattrHeader,
} from "./layout.js";

/** Upstream aligns each blob so in the address space that joins all devices. */
const FLAT_ALIGNMENT = 512 * 1024;

interface Placement {
  /** From the start of the metadata area. */
  offset: number;
  nlink: number;
  size: number;
  xattrSize: number;
  /** Bytes of entries or target that follow the inode. The rest fills the blocks from `blocksOffset`. */
  tail: number;
  blocksOffset: number;
  directory: { listing: Listing; parent: Node } | undefined;
}

/** Gives each inode its place in the metadata area. */
function placeInodes(root: Node) {
  const placements = new Map<Node, Placement>();
  // The first block is not ours: nids 0 and 1 mean something else to nydusd.
  let end = PAGE;
  let names = 1;

  function place(node: Node, directory?: Placement["directory"]): Placement {
    const isSymlink = (node.mode & S_IFMT) === S_IFLNK;
    const dataSize = directory?.listing.size ?? (isSymlink ? (node.target ?? "").length : 0);
    const xattrSize = xattrAreaSize(node.xattrs);
    const fixed = ExtendedInode.size + xattrSize;
    const tail = fixed + (dataSize % PAGE) <= PAGE ? dataSize % PAGE : 0;
    const length = node.chunks?.length ? alignUp(fixed, 8) + node.chunks.length * ChunkIndex.size : fixed + tail;
    // Linux refuses a tail that crosses a block boundary, and any other record would cost its reader a second block.
    const offset = (end % PAGE) + length > PAGE ? alignUp(end, PAGE) : end;
    end = alignUp(offset + length, SLOT_SIZE);
    const blocksOffset = dataSize > tail ? alignUp(end, PAGE) : 0;
    if (blocksOffset) end = blocksOffset + alignUp(dataSize - tail, PAGE);
    const size = (node.mode & S_IFMT) === S_IFREG ? node.size : dataSize;
    const placement = { offset, nlink: directory ? 2 : 1, size, xattrSize, tail, blocksOffset, directory };
    placements.set(node, placement);
    return placement;
  }

  function placeDirectory(node: Node, parent: Node): void {
    const listing = listDirectory(node);
    const placement = place(node, { listing, parent });
    const subdirectories: Node[] = [];
    for (const name of listing.names) {
      const child = node.children?.get(name);
      if (!child) continue;
      names++;
      const placed = placements.get(child);
      if (child.children) subdirectories.push(child);
      else if (placed) placed.nlink++;
      else place(child);
    }
    placement.nlink += subdirectories.length;
    for (const child of subdirectories) placeDirectory(child, node);
  }

  placeDirectory(root, root);
  return { placements, names, size: alignUp(end, PAGE) };
}

function writeInodes(out: Buffer, base: number, placements: Map<Node, Placement>, tree: Tree): void {
  const devices = new Map(tree.blobs.map((blob, index) => [blob.id, index + 1]));
  const chunkFormat = CHUNK_FORMAT_INDEXES | Math.log2(tree.chunkSize / PAGE);
  const nidOf = (node: Node) => (placements.get(node) as Placement).offset / SLOT_SIZE;
  for (const [node, { offset, nlink, size, xattrSize, tail, blocksOffset, directory }] of placements) {
    const at = base + offset;
    const after = at + ExtendedInode.size + xattrSize;
    const isFile = (node.mode & S_IFMT) === S_IFREG;
    const layout = isFile ? InodeLayout.chunked : tail ? InodeLayout.inline : InodeLayout.plain;
    ExtendedInode.write(out, at, {
      format: INODE_EXTENDED | (layout << 1),
      xattrCount: xattrSize && (xattrSize - XattrHeader.size) / 4 + 1,
      mode: node.mode,
      size,
      data: isFile ? chunkFormat : blocksOffset ? (base + blocksOffset) / PAGE : node.rdev,
      uid: node.uid,
      gid: node.gid,
      mtime: node.mtime,
      mtimeNsec: node.mtimeNsec,
      nlink,
    });
    if (node.xattrs) writeXattrs(out, at + ExtendedInode.size, node.xattrs);
    const blockAt = (block: number) => (block * PAGE < size - tail ? base + blocksOffset + block * PAGE : after);
    if (directory) writeListing(out, blockAt, directory.listing, node, directory.parent, nidOf);
    else if (node.target) out.write(node.target, blockAt(0), "latin1");
    node.chunks?.forEach(({ index, blob, deviceOffset }, i) => {
      ChunkIndex.write(out, alignUp(after, 8) + i * ChunkIndex.size, {
        indexLow: index & 0xffff,
        indexHigh: index >>> 16,
        device: devices.get(blob.id) as number,
        block: deviceOffset / PAGE,
      });
    });
  }
}

/** For each blob, the chunks that `nodes` use, by index. */
function usedChunks(nodes: Iterable<Node>, blobs: Blob[]): Chunk[][] {
  const used = new Map(blobs.map((blob) => [blob.id, new Array<Chunk>(blob.chunkCount)]));
  for (const node of nodes)
    for (const chunk of node.chunks ?? []) (used.get(chunk.blob.id) as Chunk[])[chunk.index] = chunk;
  return [...used.values()].map((chunks) => chunks.filter(Boolean));
}

function writeChunkTable(out: Buffer, offset: number, chunksByBlob: Chunk[][]): void {
  let at = offset;
  for (const [blobIndex, chunks] of chunksByBlob.entries()) {
    for (const { digest, compressed, storedSize, size, storedOffset, deviceOffset, index } of chunks) {
      const flags = compressed ? ChunkFlag.compressed : 0;
      ChunkRecord.write(out, at, { digest, blobIndex, flags, storedSize, size, storedOffset, deviceOffset, index });
      at += ChunkRecord.size;
    }
  }
}

/** Writes the device table and the blob table, and returns the count of blocks in all blobs. */
function writeBlobs(out: Buffer, blobTableOffset: number, { blobs, chunkSize }: Tree): number {
  let flatOffset = out.length;
  let total = 0;
  for (const [index, blob] of blobs.entries()) {
    const { chunkInfo, toc, metaBlob } = blob;
    const blocks = Math.ceil(blob.deviceSize / PAGE);
    flatOffset = alignUp(flatOffset, FLAT_ALIGNMENT);
    DeviceSlot.write(out, DEVICE_TABLE_OFFSET + index * DeviceSlot.size, {
      id: blob.id,
      blocks,
      mappedBlock: flatOffset / PAGE,
    });
    BlobEntry.write(out, blobTableOffset + index * BlobEntry.size, {
      ...blob,
      index,
      chunkSize,
      compressor: COMPRESSORS.indexOf(blob.compressor),
      digester: DIGESTERS.indexOf(blob.digester),
      ...(chunkInfo && {
        infoCompressor: COMPRESSORS.indexOf(chunkInfo.compressor),
        infoOffset: chunkInfo.offset,
        infoStoredSize: chunkInfo.storedSize,
        infoSize: chunkInfo.size,
      }),
      ...(toc && { tocDigest: toc.digest, tocSize: toc.size }),
      ...(metaBlob && { metaDigest: Buffer.from(metaBlob.id, "hex"), metaSize: metaBlob.size }),
    });
    flatOffset += blocks * PAGE;
    total += blocks;
  }
  return total;
}

function superFlags({ blobs, compressor, digester }: Tree, nodes: Iterable<Node>): number {
  let flags = SuperFlag[compressor] | SuperFlag[digester] | SuperFlag.explicitOwners;
  for (const node of nodes) if (node.xattrs?.size) flags |= SuperFlag.hasXattr;
  const allHaveDigests = blobs.length > 0 && blobs.every((blob) => blob.features & BlobFeature.inlinedChunkDigest);
  return allHaveDigests ? flags | SuperFlag.inlinedChunkDigest : flags;
}

/**
 * The bootstrap of `tree`, whose chunks must lie at multiples of 4096 in their devices. Only builders read the chunk
 * table: an image that is just mounted can do without.
 */
export function writeBootstrap(tree: Tree, { chunkTable = true } = {}): Buffer {
  const { blobs } = tree;
  if (blobs.length > MAX_BLOBS) {
    throw new LazuliError("LIMIT", `a bootstrap can name ${MAX_BLOBS} blobs, and this one needs ${blobs.length}`);
  }
  const { placements, names, size } = placeInodes(tree.root);
  const hints = tree.prefetch.flatMap((node) => placements.get(node) ?? []);
  const chunks = chunkTable ? usedChunks(placements.keys(), blobs) : [];

  const blobTableOffset = alignUp(DEVICE_TABLE_OFFSET + blobs.length * DeviceSlot.size, PAGE);
  const blobTableSize = blobs.length * BlobEntry.size;
  const hintsOffset = blobTableOffset + blobTableSize;
  const hintsSize = hints.length * 4;
  const base = alignUp(hintsOffset + hintsSize, PAGE) - PAGE;
  const chunkTableOffset = base + size;
  const chunkTableSize = chunks.reduce((sum, list) => sum + list.length * ChunkRecord.size, 0);
  checkLimit("metadataBytes", chunkTableOffset + chunkTableSize + PAGE, "bytes in the bootstrap");

  const out = Buffer.alloc(alignUp(chunkTableOffset + chunkTableSize, PAGE));
  Superblock.write(out, SUPERBLOCK_OFFSET, {
    magic: EROFS_MAGIC,
    featureCompat: FEATURE_COMPAT_RAFS,
    featureIncompat: FEATURE_INCOMPAT_RAFS,
    blockBits: Math.log2(PAGE),
    rootNid: PAGE / SLOT_SIZE,
    names,
    blocks: writeBlobs(out, blobTableOffset, tree),
    metaBlock: base / PAGE,
    devices: blobs.length,
    deviceSlot: DEVICE_TABLE_OFFSET / DeviceSlot.size,
  });
  ExtendedSuperblock.write(out, EXTENDED_SUPERBLOCK_OFFSET, {
    flags: superFlags(tree, placements.keys()),
    chunkSize: tree.chunkSize,
    blobTableOffset,
    blobTableSize,
    prefetchTableOffset: hintsSize && hintsOffset,
    prefetchTableSize: hintsSize,
    chunkTableOffset: chunkTableSize && chunkTableOffset,
    chunkTableSize,
  });
  for (const [i, { offset }] of hints.entries()) out.writeUInt32LE(offset / SLOT_SIZE, hintsOffset + 4 * i);
  writeInodes(out, base, placements, tree);
  writeChunkTable(out, chunkTableOffset, chunks);
  return out;
}

/** The bytes before the chunk table, in a bootstrap that `writeBootstrap` made. */
export function treeSize(bootstrap: Buffer): number {
  return ExtendedSuperblock.read(bootstrap, EXTENDED_SUPERBLOCK_OFFSET).chunkTableOffset || bootstrap.length;
}
