// Reads a whole RAFS v5 bootstrap, checking its Merkle tree of inode digests on the way.
import { LazuliError } from "../../errors.js";
import { alignUp, u64 } from "../../native/struct.js";
import { checkLimit } from "../limits.js";
import {
  type Blob,
  type ByteString,
  type Chunk,
  fromByteString,
  type Node,
  S_IFBLK,
  S_IFCHR,
  S_IFDIR,
  S_IFLNK,
  S_IFMT,
  S_IFREG,
  type Tree,
} from "../tree.js";
import { checkBlobId } from "./blob-id.js";
import { ChunkRecord, DIRENT_TYPES, MAX_NAME_BYTES, MAX_TARGET_BYTES } from "./layout.js";
import { checkChunkSize, malformed } from "./reader.js";
import { addChunk, algorithmsOf, readChunk, slice } from "./tables.js";
import {
  inodeDigest,
  V5_ALIGNMENT,
  V5_BLOB_PREFIX_SIZE,
  V5_SUPERBLOCK_SIZE,
  V5BlobEntry,
  V5Inode,
  V5InodeFlag,
  V5Superblock,
} from "./v5-layout.js";

type Superblock = ReturnType<typeof V5Superblock.read>;

function readBlobs(bootstrap: Buffer, superblock: Superblock): Blob[] {
  const ids = slice(bootstrap, superblock.blobTableOffset, superblock.blobTableSize, "the blob table");
  const { extendedBlobOffset, extendedBlobEntries } = superblock;
  const entries = slice(bootstrap, extendedBlobOffset, extendedBlobEntries * V5BlobEntry.size, "a blob table");
  const blobs: Blob[] = [];
  for (let at = V5_BLOB_PREFIX_SIZE; at < ids.length; ) {
    const [id] = ids.toString("latin1", at, at + 65).split("\0");
    // The oldest images have no extended entries.
    const entry =
      blobs.length < extendedBlobEntries
        ? V5BlobEntry.read(entries, blobs.length * V5BlobEntry.size)
        : { chunkCount: 0, features: 0, deviceSize: 0, storedSize: 0 };
    if (entry.chunkCount > 2 ** 24) throw malformed(`blob ${id} is too large`);
    checkLimit("layers", blobs.push({ id: checkBlobId(id), ...entry, ...algorithmsOf(superblock.flags) }), "blobs");
    at += id.length + 1 + V5_BLOB_PREFIX_SIZE;
  }
  return blobs;
}

function readXattrs(area: Buffer): Map<ByteString, Buffer> {
  const xattrs = new Map<ByteString, Buffer>();
  for (let at = 0; at + 4 <= area.length; ) {
    const pair = slice(area, at + 4, area.readUInt32LE(at), "an xattr");
    const nameEnd = pair.indexOf(0);
    if (nameEnd <= 0) throw malformed("an xattr has no name");
    xattrs.set(pair.toString("latin1", 0, nameEnd), pair.subarray(nameEnd + 1));
    at += 4 + pair.length;
  }
  return xattrs;
}

