// From a recording to the pages of one image that a start will touch, metadata included, whichever driver mounts it.

import type { PackedPage } from "../format/pack.js";
import { DEVICE_TABLE_OFFSET, DeviceSlot } from "../format/rafs/layout.js";
import type { Inode } from "../format/rafs/view.js";
import { resolvePath } from "../format/rafs/walk.js";
import type { Recording, Use } from "../format/recording.js";
import { PAGE, S_IFDIR, S_IFMT, S_IFREG } from "../format/tree.js";
import { settle } from "../image/pending.js";
import type { Image } from "../image/types.js";

/** A file that changed since the recording is taken whole up to this size. */
const SMALL = 256 * 1024;
/** In a larger one, what was read has probably moved by less than this. */
const DRIFT = 16 * 1024;

/** Where a recorded read lies in `file` as it is now. */
function locate([offset, length, size]: NonNullable<Use["read"]>, file: Inode): [offset: number, length: number] {
  if (size === file.size) return [offset, length];
  if (file.size <= SMALL) return [0, file.size];
  const moved = Math.floor((offset * file.size) / Math.max(1, size));
  const start = Math.max(0, moved - DRIFT);
  return [start, moved + length + DRIFT - start];
}

/** The pages in the order of first use, and the paths that were read in the recording but are no files here. */
export async function pagesOf(recording: Recording, image: Image): Promise<{ pages: PackedPage[]; gone: string[] }> {
  const { tree, devices } = image;
  const pages = new Map<string, PackedPage>();
  const gone = new Set<string>();
  const add = (device: number, offset: number, length: number) => {
    for (let page = Math.floor(offset / PAGE); page * PAGE < offset + length; page++) {
      pages.set(`${device} ${page}`, { device, page });
    }
  };
  const described = new Set<number>();
  const describe = (inode: Inode) => {
    if (described.has(inode.nid)) return;
    for (const block of tree.blocksOf(inode)) add(0, block * PAGE, PAGE);
    described.add(inode.nid);
  };

  function take({ path, listed, read }: Use): void {
    const inode = resolvePath(tree, path, { follow: read !== undefined, onStep: describe })?.inode;
    if (inode) describe(inode);
    if (inode && listed && (inode.mode & S_IFMT) === S_IFDIR) {
      // FUSE lists a folder together with the attributes of its entries.
      for (const { nid } of tree.entries(inode)) add(0, tree.blocksOf(tree.inode(nid))[0] * PAGE, PAGE);
    }
    if (!read) return;
    if (!inode || (inode.mode & S_IFMT) !== S_IFREG) gone.add(path);
    else for (const range of tree.ranges(inode, ...locate(read, inode))) add(range.device, range.offset, range.length);
  }

  add(0, 0, DEVICE_TABLE_OFFSET + (devices.length - 1) * DeviceSlot.size);
  for (const use of [{ path: "/" }, ...recording]) await settle(() => take(use));
  return { pages: [...pages.values()], gone: [...gone] };
}
