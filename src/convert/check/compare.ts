// Compares a lazy image's tree with the tree that an ordinary image's layers make.
import { LazuliError } from "../../errors.js";
import { mergeRoots } from "../../format/merge.js";
import type { Inode, TreeView } from "../../format/rafs/view.js";
import { pathOf, walkTree } from "../../format/rafs/walk.js";
import { type ByteString, fromByteString, type Node, S_IFLNK, S_IFMT } from "../../format/tree.js";
import { bootstrapLayer } from "../../oci/manifest.js";
import type { ImageSource, Manifest } from "../../oci/types.js";
import { emptyBlob } from "../blob.js";
import { Chunker } from "../chunker.js";
import { readLayer } from "../decompress.js";

/** The merged tree of an ordinary image, whose chunks have SHA-256 digests and no data. */
export async function sourceTree(source: ImageSource, manifest: Manifest, chunkSize: number): Promise<Node> {
  if (bootstrapLayer(manifest)) {
    throw new LazuliError("USAGE", `${source.name} is a lazy image`, { remedy: "Give an ordinary one as the source." });
  }
  const chunker = new Chunker(emptyBlob("none", "sha256", 0), { chunkSize, compressor: undefined });
  const layers = manifest.layers.map((layer) => readLayer(source.openBlob(layer)));
  for await (const _ of chunker.cut(layers));
  return mergeRoots(chunker.roots);
}

export interface Comparison {
  /** The SHA-256 of each chunk of a file. */
  chunkDigests(file: Inode): Buffer[];
  /**
   * Whether Lazuli built the image. Other builders round times to seconds, invent them for directories, keep the
   * root's own attributes and a symlink's mode, and keep the xattrs that containerd drops.
   */
  exact: boolean;
}

const showXattrs = (xattrs: Iterable<[ByteString, Buffer]>) =>
  [...xattrs].map(([name, value]) => `${fromByteString(name)}=${value.toString("hex")}`).sort();

function* differingFields(tree: TreeView, inode: Inode, node: Node, { chunkDigests, exact }: Comparison) {
  const isSymlink = (node.mode & S_IFMT) === S_IFLNK;
  const facts = (of: Inode | Node, target: string, xattrs: Iterable<[ByteString, Buffer]>) => ({
    mode: (isSymlink ? of.mode | 0o777 : of.mode).toString(8),
    owner: `${of.uid}:${of.gid}`,
    size: node.children ? 0 : of.size,
    "device number": of.rdev,
    target: fromByteString(target),
    xattrs: `[${showXattrs([...xattrs].filter(([name]) => exact || !name.startsWith("trusted.")))}]`,
    mtime: `${of.mtime}.${String(of.mtimeNsec).padStart(9, "0")}`,
  });
  const got = facts(inode, isSymlink ? tree.target(inode) : "", tree.xattrs(inode));
  const wanted = facts(node, node.target ?? "", node.xattrs ?? []);
  if (!exact && (node.children || Math.abs(inode.mtime - node.mtime) <= 1)) got.mtime = wanted.mtime;
  for (const field of Object.keys(wanted) as (keyof typeof wanted)[]) {
    if (got[field] !== wanted[field]) yield `${field} is ${got[field]}, not ${wanted[field]}`;
  }
  if (!node.chunks || inode.size !== node.size) return;
  if (chunkDigests(inode).some((digest, i) => !node.chunks?.[i].digest.equals(digest))) yield "content differs";
}

/** One line for each way in which `tree` differs from `root`. */
export function* compareTrees(tree: TreeView, root: Node, comparison: Comparison): Generator<string> {
  /** By nid, the source's node. A directory that the source lacks has none. */
  const matched = new Map<number, Node>();
  const claimed = new Set<Node>();
  for (const visit of walkTree(tree)) {
    const { up, parent, name, inode, first } = visit;
    const line = (text: string, child = "") => `${fromByteString(pathOf(visit) + child).replace("//", "/")}: ${text}`;
    const node = up ? matched.get(parent)?.children?.get(name) : root;
    if (!node) {
      if (matched.has(parent)) yield line("is not in the source");
    } else if ((node.mode ^ inode.mode) & S_IFMT) {
      yield line("has another type");
    } else if (first ? claimed.has(node) : matched.get(inode.nid) !== node) {
      yield line("has other hardlinks");
    } else if (first) {
      matched.set(inode.nid, node);
      claimed.add(node);
      if (up || comparison.exact) for (const text of differingFields(tree, inode, node, comparison)) yield line(text);
      for (const child of node.children?.keys() ?? []) {
        if (tree.lookup(inode, child) === undefined) yield line("is missing", `/${child}`);
      }
    }
  }
}