/** Chunks keep their offsets in the device, which in v5 need not be multiples of 4096. */
export function loadTreeV5(bootstrap: Buffer): Tree {
  const superblock = V5Superblock.read(slice(bootstrap, 0, V5_SUPERBLOCK_SIZE, "the superblock"));
  const { chunkSize, inodeTableEntries } = superblock;
  checkChunkSize(chunkSize);
  checkLimit("entries", inodeTableEntries, "entries in the image");
  const { compressor, digester } = algorithmsOf(superblock.flags);
  const offsets = slice(bootstrap, superblock.inodeTableOffset, 4 * inodeTableEntries, "the inode table");
  const blobs = readBlobs(bootstrap, superblock);
  const chunksOf = new Map(blobs.map((blob) => [blob, new Map<number, Chunk>()]));
  const visited = new Uint8Array(inodeTableEntries + 1);
  const byIno = new Map<number, { node: Node; digest: Buffer }>();
  let claimed = 0;

  function readFileChunks(records: Buffer, size: number): Chunk[] {
    return Array.from({ length: records.length / ChunkRecord.size }, (_, i) => {
      const chunk = readChunk(records, i * ChunkRecord.size, blobs);
      if (chunk.size !== Math.min(chunkSize, size - i * chunkSize)) throw malformed("a file's chunks do not add up");
      return addChunk(chunksOf.get(chunk.blob) as Map<number, Chunk>, chunk.storedOffset, chunk);
    });
  }

  function readRecord(index: number) {
    if (visited[index] !== 0 || index === 0) throw malformed(`inode ${index} is out of range, or has two parents`);
    visited[index] = 1;
    let at = offsets.readUInt32LE(4 * (index - 1)) * V5_ALIGNMENT;
    const take = (size: number) => {
      const bytes = slice(bootstrap, at, size, `inode ${index}`);
      at += alignUp(size, V5_ALIGNMENT);
      claimed += size;
      if (claimed > bootstrap.length) throw malformed("its inodes overlap");
      return bytes;
    };
    const record = V5Inode.read(take(V5Inode.size));
    const { mode, uid, gid, mtime, mtimeNsec } = record;
    const type = mode & S_IFMT;
    if (!type || !DIRENT_TYPES.includes(type) || mode > 0xffff || mtimeNsec >= 1e9 || !Number.isSafeInteger(mtime)) {
      throw malformed(`inode ${index} has an impossible type or time`);
    }
    const rdev = type === S_IFCHR || type === S_IFBLK ? record.rdev : 0;
    const node: Node = { mode, uid, gid, mtime, mtimeNsec, size: 0, rdev };
    const name = take(record.nameSize).toString("latin1");
    const target = take(record.targetSize).toString("latin1");
    if (record.flags & V5InodeFlag.xattr) {
      const size = u64.read(take(u64.size), 0);
      checkLimit("xattrBytes", size, "bytes of extended attributes");
      node.xattrs = readXattrs(take(size));
    }
    if (type === S_IFLNK) {
      if (!target || target.length > MAX_TARGET_BYTES) throw malformed(`inode ${index} has an impossible target`);
      Object.assign(node, { target, size: target.length });
    } else if (type === S_IFREG) {
      checkLimit("fileBytes", record.size, "bytes in a file");
      if (record.count !== Math.ceil(record.size / chunkSize)) throw malformed(`inode ${index} lacks chunks`);
      node.size = record.size;
      node.chunks = readFileChunks(take(record.count * ChunkRecord.size), record.size);
    }
    return { record, name, node };
  }

  function visit(index: number, depth: number): { name: ByteString; node: Node; digest: Buffer } {
    checkLimit("pathDepth", depth, "levels of directories");
    const { record, name, node } = readRecord(index);
    const digests: Buffer[] = [];
    if ((node.mode & S_IFMT) === S_IFDIR) {
      node.children = new Map();
      for (let i = 0, previous = ""; i < record.count; i++) {
        const child = visit(record.firstChild + i, depth + 1);
        if (child.name <= previous || child.name.length > MAX_NAME_BYTES || /^\.\.?$|[/\0]/.test(child.name)) {
          throw malformed(`the name "${fromByteString(child.name)}" is impossible or out of order`);
        }
        previous = child.name;
        node.children.set(child.name, child.node);
        digests.push(child.digest);
      }
    }
    const digest = inodeDigest(digester, node, digests);
    if (!digest.equals(record.digest)) {
      throw new LazuliError("DIGEST_MISMATCH", `bootstrap: "${fromByteString(name)}" does not match its inode digest`);
    }
    const first = byIno.get(record.ino);
    if (!first) byIno.set(record.ino, { node, digest });
    else if (node.children || first.node.mode >> 12 !== node.mode >> 12 || !first.digest.equals(digest)) {
      throw malformed(`two different inodes have the number ${record.ino}`);
    }
    return { name, node: first?.node ?? node, digest };
  }

  const root = visit(1, 0).node;
  if (!root.children) throw malformed("the root is not a directory");
  const { prefetchTableOffset, prefetchTableEntries } = superblock;
  const hints = slice(bootstrap, prefetchTableOffset, 4 * prefetchTableEntries, "the prefetch table");
  const prefetch = new Set<Node>();
  for (let at = 0; at < hints.length && hints.readUInt32LE(at) !== 0; at += 4) {
    const hinted = byIno.get(hints.readUInt32LE(at));
    if (hinted) prefetch.add(hinted.node);
  }
  return { root, blobs, chunkSize, compressor, digester, prefetch: [...prefetch] };
}
