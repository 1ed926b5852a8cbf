// From a recording to the pages of one image that a start will touch, metadata included, whichever driver mounts it.

import { readSegments } from "../format/elf.js";
import { MAX_READS, type PackedPage, type PageList } from "../format/pack.js";
import { DEVICE_TABLE_OFFSET, DeviceSlot } from "../format/rafs/layout.js";
import type { Inode } from "../format/rafs/view.js";
import { resolvePath } from "../format/rafs/walk.js";
import type { Recording, Use } from "../format/recording.js";
import { fromByteString, PAGE, S_IFDIR, S_IFMT, S_IFREG } from "../format/tree.js";
import { settle } from "../image/pending.js";
import type { Image } from "../image/types.js";
import { runsOf, type Touched } from "./pack-runs.js";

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

/** How far the margin reaches from a recorded page, and its size: a share of the recorded pages, or at least so many. */
const MARGIN = { reach: 4, share: 0.12, least: 64 };
/** Other surroundings show first in the C library: in the calls that reach them, and in its code for each processor. */
const C_LIBRARY = { name: /\/(libc[.-]|ld-musl-)[^/]*$/, weight: 8 };

/**
 * On another processor, or in other surroundings, a program takes slightly other paths through its code. These are the
 * pages that it then most likely touches, best first. They follow the recorded ones, so they delay nothing.
 */
async function marginOf(files: Touched[], image: Image): Promise<{ file: Inode; page: number }[]> {
  const margin: { file: Inode; page: number; chance: number }[] = [];
  const start = Buffer.alloc(PAGE);
  for (const { file, path, pages } of files) {
    const segments = readSegments(start.subarray(0, await settle(() => image.readFile(file, 0, start))));
    if (segments.length === 0) continue;
    const count = Math.ceil(file.size / PAGE);
    const chances = new Map<number, number>();
    for (const page of pages.keys()) {
      for (let near = Math.max(0, page - MARGIN.reach); near <= page + MARGIN.reach && near < count; near++) {
        if (!pages.has(near)) chances.set(near, (chances.get(near) ?? 0) + 1 / Math.abs(near - page));
      }
    }
    const weight = (pages.size / count) ** 2 * (C_LIBRARY.name.test(path) ? C_LIBRARY.weight : 1);
    for (const [page, chance] of chances) margin.push({ file, page, chance: chance * weight });
  }
  return margin.sort((a, b) => b.chance - a.chance);
}

/** Reading fewer pages ahead takes about as long as faulting them in. */
const MIN_READ_PAGES = 8;

export interface PackPlan extends Pick<PageList, "pages" | "reads"> {
  /** The paths that were read in the recording but are no files here. */
  gone: string[];
}

export async function pagesOf(recording: Recording, image: Image): Promise<PackPlan> {
  const { tree, devices } = image;
  const pages = new Map<string, PackedPage & { place: number }>();
  const gone = new Set<string>();
  const add = (device: number, offset: number, length: number, place = pages.size) => {
    for (let page = Math.floor(offset / PAGE); page * PAGE < offset + length; page++) {
      const key = `${device} ${page}`;
      pages.set(key, { device, page, place: Math.min(place, pages.get(key)?.place ?? place) });
    }
  };
  const described = new Set<number>();
  const describe = (inode: Inode) => {
    if (described.has(inode.nid)) return;
    for (const block of tree.blocksOf(inode)) add(0, block * PAGE, PAGE);
    described.add(inode.nid);
  };

  const touched = new Map<number, Touched>();
  const addData = (file: Inode, page: number, place = pages.size) => {
    for (const { device, offset, length } of tree.ranges(file, page * PAGE, PAGE)) add(device, offset, length, place);
  };
  const touch = (file: Inode, path: string, [offset, length]: [number, number]) => {
    const entry = touched.get(file.nid) ?? { file, path, pages: new Map() };
    touched.set(file.nid, entry);
    const end = Math.min(offset + length, file.size);
    for (let page = Math.floor(offset / PAGE); page * PAGE < end; page++) {
      if (!entry.pages.has(page)) entry.pages.set(page, pages.size);
      addData(file, page);
    }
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
    else touch(inode, fromByteString(path), locate(read, inode));
  }

  add(0, 0, DEVICE_TABLE_OFFSET + (devices.length - 1) * DeviceSlot.size);
  for (const use of [{ path: "/" }, ...recording]) await settle(() => take(use));
  const runs = runsOf([...touched.values()]);
  for (const { touched, first, count, place } of runs) {
    for (let i = 0; i < count; i++) await settle(() => addData(touched.file, first + i, place));
  }
  const margin = await marginOf([...touched.values()], image);
  for (const { file, page } of margin.slice(0, Math.max(MARGIN.least, pages.size * MARGIN.share))) {
    await settle(() => addData(file, page));
  }
  // A name that is not UTF-8 cannot be listed.
  const long = runs.filter(({ touched, count }) => count >= MIN_READ_PAGES && !touched.path.includes("\ufffd"));
  const reads = long
    .slice(0, MAX_READS)
    .map(({ touched, first, count }) => ({ path: touched.path, offset: first * PAGE, length: count * PAGE }));
  const ordered = [...pages.values()].sort((a, b) => a.place - b.place || a.device - b.device || a.page - b.page);
  return { pages: ordered, reads, gone: [...gone] };
}
