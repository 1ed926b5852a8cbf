// Serializes a tree as a RAFS v5 bootstrap, with its Merkle tree of inode digests.
import { LazuliError } from "../../errors.js";
import { alignUp, u64 } from "../../native/struct.js";
import { checkLimit } from "../limits.js";
import { type ByteString, type Node, PAGE, type Tree } from "../tree.js";
import { BlobFeature, ChunkFlag, ChunkRecord, SuperFlag } from "./layout.js";
import {
  inodeDigest,
  V5_ALIGNMENT,
  V5_BLOB_PREFIX_SIZE,
  V5_MAGIC,
  V5_SUPERBLOCK_SIZE,
  V5_VERSION,
  V5BlobEntry,
  V5Inode,
  V5InodeFlag,
  V5Superblock,
} from "./v5-layout.js";

/** One name. Each name of a hardlinked inode has a whole record. */
interface Slot {
  index: number;
  parent: number;
  name: ByteString;
  node: Node;
  children: Slot[];
}

/** The features that mean something without the tables of v6. */
const V5_FEATURES =
  BlobFeature.aligned | BlobFeature.inlinedBootstrap | BlobFeature.hasTarHeader | BlobFeature.capTarToc;

const padded = (size: number) => alignUp(size, V5_ALIGNMENT);

/** A directory's children take consecutive numbers; then each of them numbers its own. */
function numberNames(root: Node) {
  const slots: Slot[] = [{ index: 1, parent: 0, name: "/", node: root, children: [] }];
  const inodes = new Map([[root, { ino: 1, nlink: 1 }]]);
  const number = (directory: Slot) => {
    for (const [name, node] of [...(directory.node.children ?? [])].sort(([a], [b]) => (a < b ? -1 : 1))) {
      const slot = { index: slots.length + 1, parent: directory.index, name, node, children: [] };
      slots.push(slot);
      directory.children.push(slot);
      const inode = inodes.get(node);
      if (inode) inode.nlink++;
      else inodes.set(node, { ino: slot.index, nlink: 1 });
    }
    for (const child of directory.children) if (child.node.children) number(child);
  };
  number(slots[0]);
  return { slots, inodes };
}

function xattrBytes({ xattrs }: Node): number {
  let size = 0;
  for (const [name, value] of xattrs ?? []) size += 4 + name.length + 1 + value.length;
  return size;
}

function recordSize({ name, node }: Slot): number {
  const xattrs = node.xattrs?.size ? u64.size + padded(xattrBytes(node)) : 0;
  const chunks = (node.chunks?.length ?? 0) * ChunkRecord.size;
  return V5Inode.size + padded(name.length) + padded(node.target?.length ?? 0) + xattrs + chunks;
}

/** Writes what follows the fixed part of a record. */
function writeTail(
  out: Buffer,
  offset: number,
  { name, node }: Slot,
  chunkSize: number,
  blobIndexes: Map<string, number>,
): void {
  let at = offset;
  for (const text of [name, node.target ?? ""]) at += padded(out.write(text, at, "latin1"));
  if (node.xattrs?.size) {
    u64.write(out, at, xattrBytes(node));
    at += u64.size;
    for (const [key, value] of [...node.xattrs].sort(([a], [b]) => (a < b ? -1 : 1))) {
      at = out.writeUInt32LE(key.length + 1 + value.length, at);
      at += out.write(`${key}\0`, at, "latin1");
      at += value.copy(out, at);
    }
    at = padded(at);
  }
  node.chunks?.forEach((chunk, i) => {
    ChunkRecord.write(out, at + i * ChunkRecord.size, {
      ...chunk,
      blobIndex: blobIndexes.get(chunk.blob.id) as number,
      flags: chunk.compressed ? ChunkFlag.compressed : 0,
      fileOffset: i * chunkSize,
    });
  });
}

