// What an image, or whoever mounts it, asks to have fetched in the background.
import type { DeviceRange, Inode, TreeView } from "../format/rafs/view.js";
import { resolvePath, walkTree } from "../format/rafs/walk.js";
import { S_IFMT, S_IFREG, toByteString } from "../format/tree.js";
import type { ImageParts } from "./image.js";

/** The nids of the prefetch table, without the lone root that Nydus writes when it is given no hints. */
export function tableHints(tree: TreeView, { layout }: ImageParts): number[] {
  const nids = tree.prefetch();
  return layout.translated && nids.length === 1 && nids[0] === tree.rootNid ? [] : nids;
}

/** The inodes of the spec's paths, then those of the table. A path that matches nothing is reported. */
export function hintedInodes(tree: TreeView, parts: ImageParts): Inode[] {
  const named = (parts.spec.prefetchPaths ?? []).flatMap((path) => {
    const found = resolvePath(tree, toByteString(path));
    if (!found) parts.log("warn", "a prefetch path matches nothing", { image: parts.name, path });
    return found ? [found.inode] : [];
  });
  return [...named, ...[...new Set(tableHints(tree, parts))].map((nid) => tree.inode(nid))];
}

/** The data of `inodes`, and of all below those that are directories. */
export function* dataOf(tree: TreeView, inodes: Inode[]): Generator<DeviceRange, void> {
  const listed = new Set<number>();
  for (const start of inodes) {
    if (listed.has(start.nid)) continue;
    for (const { inode } of walkTree(tree, start)) {
      if (listed.has(inode.nid)) continue;
      listed.add(inode.nid);
      if ((inode.mode & S_IFMT) === S_IFREG) yield* tree.ranges(inode, 0, inode.size);
    }
  }
}
