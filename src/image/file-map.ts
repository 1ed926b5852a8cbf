// Which file each range of a device belongs to. Under EROFS only device offsets reach us, yet guesses, seals and
// reports are about files. Building the map visits the whole tree, and is therefore also its validation.
import { LazuliError } from "../errors.js";
import { firstIndex } from "../format/extents.js";
import type { DeviceRange, TreeView } from "../format/rafs/view.js";
import { pathOf, walkTree } from "../format/rafs/walk.js";
import { type ByteString, fromByteString, PAGE, S_IFDIR, S_IFMT, S_IFREG } from "../format/tree.js";
import { pacer } from "./pacer.js";

const MAX_KINDS = 4096;

/** One range of one file. Rows are in the order of a walk through the tree. */
export interface Row extends DeviceRange {
  index: number;
  nid: number;
  directory: Directory;
  /** Equal for files whose names end alike. */
  kind: number;
  fileOffset: number;
  /** Where the range would start if all files were laid end to end. */
  position: number;
}

export interface Directory {
  nid: number;
  parent: Directory | undefined;
  depth: number;
  /** The rows of everything below it. */
  firstRow: number;
  endRow: number;
}

const [PLACE, LENGTH, FILE_OFFSET, POSITION, WIDE] = [0, 1, 2, 3, 4];
const [NID, DIRECTORY, KIND, NARROW] = [0, 1, 2, 3];
const DEVICE_PAGES = 2 ** 32;

/** `libc.so.6` and `libz.so.1.2` are of one kind, and so are all names without a dot. */
function kindOf(name: ByteString): string {
  return /\.([^.]*[^.\d][^.]*(?:\.\d)?)[.\d]*$/.exec(name)?.[1].replace(/\.\d$/, ".") ?? "";
}

export class FileMap {
  readonly #tree: TreeView;
  readonly #directories: Directory[] = [];
  #wide = new Float64Array(1024 * WIDE);
  #narrow = new Uint32Array(1024 * NARROW);
  #byPlace = new Uint32Array(0);
  #rows = 0;
  /** The bytes of all files. */
  size = 0;

  private constructor(tree: TreeView) {
    this.#tree = tree;
  }

