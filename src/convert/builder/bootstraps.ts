// Bootstraps as files, the way `nydus-image` takes and leaves them.
import { readFile } from "node:fs/promises";
import { LazuliError } from "../../errors.js";
import type { LayerNode } from "../../format/layer.js";
import { eachNode } from "../../format/merge.js";
import { bootstrapVersion, loadTree, nameInlinedBlob, openBootstrapFile } from "../../format/rafs/load.js";
import { writeBootstrapV5 } from "../../format/rafs/v5-write.js";
import { writeBootstrap } from "../../format/rafs/write.js";
import { type Blob, fromByteString, type Node, type Tree } from "../../format/tree.js";
import { unreadable } from "../../oci/settings.js";

export interface BootstrapFile {
  tree: Tree;
  fsVersion: 5 | 6;
  /** The blob that it was inlined in, now named after the file. */
  inlinedIn: Blob | undefined;
}

export interface BuildResult {
  /** The ids of the blobs that the bootstrap names, in its order. */
  blobs: string[];
  fsVersion: 5 | 6;
  compressor: Tree["compressor"];
  /** Those of `prefetchPaths` that the tree lacks. */
  unmatched: string[];
}

/** Reads a bootstrap of either version, or the one inlined in a blob. */
export async function readBootstrapFile(path: string): Promise<BootstrapFile> {
  const file = await readFile(path).catch((cause) => unreadable(path, cause));
  const { bootstrap, blobId } = openBootstrapFile(file, path);
  const tree = loadTree(bootstrap);
  return { tree, fsVersion: bootstrapVersion(bootstrap) as 5 | 6, inlinedIn: nameInlinedBlob(tree.blobs, blobId) };
}

export function checkSameVersion(files: (BootstrapFile | undefined)[], fsVersion: 5 | 6): void {
  if (files.some((file) => file && file.fsVersion !== fsVersion)) {
    throw new LazuliError("USAGE", "RAFS v5 and v6 cannot be combined: give one --fs-version to all");
  }
}

export function serialize(tree: Tree, fsVersion: 5 | 6): Buffer {
  return fsVersion === 5 ? writeBootstrapV5(tree) : writeBootstrap(tree);
}

/**
 * A bootstrap has no mark for a directory that its layer only implies, which must keep the attributes that it has in
 * the layers below. In a layer that is built to be merged, this time, one nanosecond into 1970, is that mark.
 */
const IMPLIED_NSEC = 1;

export function markImplied(root: Node): void {
  const mark = (node: LayerNode) => node.implied && Object.assign(node, { mtimeNsec: IMPLIED_NSEC });
  mark(root);
  eachNode(root, mark);
}

export function restoreImplied(root: Node): void {
  const restore = (node: Node) => {
    const isMarked = node.children && node.mtime === 0 && node.mtimeNsec === IMPLIED_NSEC;
    if (isMarked) Object.assign(node, { implied: true, mtimeNsec: 0 });
  };
  restore(root);
  eachNode(root, restore);
}

export function refuseLinksBelow(root: Node): void {
  eachNode(root, ({ link }: LayerNode) => {
    if (link === undefined) return;
    throw new LazuliError("UNSUPPORTED", `the layer has a hardlink to "${fromByteString(link)}" in a lower layer`, {
      remedy: "Give that layer as --parent-bootstrap, or use 'lazuli convert'.",
    });
  });
}
