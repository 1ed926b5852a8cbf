// Several file systems as subdirectories of one, which come and go while it is mounted.
import { constants } from "node:os";
import { LazuliError } from "../../errors.js";
import type { DirectoryEntry, Inode } from "../../format/rafs/view.js";
import { type ByteString, PAGE, S_IFDIR, toByteString } from "../../format/tree.js";
import { EINVAL, Errno, type FileSystem, ROOT_NODE } from "./file-system.js";

/**
 * Each part, be it an attached file system or a folder on the way to one, has a range of this many nodes and inode
 * numbers. A range is never used twice, so a node that the kernel still holds cannot come to name another file.
 */
const RANGE = 2 ** 32;
const ESTALE = new Errno(constants.errno.ESTALE);

class Folder {
  /** The start of each child's range, in rising order. */
  readonly children = new Map<ByteString, number>();
  /** In milliseconds. The kernel drops a listing that it has kept only when this changes. */
  #modified = Date.now();

  touch(): void {
    this.#modified = Math.max(this.#modified + 1, Date.now());
  }

  attributes(): Inode {
    const [mtime, mtimeNsec] = [Math.floor(this.#modified / 1000), (this.#modified % 1000) * 1e6];
    const nlink = 2 + this.children.size;
    return { nid: ROOT_NODE, mode: S_IFDIR | 0o755, nlink, uid: 0, gid: 0, size: PAGE, rdev: 0, mtime, mtimeNsec };
  }
}

export class CombinedFileSystem implements FileSystem {
  /** By the start of their range. */
  readonly #parts = new Map<number, FileSystem | Folder>();
  /** The range of the part that is the root. */
  #top = RANGE;
  #lastRange = RANGE;

  constructor() {
    this.#parts.set(this.#top, new Folder());
  }

  /** Shows `part` at the absolute `path`, which must not be, hold or lie in the path of another. */
  attach(path: string, part: FileSystem): void {
    const names = namesOf(path);
    if (this.#lastRange + (names.length + 1) * RANGE > Number.MAX_SAFE_INTEGER) {
      throw new LazuliError("LIMIT", "this device has had too many mounts");
    }
    const last = names.pop();
    if (last === undefined) {
      // An image that has the device to itself keeps its own, small, inode numbers.
      this.#top = this.#lastRange === RANGE ? 0 : this.#lastRange + RANGE;
      this.#lastRange += RANGE;
      this.#parts.set(this.#top, part);
      return;
    }
    let folder = this.#parts.get(RANGE) as Folder;
    for (const name of names) {
      folder = this.#parts.get(folder.children.get(name) ?? this.#add(folder, name, new Folder())) as Folder;
    }
    this.#add(folder, last, part);
  }

  /** Undoes `attach`. The files of that part are stale from now on. */
  detach(path: string): void {
    const names = namesOf(path);
    const root = this.#parts.get(RANGE) as Folder;
    if (names.length > 0) this.#remove(root, names);
    else {
      this.#parts.delete(this.#top);
      this.#top = RANGE;
      root.touch();
    }
  }

  get usage() {
    const usages = [...this.#parts.values()].flatMap((part) => (part instanceof Folder ? [] : part.usage));
    const sum = (key: "bytes" | "names") => usages.reduce((total, usage) => total + usage[key], 0);
    return { bytes: sum("bytes"), names: sum("names") };
  }

  mayChange(node: number): boolean {
    return this.#parts.get(this.#rangeOf(node)) instanceof Folder;
  }

  attributes(node: number): Inode {
    const inode = this.#partOf(node).attributes(node % RANGE);
    const range = this.#rangeOf(node);
    if (range === 0) return inode;
    const { nid, mode, nlink, uid, gid, size, rdev, mtime, mtimeNsec } = inode;
    return { nid: range + nid, mode, nlink, uid, gid, size, rdev, mtime, mtimeNsec };
  }

  lookup(directory: number, name: ByteString): number | undefined {
    const part = this.#partOf(directory);
    const [range, node] =
      part instanceof Folder
        ? [part.children.get(name), ROOT_NODE]
        : [this.#rangeOf(directory), part.lookup(directory % RANGE, name)];
    return range === undefined || node === undefined ? undefined : range + node;
  }

  *entries(directory: number, from: number): Iterable<DirectoryEntry> {
    const part = this.#partOf(directory);
    const range = this.#rangeOf(directory);
    if (!(part instanceof Folder)) {
      for (const entry of part.entries(directory % RANGE, from)) yield { ...entry, nid: range + entry.nid };
      return;
    }
    const dots = [".", ".."].map((name, index) => ({ name, node: directory, next: index + 1 }));
    const named = [...part.children].map(([name, child]) => ({
      name,
      node: child + ROOT_NODE,
      next: child / RANGE + 1,
    }));
    for (const { name, node, next } of [...dots, ...named]) {
      if (next > from) yield { name, nid: this.attributes(node).nid, type: S_IFDIR, next };
    }
  }

  nodeOf(nid: number): number {
    const range = nid - (nid % RANGE);
    const part = this.#parts.get(range);
    return !part || part instanceof Folder ? nid : range + part.nodeOf(nid % RANGE);
  }

  target(symlink: number): ByteString {
    return this.#attachedOf(symlink).target(symlink % RANGE);
  }

  xattrs(node: number): Map<ByteString, Buffer> {
    return this.mayChange(node) ? new Map() : this.#attachedOf(node).xattrs(node % RANGE);
  }

  read(file: number, offset: number, into: Buffer): number {
    return this.#attachedOf(file).read(file % RANGE, offset, into);
  }

  declinesReadahead(file: number, offset: number, length: number): boolean {
    return this.#attachedOf(file).declinesReadahead?.(file % RANGE, offset, length) ?? false;
  }

  #rangeOf(node: number): number {
    return node === ROOT_NODE ? this.#top : node - (node % RANGE);
  }

  #partOf(node: number): FileSystem | Folder {
    const part = this.#parts.get(this.#rangeOf(node));
    if (!part) throw ESTALE;
    return part;
  }

  #attachedOf(node: number): FileSystem {
    const part = this.#partOf(node);
    if (part instanceof Folder) throw EINVAL;
    return part;
  }

  #add(folder: Folder, name: ByteString, part: FileSystem | Folder): number {
    this.#lastRange += RANGE;
    this.#parts.set(this.#lastRange, part);
    folder.children.set(name, this.#lastRange);
    folder.touch();
    return this.#lastRange;
  }

  /** Folders that this leaves empty go too. */
  #remove(folder: Folder, [name, ...rest]: ByteString[]): void {
    const range = folder.children.get(name) as number;
    const child = this.#parts.get(range);
    if (child instanceof Folder) {
      this.#remove(child, rest);
      if (child.children.size > 0) return;
    }
    this.#parts.delete(range);
    folder.children.delete(name);
    folder.touch();
  }
}

function namesOf(path: string): ByteString[] {
  return toByteString(path).split("/").filter(Boolean);
}
