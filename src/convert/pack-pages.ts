// From a recording to the pages of one image that a start will touch, metadata included, whichever driver mounts it.

import { readSegments } from "../format/elf.js";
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

/** The pages of a file that were read. */
interface Touched {
  file: Inode;
  pages: Set<number>;
}

/** How far the margin reaches from a recorded page, and its size: a share of the recorded pages, or at least so many. */
const MARGIN = { reach: 4, share: 0.12, least: 64 };

/**
 * On another processor, or in other surroundings, a program takes slightly other paths through its code. These are the
 * pages that it then most likely touches, best first. They follow the recorded ones, so they delay nothing.
 */
async function marginOf(files: Touched[], image: Image): Promise<{ file: Inode; page: number }[]> {
  const margin: { file: Inode; page: number; chance: number }[] = [];
  const start = Buffer.alloc(PAGE);
  for (const { file, pages } of files) {
    const segments = readSegments(start.subarray(0, await settle(() => image.readFile(file, 0, start))));
    if (segments.length === 0) continue;
    const count = Math.ceil(file.size / PAGE);
    const chances = new Map<number, number>();
    for (const page of pages) {
      for (let near = Math.max(0, page - MARGIN.reach); near <= page + MARGIN.reach && near < count; near++) {
        if (!pages.has(near)) chances.set(near, (chances.get(near) ?? 0) + 1 / Math.abs(near - page));
      }
    }
    for (const [page, chance] of chances) margin.push({ file, page, chance: chance * (pages.size / count) ** 2 });
  }
  return margin.sort((a, b) => b.chance - a.chance);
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

  const touched = new Map<number, Touched>();
  const addData = (file: Inode, offset: number, length: number) => {
    for (const range of tree.ranges(file, offset, length)) add(range.device, range.offset, range.length);
    const entry = touched.get(file.nid) ?? { file, pages: new Set() };
    touched.set(file.nid, entry);
    const end = Math.min(offset + length, file.size);
    for (let page = Math.floor(offset / PAGE); page * PAGE < end; page++) entry.pages.add(page);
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
    else addData(inode, ...locate(read, inode));
  }

  add(0, 0, DEVICE_TABLE_OFFSET + (devices.length - 1) * DeviceSlot.size);
  for (const use of [{ path: "/" }, ...recording]) await settle(() => take(use));
  const margin = await marginOf([...touched.values()], image);
  for (const { file, page } of margin.slice(0, Math.max(MARGIN.least, pages.size * MARGIN.share))) {
    await settle(() => addData(file, page * PAGE, PAGE));
  }
  return { pages: [...pages.values()], gone: [...gone] };
}
