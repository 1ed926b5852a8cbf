// Stacks the trees of layers as overlayfs does. The layers are left as they were.
import { LazuliError } from "../errors.js";
import { impliedDirectory, type LayerNode, OPAQUE_MARKER, WHITEOUT_PREFIX } from "./layer.js";
import { checkLimit } from "./limits.js";
import { findNode, follow } from "./paths.js";
import { type Blob, type ByteString, fromByteString, type Node, S_IFCHR, S_IFMT, type Tree } from "./tree.js";

/** For each implied directory and each hardlink to a lower file in `layer`, the node of `lower` that it stands for. */
function findBelow(layer: Node, lower: Node): Map<Node, Node> {
  const found = new Map<Node, Node>();
  const visit = (directory: LayerNode, below: Node | undefined, names: ByteString[]) => {
    if (directory.implied && below?.children) found.set(directory, { ...below });
    for (const [name, node] of directory.children as Map<ByteString, LayerNode>) {
      if (node.children) {
        const under = below?.children?.get(name);
        names.push(name);
        visit(node, under?.target === undefined ? under : follow(lower, names), names);
        names.pop();
      } else if (node.link !== undefined) {
        const file = findNode(lower, node.link);
        if (!file || file.children) {
          const [path, link] = [[...names, name].join("/"), node.link].map(fromByteString);
          throw new LazuliError("MALFORMED", `"${path}" is a hardlink to "${link}", and no layer has such a file`);
        }
        found.set(node, file);
      }
    }
  };
  visit(layer, lower, []);
  return found;
}

/** Overlayfs takes the character device 0:0 for a whiteout, whatever its name. */
const isOverlayWhiteout = (node: Node) => (node.mode & S_IFMT) === S_IFCHR && node.rdev === 0;

/** Returns `upper` laid over `children`, which it changes and keeps. */
function overlay(upper: Node, children: Map<ByteString, Node>, below: Map<Node, Node>, isLowest: boolean): Node {
  const entries = upper.children as Map<ByteString, Node>;
  if (entries.has(OPAQUE_MARKER)) children.clear();
  for (const [name, node] of entries) {
    if (name.startsWith(WHITEOUT_PREFIX)) {
      // A whiteout hides only what lies below, except that containerd unpacks the lowest layer with no overlay.
      const hidden = name.slice(WHITEOUT_PREFIX.length);
      if (isLowest || !entries.has(hidden)) children.delete(hidden);
    } else if (node.children) {
      const lower = entries.has(WHITEOUT_PREFIX + name) ? undefined : children.get(name)?.children;
      children.set(name, overlay(node, lower ?? new Map(), below, isLowest));
    } else if (isOverlayWhiteout(node)) children.delete(name);
    else children.set(name, below.get(node) ?? node);
  }
  return { ...(below.get(upper) ?? upper), children };
}

/** Calls `visit` for each name below `directory`. */
export function eachNode(directory: Node, visit: (node: Node) => void): void {
  for (const node of directory.children?.values() ?? []) {
    visit(node);
    if (node.children) eachNode(node, visit);
  }
}

/** The root of the image that these layers make, lowest first. */
export function mergeRoots(layers: readonly Node[]): Node {
  let root: Node = impliedDirectory();
  for (const [index, layer] of layers.entries()) {
    root = overlay(layer, root.children as Map<ByteString, Node>, findBelow(layer, root), index === 0);
  }
  return root;
}

/** Merges layers, lowest first. Blobs that nothing uses any more are left out, and so are the layers' hints. */
export function mergeTrees(layers: readonly Tree[], settings: Omit<Tree, "root" | "blobs" | "prefetch">): Tree {
  const { chunkSize, compressor, digester } = settings;
  if (layers.some((layer) => layer.chunkSize !== chunkSize)) {
    throw new LazuliError("USAGE", "the layers to merge differ in their chunk size");
  }
  const root = mergeRoots(layers.map((layer) => layer.root));
  // Layers that were built apart have separate objects for the same blob.
  const byId = new Map(layers.flatMap((layer) => layer.blobs.map((blob): [string, Blob] => [blob.id, blob])));
  const used = new Set<Blob>();
  let names = 0;
  eachNode(root, (node) => {
    names++;
    for (const chunk of node.chunks ?? []) used.add(chunk.blob);
  });
  checkLimit("entries", names, "entries in the image");
  const usedIds = new Set([...used].map((blob) => blob.id));
  const blobs = [...byId.values()].filter((blob) => usedIds.has(blob.id));
  return { root, blobs, chunkSize, compressor, digester, prefetch: [] };
}
