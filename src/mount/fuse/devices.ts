// An image's devices as the files `0`, `1`, ... of one directory, for the kernel's EROFS to read.
import type { Inode } from "../../format/rafs/view.js";
import { S_IFDIR, S_IFREG } from "../../format/tree.js";
import type { ImageDevice } from "../../image/types.js";
import { EINVAL, ENOENT, type FileSystem, ROOT_NODE } from "./file-system.js";

const FIRST_DEVICE = ROOT_NODE + 1;

export function deviceFileSystem(devices: readonly ImageDevice[]): FileSystem {
  const names = devices.map((_, index) => String(index));

  function device(node: number): ImageDevice {
    const found = devices[node - FIRST_DEVICE];
    if (!found) throw ENOENT;
    return found;
  }

  return {
    usage: { bytes: 0, names: names.length },
    directIo: true,
    attributes(node): Inode {
      const [mode, size] = node === ROOT_NODE ? [S_IFDIR | 0o500, 0] : [S_IFREG | 0o400, device(node).size];
      return { nid: node, nlink: 1, mode, size, uid: 0, gid: 0, mtime: 0, mtimeNsec: 0, rdev: 0 };
    },
    lookup: (_, name) => (names.includes(name) ? FIRST_DEVICE + Number(name) : undefined),
    entries: (_, from) =>
      names.map((name, i) => ({ name, nid: FIRST_DEVICE + i, type: S_IFREG, next: i + 1 })).slice(from),
    nodeOf: (nid) => nid,
    target() {
      throw EINVAL;
    },
    xattrs: () => new Map(),
    read(node, offset, into) {
      const source = device(node);
      const length = Math.min(into.length, source.size - offset);
      if (length <= 0) return 0;
      source.read(offset, length === into.length ? into : into.subarray(0, length));
      return length;
    },
  };
}
