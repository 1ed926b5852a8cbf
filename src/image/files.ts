// An open image's files by path, with no mount. Symlinks resolve inside the image, as under chroot.
import { Readable } from "node:stream";
import { LazuliError } from "../errors.js";
import { DIRENT_TYPES } from "../format/rafs/layout.js";
import type { Inode } from "../format/rafs/view.js";
import { resolvePath } from "../format/rafs/walk.js";
import { type Attributes, type ByteString, fromByteString, S_IFMT } from "../format/tree.js";
import { settle } from "./pending.js";
import type { Image } from "./types.js";

/** Text, or raw bytes for a name that is not UTF-8. */
export type Path = string | Buffer;

/** In the order of `DIRENT_TYPES`. */
const TYPES = ["file", "directory", "char", "block", "fifo", "socket", "symlink"] as const;
export type FileType = (typeof TYPES)[number];

export interface FileInfo extends Attributes {
  /** The last part of the path; `rawName` has its exact bytes. */
  name: string;
  rawName: Buffer;
  type: FileType;
  /** Names with the same number are hardlinks. */
  ino: number;
  nlink: number;
  target?: string;
  xattrs: Map<string, Buffer>;
}

const READ_BYTES = 1 << 20;

const typeOf = ({ mode }: Inode): FileType => TYPES[DIRENT_TYPES.indexOf(mode & S_IFMT) - 1];

function describe({ tree }: Image, inode: Inode, name: ByteString): FileInfo {
  const { nid: ino, mode, uid, gid, mtime, mtimeNsec, size, rdev, nlink } = inode;
  const type = typeOf(inode);
  return {
    ...{ name: fromByteString(name), rawName: Buffer.from(name, "latin1"), type },
    ...{ ino, mode, uid, gid, mtime, mtimeNsec, size, rdev, nlink },
    ...(type === "symlink" && { target: fromByteString(tree.target(inode)) }),
    xattrs: new Map([...tree.xattrs(inode)].map(([key, value]) => [fromByteString(key), Buffer.from(value)])),
  };
}

/** The whole bootstrap, for work on all of the tree. */
export async function readBootstrap({ devices: [device] }: Image): Promise<Buffer> {
  const bootstrap = Buffer.allocUnsafeSlow(device.size);
  await settle(() => device.read(0, bootstrap));
  return bootstrap;
}

/** The inode at `path`, which must be a `type` if one is given. */
export async function findInode(image: Image, path: Path, type?: FileType, follow = type !== "symlink") {
  const found = await settle(() => resolvePath(image.tree, Buffer.from(path).toString("latin1"), { follow }));
  if (!found) throw new LazuliError("NOT_FOUND", `the image has no ${path}`);
  if (type && typeOf(found.inode) !== type) {
    throw new LazuliError("USAGE", `${path} is a ${typeOf(found.inode)}, not a ${type}`);
  }
  return found;
}

/** What is at `path`. With `follow: false`, a symlink there is described itself. */
export async function statFile(image: Image, path: Path, { follow = true } = {}): Promise<FileInfo> {
  const found = await findInode(image, path, undefined, follow);
  return settle(() => describe(image, found.inode, found.path.slice(found.path.lastIndexOf("/") + 1) || "/"));
}

/** A directory's entries, in the order of their bytes and without `.` and `..`. */
export async function listFiles(image: Image, path: Path): Promise<FileInfo[]> {
  const { inode } = await findInode(image, path, "directory");
  const files: FileInfo[] = [];
  let position = 0;
  await settle(() => {
    for (const { name, nid, next } of image.tree.entries(inode, position)) {
      if (name !== "." && name !== "..") files.push(describe(image, image.tree.inode(nid), name));
      position = next;
    }
  });
  return files;
}

export async function readLink(image: Image, path: Path): Promise<string> {
  const { inode } = await findInode(image, path, "symlink");
  return fromByteString(await settle(() => image.tree.target(inode)));
}

export interface ReadOptions {
  /** Default: 0. */
  offset?: number;
  /** Default: up to the file's end. */
  length?: number;
}

/** The verified bytes of `file`, in buffers that the caller owns. */
async function* readInode(image: Image, file: Inode, options: ReadOptions = {}): AsyncGenerator<Buffer> {
  const { offset = 0, length = file.size } = options;
  if (!(Number.isInteger(offset) && offset >= 0 && length >= 0)) {
    throw new LazuliError("USAGE", `${offset} and ${length} are not an offset and a length`);
  }
  for (let at = offset, end = Math.min(file.size, offset + length); at < end; at += READ_BYTES) {
    const bytes = Buffer.allocUnsafe(Math.min(READ_BYTES, end - at));
    await settle(() => image.readFile(file, at, bytes));
    yield bytes;
  }
}

async function* readPath(image: Image, path: Path, options?: ReadOptions): AsyncGenerator<Buffer> {
  yield* readInode(image, (await findInode(image, path, "file")).inode, options);
}

export function streamFile(image: Image, path: Path, options?: ReadOptions): Readable {
  return Readable.from(readPath(image, path, options), { objectMode: false });
}

export async function readFile(image: Image, path: Path, options?: ReadOptions): Promise<Buffer> {
  return Buffer.concat(await streamFile(image, path, options).toArray());
}
