// An image's tree as a FUSE file system.
import type { Inode } from "../../format/rafs/view.js";
import { type ByteString, PAGE, S_IFDIR, S_IFLNK, S_IFMT, S_IFREG } from "../../format/tree.js";
import type { Image } from "../../image/types.js";
import type { FuseHandler } from "../types.js";
import { EINVAL, ENOENT, ENOTDIR, type FileSystem, ROOT_NODE } from "./file-system.js";
import { fuseHandler, type HandlerOptions } from "./handler.js";

/** Told of what the kernel asks for, once it can be answered. The kernel asks for most things only once. */
export interface Observer {
  /** `nid` is absent for a miss. */
  lookup(directory: Inode, name: ByteString, nid: number | undefined): void;
  readdir(directory: Inode): void;
  readlink(symlink: Inode): void;
  read(file: Inode, offset: number, length: number): void;
}

export interface ImageOptions {
  observer?: Observer | undefined;
  /** Another process served this mount before, and may have declined any readahead already. */
  resumed?: boolean | undefined;
}

/** FUSE reserves the nodes 0 and 1, which are valid nids. */
const FIRST_NODE = 2;
/** Bounds what a hostile peer can make us remember: 1 GiB of declined readahead. */
const MAX_DECLINED_PAGES = 2 ** 18;

export function imageFileSystem(image: Image, { observer, resumed }: ImageOptions = {}): FileSystem {
  const { tree } = image;
  const declined = new Set<string>();
  const nodeOf = (nid: number) => (nid === tree.rootNid ? ROOT_NODE : nid + FIRST_NODE);
  // Requests for one file come in runs.
  let latestNode = 0;
  let latest: Inode | undefined;

  function attributes(node: number): Inode {
    if (node === latestNode && latest) return latest;
    if (node < ROOT_NODE || node >= 2 ** 40) throw ENOENT;
    latest = tree.inode(node === ROOT_NODE ? tree.rootNid : node - FIRST_NODE);
    latestNode = node;
    return latest;
  }

  function ofType(node: number, type: number): Inode {
    const inode = attributes(node);
    if ((inode.mode & S_IFMT) !== type) throw type === S_IFDIR ? ENOTDIR : EINVAL;
    return inode;
  }

  return {
    get usage() {
      return { bytes: image.devices.reduce((sum, { size }) => sum + size, 0), names: tree.names };
    },
    attributes,
    nodeOf,
    lookup(node, name) {
      const directory = ofType(node, S_IFDIR);
      const nid = tree.lookup(directory, name);
      observer?.lookup(directory, name, nid);
      return nid === undefined ? nid : nodeOf(nid);
    },
    entries(node, from) {
      const directory = ofType(node, S_IFDIR);
      observer?.readdir(directory);
      return tree.entries(directory, from);
    },
    target(node) {
      const symlink = ofType(node, S_IFLNK);
      const target = tree.target(symlink);
      observer?.readlink(symlink);
      return target;
    },
    xattrs: (node) => tree.xattrs(attributes(node)),
    read(node, offset, into) {
      const file = ofType(node, S_IFREG);
      if (offset >= file.size) return 0;
      const length = image.readFile(file, offset, into);
      observer?.read(file, offset, length);
      return length;
    },
    // The kernel ignores a failed readahead, then asks again for what it needs. That second request must be served,
    // whatever its size, so no page is declined twice.
    declinesReadahead(node, offset, length) {
      if (resumed || !image.replay) {
        if (declined.size > 0) declined.clear();
        return false;
      }
      const file = ofType(node, S_IFREG);
      if (offset >= file.size || declined.size > MAX_DECLINED_PAGES) return false;
      const first = Math.floor(offset / PAGE);
      const pages = Array.from({ length: Math.ceil(length / PAGE) }, (_, i) => `${node}:${first + i}`);
      if (pages.some((page) => declined.has(page)) || !image.straddlesPack(file, offset, length)) return false;
      for (const page of pages) declined.add(page);
      return true;
    },
  };
}

/** Serves the tree of `image`. To record a run, give an `observer`, `readahead: 0` and `readdirPlus: false`. */
export function imageHandler(image: Image, options: HandlerOptions & ImageOptions = {}): FuseHandler {
  return fuseHandler(imageFileSystem(image, options), options);
}
