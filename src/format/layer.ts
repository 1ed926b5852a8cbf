// Builds one layer's tree from its entries, as containerd unpacks them into an empty directory.
import { LazuliError } from "../errors.js";
import { checkLimit } from "./limits.js";
import { findNode, follow, pathNames } from "./paths.js";
import { xattrAreaSize } from "./rafs/inode-data.js";
import { MAX_NAME_BYTES, MAX_TARGET_BYTES, xattrPrefix } from "./rafs/layout.js";
import type { Entry } from "./tar/reader.js";
import { type ByteString, fromByteString, type Node, S_IFDIR, S_IFLNK, S_IFMT, S_IFREG } from "./tree.js";

/** In a layer's tree, whiteouts and opaque markers are empty files with these names. */
export const WHITEOUT_PREFIX = ".wh.";
export const OPAQUE_MARKER = ".wh..wh..opq";

/** Two things in a layer mean something only once the layers below it are known. */
export interface LayerNode extends Node {
  /** A directory with no entry of its own. It takes the attributes that it has below. */
  implied?: boolean;
  /** Another name for the file that has this path below. */
  link?: ByteString;
}

/** Go's latest time; containerd turns any time outside its range into 0. */
const MAX_MTIME = 2 ** 63 / 1e9;

function makeNode(mode: number): LayerNode {
  return { mode, uid: 0, gid: 0, mtime: 0, mtimeNsec: 0, size: 0, rdev: 0 };
}

export function impliedDirectory(): LayerNode {
  return { ...makeNode(S_IFDIR | 0o755), children: new Map(), implied: true };
}

function refuse(entry: Entry, problem: string): never {
  throw new LazuliError("MALFORMED", `"${fromByteString(entry.path.slice(0, 300))}" ${problem}`);
}

function checkName(entry: Entry, name: ByteString): void {
  if (name.length > MAX_NAME_BYTES) refuse(entry, `has a name of over ${MAX_NAME_BYTES} bytes`);
  if (name.includes("\0")) refuse(entry, "has a NUL in its name");
}

/** `trusted.` attributes would steer the overlay above us, and Linux has `user.` ones on files and directories only. */
function keepsXattr(name: ByteString, type: number): boolean {
  if (name.startsWith("user.") && type !== S_IFREG && type !== S_IFDIR) return false;
  return xattrPrefix(name) >= 0 && !name.startsWith("trusted.") && !name.includes("\0");
}

function setAttributes(node: LayerNode, entry: Entry): void {
  const type = node.mode & S_IFMT;
  if (Math.min(entry.uid, entry.gid) < 0 || Math.max(entry.uid, entry.gid) >= 2 ** 32) {
    refuse(entry, "has an owner that does not fit in 32 bits");
  }
  node.mode = type | (type === S_IFLNK ? 0o777 : entry.mode & 0o7777);
  node.uid = entry.uid;
  node.gid = entry.gid;
  const inRange = entry.mtime >= 0 && entry.mtime < MAX_MTIME;
  node.mtime = inRange ? entry.mtime : 0;
  node.mtimeNsec = inRange ? entry.mtimeNsec : 0;
  for (const [name, value] of entry.xattrs ?? []) {
    if (keepsXattr(name, type)) node.xattrs = (node.xattrs ?? new Map()).set(name, value);
  }
  // Refused here, where the layer can be named, rather than when the bootstrap is written.
  xattrAreaSize(node.xattrs);
}

export class LayerBuilder {
  readonly root = impliedDirectory();
  #entries = 0;
  #heldBytes = 0;

  /** Adds `entry`. For a regular file it returns the node, whose empty `chunks` the caller fills. */
  add(entry: Entry): Node | undefined {
    this.#count();
    this.#hold(entry);
    const names = pathNames(entry.path);
    const name = names.pop();
    if (name === undefined) {
      // The root's owner and mode are the host's to choose. Only its time is taken.
      setAttributes(this.root, { ...entry, mode: 0o755, uid: 0, gid: 0, xattrs: undefined });
      this.root.implied = false;
      return undefined;
    }
    checkName(entry, name);
    const siblings = this.#directory(entry, names);
    if (name.startsWith(WHITEOUT_PREFIX)) {
      siblings.set(name, { ...makeNode(S_IFREG), chunks: [] });
      return undefined;
    }
    // A whiteout is a file in containerd's directory, so an entry of that name replaces it.
    siblings.delete(WHITEOUT_PREFIX + name);
    const node = entry.link === undefined ? this.#node(entry, siblings.get(name)) : this.#linked(entry, entry.link);
    if (node.link === undefined) setAttributes(node, entry);
    siblings.set(name, node);
    return entry.link === undefined && node.chunks ? node : undefined;
  }

  #count(): void {
    checkLimit("entries", ++this.#entries, "entries in a layer");
  }

  /** The tree keeps these in memory, and a small layer can inflate to any amount of them. */
  #hold({ path, link = "", target = "", xattrs }: Entry): void {
    this.#heldBytes += path.length + link.length + target.length;
    for (const [name, value] of xattrs ?? []) this.#heldBytes += name.length + value.length;
    checkLimit("metadataBytes", this.#heldBytes, "bytes of paths and extended attributes in a layer");
  }

  #directory(entry: Entry, names: ByteString[]): Map<ByteString, LayerNode> {
    const missing = (siblings: Map<ByteString, Node>, name: ByteString) => {
      checkName(entry, name);
      this.#count();
      const directory = impliedDirectory();
      siblings.set(name, directory);
      return directory;
    };
    return (
      follow(this.root, names, { missing })?.children ?? refuse(entry, "lies under something that is no directory")
    );
  }

  #node(entry: Entry, existing: LayerNode | undefined): LayerNode {
    const type = entry.mode & S_IFMT;
    if (type === S_IFDIR) return Object.assign(existing?.children ? existing : impliedDirectory(), { implied: false });
    const node = makeNode(type);
    if (type === S_IFREG) {
      node.size = entry.size;
      node.chunks = [];
    } else if (type === S_IFLNK) {
      const { target = "" } = entry;
      if (target === "" || target.length > MAX_TARGET_BYTES || target.includes("\0")) {
        refuse(entry, "is a symlink to something that Linux cannot name");
      }
      node.size = target.length;
      node.target = target;
    } else node.rdev = entry.rdev;
    return node;
  }

  #linked(entry: Entry, path: ByteString): LayerNode {
    const node: LayerNode = findNode(this.root, path) ?? { ...makeNode(S_IFREG), link: path };
    return node.children ? refuse(entry, "is a hardlink to a directory") : node;
  }
}