export function writeBootstrapV5(tree: Tree): Buffer {
  const { blobs, compressor, digester } = tree;
  const unfit = BlobFeature.zran | BlobFeature.batch | BlobFeature.separate;
  if (blobs.some((blob) => blob.features & unfit || blob.compressor !== compressor || blob.digester !== digester)) {
    throw new LazuliError("UNSUPPORTED", "RAFS v5 needs plain blobs that all have one compressor and one digester", {
      remedy: "Use --fs-version 6.",
    });
  }
  const { slots, inodes } = numberNames(tree.root);
  const hints = tree.prefetch.flatMap((node) => inodes.get(node)?.ino ?? []);
  const blobIndexes = new Map(blobs.map(({ id }, index) => [id, index]));
  const ids = blobs.map(({ id }) => "\0".repeat(V5_BLOB_PREFIX_SIZE) + id).join("\0");
  const prefetchTableOffset = V5_SUPERBLOCK_SIZE + padded(4 * slots.length);
  const blobTableOffset = prefetchTableOffset + padded(4 * hints.length);
  const extendedBlobOffset = blobTableOffset + padded(ids.length);
  let end = extendedBlobOffset + blobs.length * V5BlobEntry.size;
  const size = slots.reduce((sum, slot) => sum + recordSize(slot), end);
  checkLimit("metadataBytes", size, "bytes in the bootstrap");

  const out = Buffer.alloc(size);
  const hasXattr = slots.some(({ node }) => node.xattrs?.size) ? SuperFlag.hasXattr : 0;
  V5Superblock.write(out, 0, {
    magic: V5_MAGIC,
    version: V5_VERSION,
    size: V5_SUPERBLOCK_SIZE,
    chunkSize: tree.chunkSize,
    flags: SuperFlag[compressor] | SuperFlag[digester] | SuperFlag.explicitOwners | hasXattr,
    inodes: inodes.size,
    inodeTableOffset: V5_SUPERBLOCK_SIZE,
    inodeTableEntries: slots.length,
    prefetchTableOffset,
    prefetchTableEntries: hints.length,
    blobTableOffset,
    blobTableSize: padded(ids.length),
    extendedBlobOffset,
    extendedBlobEntries: blobs.length,
  });
  for (const [i, ino] of hints.entries()) out.writeUInt32LE(ino, prefetchTableOffset + 4 * i);
  out.write(ids, blobTableOffset, "latin1");
  for (const [i, blob] of blobs.entries()) {
    V5BlobEntry.write(out, extendedBlobOffset + i * V5BlobEntry.size, {
      ...blob,
      features: blob.features & V5_FEATURES,
    });
  }

  /** Writes the records of `slot` and all below it, parents first, and returns its digest. */
  function writeRecords(slot: Slot): Buffer {
    const { index, name, node, children } = slot;
    const at = end;
    end += recordSize(slot);
    out.writeUInt32LE(at / V5_ALIGNMENT, V5_SUPERBLOCK_SIZE + 4 * (index - 1));
    const digest = inodeDigest(digester, node, children.map(writeRecords));
    const { ino, nlink } = inodes.get(node) as { ino: number; nlink: number };
    const listed = children.reduce((sum, child) => sum + child.name.length + 8, 0);
    const size = node.children ? alignUp(Math.max(1, listed), PAGE) : node.size;
    V5Inode.write(out, at, {
      ...node,
      digest,
      parent: slot.parent,
      ino,
      size,
      blocks: Math.ceil(size / 512),
      flags:
        (node.target === undefined ? 0 : V5InodeFlag.symlink) |
        (nlink > 1 ? V5InodeFlag.hardlink : 0) |
        (node.xattrs?.size ? V5InodeFlag.xattr : 0),
      nlink: node.children ? 2 + children.filter((child) => child.node.children).length : nlink,
      firstChild: children[0]?.index ?? 0,
      count: node.chunks?.length ?? children.length,
      nameSize: name.length,
      targetSize: node.target?.length ?? 0,
    });
    writeTail(out, at + V5Inode.size, slot, tree.chunkSize, blobIndexes);
    return digest;
  }

  writeRecords(slots[0]);
  return out;
}
