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

/** A row's length is the step to the next one's position. File offsets are mostly zeros, which take no memory. */
const columns = (rows: number) => ({
  place: new Float64Array(rows),
  position: new Float64Array(rows + 1),
  fileOffset: new Float64Array(rows),
  nid: new Uint32Array(rows),
  directory: new Uint32Array(rows),
  kind: new Uint16Array(rows),
});
const DEVICE_PAGES = 2 ** 32;

/** `libc.so.6` and `libz.so.1.2` are of one kind, and so are all names without a dot. */
function kindOf(name: ByteString): string {
  return /\.(\d*[^.\d][^.]*(?:\.\d)?)[.\d]*$/.exec(name)?.[1].replace(/\.\d$/, ".") ?? "";
}

export class FileMap {
  readonly #tree: TreeView;
  readonly #directories: Directory[] = [];
  #columns = columns(1024);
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
    if (this.#rows === this.#columns.place.length)
      this.#resize(Math.max(2 * this.#rows, Math.min(this.#tree.names, 16 * this.#rows)));
    const [to, row] = [this.#columns, this.#rows++];
    this.size += length;
    to.place[row] = device * DEVICE_PAGES + offset / PAGE;
    to.position[row + 1] = this.size;
    if (fileOffset > 0) to.fileOffset[row] = fileOffset;
    to.nid[row] = nid;
    to.directory[row] = directory;
    to.kind[row] = kind;
  }

  #resize(rows: number): void {
    const grown = columns(rows);
    for (const [name, column] of Object.entries(this.#columns)) grown[name as keyof typeof grown].set(column);
    this.#columns = grown;
  }

  #sort(): void {
    const { place } = this.#columns;
    this.#byPlace = new Uint32Array(this.#rows).map((_, row) => row);
    // Of files that share their data, the first in the tree sorts last, and is the one that `at` finds.
    this.#byPlace.sort((a, b) => place[a] - place[b] || b - a);
  }

  row(index: number): Row {
    const { place, position, fileOffset, nid, directory, kind } = this.#columns;
    return {
      index,
      device: Math.floor(place[index] / DEVICE_PAGES),
      offset: (place[index] % DEVICE_PAGES) * PAGE,
      length: position[index + 1] - position[index],
      fileOffset: fileOffset[index],
      position: position[index],
      nid: nid[index],
      directory: this.#directories[directory[index]],
      kind: kind[index],
    };
  }

  /** Up to `most` bytes of each row. Hundreds of such lists may wait to be fetched, so it holds only the indexes. */
  starts(rows: Row[], most: number): Iterable<DeviceRange> {
    return this.#starts(new Uint32Array(rows.map(({ index }) => index)), most);
  }

  *#starts(indexes: Uint32Array, most: number): Generator<DeviceRange, void> {
    for (const index of indexes) {
      const { device, offset, length } = this.row(index);
      yield { device, offset, length: Math.min(length, most) };
    }
  }

  /** A row that holds this byte of a device. */
  at(device: number, offset: number): Row | undefined {
    const place = device * DEVICE_PAGES + offset / PAGE;
    const after = firstIndex(this.#rows, (i) => this.#columns.place[this.#byPlace[i]] > place);
    // A short row may lie inside a longer one, where files share a chunk.
    for (let i = after - 1; i >= Math.max(0, after - 8); i--) {
      const row = this.row(this.#byPlace[i]);
      if (row.device === device && offset < row.offset + row.length) return row;
    }
    return undefined;
  }

  /** The data on one device, in its order. */
  *onDevice(device: number): Generator<DeviceRange, void> {
    const first = firstIndex(this.#rows, (i) => this.#columns.place[this.#byPlace[i]] >= device * DEVICE_PAGES);
    for (const index of this.#byPlace.subarray(first)) {
      const row = this.row(index);
      if (row.device !== device) return;
      yield row;
    }
  }

  /** The data between two positions. */
  *span(from: number, to: number): Generator<DeviceRange, void> {
    for (let index = firstIndex(this.#rows, (i) => this.#columns.position[i + 1] > from); index < this.#rows; index++) {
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
      const matches = this.#columns.kind[index] === kind && this.#columns.fileOffset[index] === 0;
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
