// Going through a tree: every name in order, or one path.
import { LazuliError } from "../../errors.js";
import { checkLimit } from "../limits.js";
import { type ByteString, fromByteString, S_IFDIR, S_IFLNK, S_IFMT } from "../tree.js";
import type { DirectoryEntry, Inode, TreeView } from "./view.js";

export interface Visit {
  /** The visit of the directory that holds this name; absent where the walk began. */
  readonly up: Visit | undefined;
  /** That directory's nid, or where the walk began, the inode's own. */
  readonly parent: number;
  /** Empty where the walk began. */
  readonly name: ByteString;
  readonly inode: Inode;
  readonly depth: number;
  /** False for the later names of a hardlinked inode. Work on an inode's content belongs to its first name. */
  readonly first: boolean;
}

/** The path of a visit from where its walk began, which is "/". */
export function pathOf(visit: Visit): ByteString {
  let path = "";
  for (let at = visit; at.up; at = at.up) path = `/${at.name}${path}`;
  return path || "/";
}

/** A bit for each nid. */
class NidSet {
  #bits = Buffer.alloc(1024);

  /** Returns whether `nid` is new. */
  add(nid: number): boolean {
    const at = nid >>> 3;
    const bit = 1 << (nid & 7);
    if (at >= this.#bits.length) this.#bits = Buffer.concat([this.#bits], 2 * at);
    const isNew = (this.#bits[at] & bit) === 0;
    this.#bits[at] |= bit;
    return isNew;
  }
}

/**
 * Visits `start` and every name below it, depth-first in stored order, and throws at the first defect. All blocks of
 * the tree must be at hand. Inodes may not share bytes, so the work is linear in the size of the bootstrap.
 * Chunk indexes are checked when `ranges` reads them.
 */
export function* walkTree(tree: TreeView, start: Inode = tree.inode(tree.rootNid)): Generator<Visit, void> {
  const seen = new NidSet();
  const open: { visit: Visit; entries: Iterator<DirectoryEntry>; previous: ByteString }[] = [];
  let names = 0;
  let claimed = 0;
  let reach = 0;
  const defect = (visit: Visit, what: string) =>
    new LazuliError("MALFORMED", `bootstrap: ${fromByteString(pathOf(visit))} ${what}`);

  function enter(up: Visit | undefined, name: ByteString, inode: Inode): Visit {
    const visit = { up, parent: (up?.inode ?? inode).nid, name, inode, depth: open.length, first: seen.add(inode.nid) };
    checkLimit("entries", ++names, "entries in the image");
    checkLimit("pathDepth", visit.depth, "levels of directories");
    if (visit.first) {
      const { bytes, end } = tree.audit(inode);
      claimed += bytes;
      reach = Math.max(reach, end);
      if (claimed > reach) throw defect(visit, "shares its metadata with another inode");
    }
    if ((inode.mode & S_IFMT) === S_IFDIR) {
      if (!visit.first) throw defect(visit, "is a directory with a second name, or part of a cycle");
      open.push({ visit, entries: tree.entries(inode)[Symbol.iterator](), previous: "" });
    }
    return visit;
  }

  yield enter(undefined, "", start);
  while (open.length > 0) {
    const directory = open[open.length - 1];
    const { done, value: entry } = directory.entries.next();
    if (done) {
      open.pop();
      continue;
    }
    if (entry.name <= directory.previous) throw defect(directory.visit, "lists a name twice or out of order");
    directory.previous = entry.name;
    if (entry.name === "." || entry.name === "..") continue;
    const visit = enter(directory.visit, entry.name, tree.inode(entry.nid));
    if ((visit.inode.mode & S_IFMT) !== entry.type) throw defect(visit, "is listed with another type than it has");
    yield visit;
  }
}

/** As in Linux. */
const MAX_SYMLINKS = 40;

export interface ResolveOptions {
  /** Follow a symlink in the last place too. Default: true. */
  follow?: boolean;
  /** Called with each directory and symlink on the way. */
  onStep?: (inode: Inode) => void;
}

/**
 * The inode at `path` and its path free of symlinks, or nothing if there is none or the links loop. Symlinks resolve
 * as under chroot, never leaving the image.
 */
export function resolvePath(
  tree: TreeView,
  path: ByteString,
  { follow = true, onStep }: ResolveOptions = {},
): { inode: Inode; path: ByteString } | undefined {
  const trail = [{ inode: tree.inode(tree.rootNid), path: "" }];
  const rest = path.split("/").reverse();
  let symlinks = 0;
  for (let name = rest.pop(); name !== undefined; name = rest.pop()) {
    const here = trail[trail.length - 1];
    if ((here.inode.mode & S_IFMT) !== S_IFDIR) return undefined;
    if (name === ".." && trail.length > 1) trail.pop();
    if (name === "" || name === "." || name === "..") continue;
    onStep?.(here.inode);
    const nid = tree.lookup(here.inode, name);
    if (nid === undefined) return undefined;
    const inode = tree.inode(nid);
    if ((inode.mode & S_IFMT) === S_IFLNK && (follow || rest.length > 0)) {
      if (++symlinks > MAX_SYMLINKS) return undefined;
      onStep?.(inode);
      const target = tree.target(inode);
      if (target.startsWith("/")) trail.length = 1;
      rest.push(...target.split("/").reverse());
    } else {
      trail.push({ inode, path: `${here.path}/${name}` });
    }
  }
  const found = trail[trail.length - 1];
  return { inode: found.inode, path: found.path || "/" };
}
