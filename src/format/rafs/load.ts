// A bootstrap of either version as a `Tree`, for builders: merging, chunk dictionaries, parents.
import { basename } from "node:path";
import { LazuliError } from "../../errors.js";
import { sha256Hex } from "../../native/digest.js";
import { type Blob, type Node, PAGE, S_IFDIR, S_IFLNK, S_IFMT, S_IFREG, type Tree } from "../tree.js";
import { checkBlobId } from "./blob-id.js";
import { BlobFeature, EROFS_MAGIC, SUPERBLOCK_OFFSET } from "./layout.js";
import { blocksIn, malformed, readSuperblocks, readTree } from "./reader.js";
import { inlinedBootstrap } from "./sections.js";
import { algorithmsOf, readBlobs, readChunks } from "./tables.js";
import { V5_MAGIC, V5_VERSION } from "./v5-layout.js";
import { loadTreeV5 } from "./v5-read.js";
import type { Inode } from "./view.js";
import { walkTree } from "./walk.js";

/** The RAFS version of `bytes`, or nothing if they are not a bootstrap. */
export function bootstrapVersion(bytes: Buffer): 5 | 6 | undefined {
  if (bytes.length < PAGE) return undefined;
  if (bytes.readUInt32LE(0) === V5_MAGIC && bytes.readUInt32LE(4) === V5_VERSION) return 5;
  return bytes.readUInt32LE(SUPERBLOCK_OFFSET) === EROFS_MAGIC ? 6 : undefined;
}

/**
 * The bootstrap in `file`, which is one or is a blob with one inlined. An inlined bootstrap cannot hold the id of its
 * own blob: by Nydus's convention that is the file's name, up to the first dot.
 */
export function openBootstrapFile(file: Buffer, path?: string): { bootstrap: Buffer; blobId: string | undefined } {
  const inlined = inlinedBootstrap(file);
  const bootstrap = inlined ?? file;
  if (!bootstrapVersion(bootstrap)) {
    throw new LazuliError("MALFORMED", `${path ?? "the file"} is neither a RAFS bootstrap nor a blob that holds one`);
  }
  return { bootstrap, blobId: path === undefined ? inlined && sha256Hex(file) : basename(path).split(".")[0] };
}

/** Gives `id` to the blob that a bootstrap was inlined in, if there is one, and returns that blob. */
export function nameInlinedBlob(blobs: Blob[], id: string | undefined): Blob | undefined {
  const blob = blobs.find(({ features }) => features & BlobFeature.inlinedBootstrap);
  if (!blob || id === undefined) return undefined;
  (blob.metaBlob ?? blob).id = checkBlobId(id);
  blob.features &= ~BlobFeature.inlinedBootstrap;
  return blob;
}

export function loadTree(bootstrap: Buffer): Tree {
  if (bootstrapVersion(bootstrap) === 5) return loadTreeV5(bootstrap);
  const blocks = blocksIn(bootstrap);
  const view = readTree(blocks);
  const { chunkSize } = view;
  const blobs = readBlobs(bootstrap);
  const chunks = readChunks(bootstrap, blobs);

  function chunksOf(file: Inode) {
    return view.ranges(file, 0, file.size).flatMap(({ device, offset, length }, i, ranges) => {
      if (i < ranges.length - 1 && length % chunkSize) throw malformed(`inode ${file.nid} has a short chunk`);
      const list = [];
      for (let at = 0; at < length; at += chunkSize) {
        const chunk = chunks[device - 1].get(offset + at);
        if (chunk?.size !== Math.min(chunkSize, length - at)) {
          throw malformed(`its chunk table has no digest for a chunk of inode ${file.nid}`);
        }
        list.push(chunk);
      }
      return list;
    });
  }

  const nodes = new Map<number, Node>();
  for (const { up, parent, name, inode, first } of walkTree(view)) {
    if (first) {
      const { mode, uid, gid, mtime, mtimeNsec, size, rdev } = inode;
      const node: Node = { mode, uid, gid, mtime, mtimeNsec, size, rdev };
      const xattrs = view.xattrs(inode);
      if (xattrs.size > 0) node.xattrs = xattrs;
      if ((mode & S_IFMT) === S_IFDIR) Object.assign(node, { size: 0, children: new Map() });
      if ((mode & S_IFMT) === S_IFLNK) node.target = view.target(inode);
      if ((mode & S_IFMT) === S_IFREG) node.chunks = chunksOf(inode);
      nodes.set(inode.nid, node);
    }
    if (up) nodes.get(parent)?.children?.set(name, nodes.get(inode.nid) as Node);
  }
  return {
    root: nodes.get(view.rootNid) as Node,
    blobs,
    chunkSize,
    ...algorithmsOf(readSuperblocks(blocks(0)).extended.flags),
    prefetch: view.prefetch().flatMap((nid) => nodes.get(nid) ?? []),
  };
}