  /** Walks `tree` a slice at a time, and throws at its first defect. */
  static async build(tree: TreeView, deviceSizes: number[], signal: AbortSignal): Promise<FileMap> {
    const map = new FileMap(tree);
    const kinds = new Map<string, number>();
    const open: number[] = [];
    const leave = (depth: number) => {
      for (const index of open.splice(depth)) map.#directories[index].endRow = map.#rows;
    };
    const pace = pacer();
    let visits = 0;
    for (const visit of walkTree(tree)) {
      if (++visits % 64 === 0 && pace.isDue()) {
        await pace.pause();
        signal.throwIfAborted();
      }
      const { inode, depth } = visit;
      if (depth < open.length) leave(depth);
      if ((inode.mode & S_IFMT) === S_IFDIR) {
        const parent = map.#directories[open[depth - 1]];
        open.push(map.#directories.push({ nid: inode.nid, parent, depth, firstRow: map.#rows, endRow: 0 }) - 1);
      } else if ((inode.mode & S_IFMT) === S_IFREG && visit.first) {
        const ending = kindOf(visit.name);
        if (!kinds.has(ending) && kinds.size < MAX_KINDS) kinds.set(ending, kinds.size);
        let fileOffset = 0;
        for (const range of tree.ranges(inode, 0, inode.size)) {
          if (!(range.offset + range.length <= deviceSizes[range.device])) {
            throw new LazuliError("MALFORMED", `bootstrap: ${fromByteString(pathOf(visit))} has data outside its blob`);
          }
          map.#add(range, fileOffset, inode.nid, open[depth - 1], kinds.get(ending) ?? MAX_KINDS);
          fileOffset += range.length;
        }
      }
    }
    leave(0);
    map.#sort();
    return map;
  }

  #add({ device, offset, length }: DeviceRange, fileOffset: number, nid: number, directory: number, kind: number) {
    if (this.#rows * WIDE === this.#wide.length)
      this.#resize(Math.max(2 * this.#rows, Math.min(this.#tree.names, 16 * this.#rows)));
    const [wide, narrow] = [this.#rows * WIDE, this.#rows++ * NARROW];
    this.#wide[wide + PLACE] = device * DEVICE_PAGES + offset / PAGE;
    this.#wide[wide + LENGTH] = length;
    this.#wide[wide + FILE_OFFSET] = fileOffset;
    this.#wide[wide + POSITION] = this.size;
    this.#narrow[narrow + NID] = nid;
    this.#narrow[narrow + DIRECTORY] = directory;
    this.#narrow[narrow + KIND] = kind;
    this.size += length;
  }

  #resize(rows: number): void {
    const [wide, narrow] = [this.#wide, this.#narrow];
    this.#wide = new Float64Array(rows * WIDE);
    this.#narrow = new Uint32Array(rows * NARROW);
    this.#wide.set(wide);
    this.#narrow.set(narrow);
  }

  #sort(): void {
    const wide = this.#wide;
    this.#byPlace = Uint32Array.from({ length: this.#rows }, (_, row) => row);
    // Of files that share their data, the first in the tree sorts last, and is the one that `at` finds.
    this.#byPlace.sort((a, b) => wide[a * WIDE + PLACE] - wide[b * WIDE + PLACE] || b - a);
  }

  row(index: number): Row {
    const place = this.#wide[index * WIDE + PLACE];
    return {
      index,
      device: Math.floor(place / DEVICE_PAGES),
      offset: (place % DEVICE_PAGES) * PAGE,
      length: this.#wide[index * WIDE + LENGTH],
      fileOffset: this.#wide[index * WIDE + FILE_OFFSET],
      position: this.#wide[index * WIDE + POSITION],
      nid: this.#narrow[index * NARROW + NID],
      directory: this.#directories[this.#narrow[index * NARROW + DIRECTORY]],
      kind: this.#narrow[index * NARROW + KIND],
    };
  }

  /** A row that holds this byte of a device. */
  at(device: number, offset: number): Row | undefined {
    const place = device * DEVICE_PAGES + offset / PAGE;
    const after = firstIndex(this.#rows, (i) => this.#wide[this.#byPlace[i] * WIDE + PLACE] > place);
    // A short row may lie inside a longer one, where files share a chunk.
    for (let i = after - 1; i >= Math.max(0, after - 8); i--) {
      const row = this.row(this.#byPlace[i]);
      if (row.device === device && offset < row.offset + row.length) return row;
    }
    return undefined;
  }

  /** The data on one device, in its order. */
  *onDevice(device: number): Generator<DeviceRange, void> {
    const first = firstIndex(this.#rows, (i) => this.#wide[this.#byPlace[i] * WIDE + PLACE] >= device * DEVICE_PAGES);
    for (const index of this.#byPlace.subarray(first)) {
      const row = this.row(index);
      if (row.device !== device) return;
      yield row;
    }
  }

  /** The data between two positions. */
  *span(from: number, to: number): Generator<DeviceRange, void> {
    const endOf = (index: number) => this.#wide[index * WIDE + POSITION] + this.#wide[index * WIDE + LENGTH];
    for (let index = firstIndex(this.#rows, (i) => endOf(i) > from); index < this.#rows; index++) {
      const { device, offset, length, position } = this.row(index);
      if (position >= to) return;
      const skipped = Math.max(0, from - position);
      yield { device, offset: offset + skipped, length: Math.min(length, to - position) - skipped };
    }
  }

  /** The first rows of the files of `kind` among the rows from `first` up to `end`. */
  filesOfKind(kind: number, first: number, end: number): Row[] {
    const rows: Row[] = [];
    for (let index = first; index < end; index++) {
      const matches = this.#narrow[index * NARROW + KIND] === kind && this.#wide[index * WIDE + FILE_OFFSET] === 0;
      if (matches) rows.push(this.row(index));
    }
    return rows;
  }

  pathOf({ nid, directory }: Pick<Row, "nid" | "directory">): ByteString {
    let name = "";
    for (const entry of this.#tree.entries(this.#tree.inode(directory.nid))) {
      if (entry.nid !== nid) continue;
      name = entry.name;
      break;
    }
    const above = directory.parent ? this.pathOf({ nid: directory.nid, directory: directory.parent }) : "";
    return `${above}/${name}`;
  }
}
