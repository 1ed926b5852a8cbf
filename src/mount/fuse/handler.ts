// The FUSE protocol, for any transport and any `FileSystem`.
//
// The tree never changes, so the kernel is told to keep names, misses, attributes, symlinks, listings and data for ever,
// and OPEN and OPENDIR are answered ENOSYS, after which it opens files by itself. No request leaves state behind:
// another process can answer the next one.
import { describeError } from "../../errors.js";
import type { Inode } from "../../format/rafs/view.js";
import { type ByteString, PAGE } from "../../format/tree.js";
import { Pending } from "../../image/pending.js";
import { type Log, silent } from "../../log.js";
import { alignUp } from "../../native/struct.js";
import type { FuseHandler, Reply } from "../types.js";
import {
  EINVAL,
  EIO,
  ENAMETOOLONG,
  ENODATA,
  ENOSYS,
  ENOTTY,
  EPROTO,
  ERANGE,
  EROFS,
  Errno,
  type FileSystem,
} from "./file-system.js";
import {
  Attr,
  AttrOut,
  Dirent,
  EntryOut,
  InHeader,
  InitFlag,
  InitIn,
  InitOut,
  MAJOR,
  MAX_WAITING_REQUEST,
  MINOR,
  NAME_MAX,
  Opcode,
  OpenFlag,
  OpenIn,
  OpenOut,
  OutHeader,
  ReadIn,
  StatfsOut,
  WRITING_OPCODES,
  XattrSize,
} from "./protocol.js";

export interface HandlerOptions {
  log?: Log | undefined;
  /** The most bytes that the kernel may read ahead. Default: as many as it offers. */
  readahead?: number | undefined;
  /** Default true. Without it, each name that a program uses is looked up by itself. */
  readdirPlus?: boolean | undefined;
}

const FOREVER = 2 ** 31 - 1;
const MAX_PAGES = 256;
/** `MAX_PAGES` of the largest page size. Only the part that gets used takes memory. */
const MAX_BODY = MAX_PAGES * 65536;
const XATTR_MAX = 65536;
/** Misses must never fill the kernel's background queue, or hits would wait behind them. */
const MAX_BACKGROUND = 4096;
/** O_DIRECT of x64 and of arm64. On the other, each is O_DIRECTORY, which no file that is read has. */
const O_DIRECT = 0o40000 | 0o200000;
/** A read of one page is never readahead alone. Other processors than x64 have pages of up to 64 KiB. */
const LARGEST_PAGE = process.arch === "x64" ? PAGE : 65536;
const LOG_INTERVAL_MS = 5000;
const ARGS = InHeader.size;
const BODY = OutHeader.size;
const ENTRY_SIZE = EntryOut.size + Attr.size;

/** Every answer of every handler is built here, and is sent before the next is begun. */
const out = Buffer.allocUnsafeSlow(BODY + MAX_BODY);
const fields = new DataView(out.buffer, out.byteOffset, out.length);
const NO_ANSWER: Buffer[] = [];

/** Views of `out` for a body of one size. Those of common sizes are kept, so that a hit allocates nothing. */
const views = new Map<number, { body: Buffer; answer: Buffer[] }>();

function viewsOf(size: number) {
  let found = views.get(size);
  if (!found) {
    found = { body: out.subarray(BODY, BODY + size), answer: [out.subarray(0, BODY + size)] };
    if (size <= ENTRY_SIZE || size % PAGE === 0) views.set(size, found);
  }
  return found;
}

export function fuseHandler(fs: FileSystem, options: HandlerOptions = {}): FuseHandler {
  const report = failureReporter(options.log ?? silent);

  function finish(request: Buffer, reply: Reply, result: number | Errno): true {
    const size = typeof result === "number" ? result : 0;
    fields.setUint32(OutHeader.offsets.len, BODY + size, true);
    fields.setInt32(OutHeader.offsets.error, typeof result === "number" ? 0 : -result.errno, true);
    fields.setInt32(OutHeader.offsets.uniqueLow, request.readInt32LE(InHeader.offsets.uniqueLow), true);
    fields.setInt32(OutHeader.offsets.uniqueHigh, request.readInt32LE(InHeader.offsets.uniqueHigh), true);
    reply(viewsOf(size).answer);
    return true;
  }

  function attempt(request: Buffer, reply: Reply, first: boolean): boolean {
    let result: number | Errno;
    try {
      result = first && declinesReadahead(fs, request) ? EIO : answer(fs, request, options);
    } catch (thrown) {
      if (!(thrown instanceof Pending))
        return finish(request, reply, thrown instanceof Errno ? thrown : report(thrown));
      const kept = first ? Buffer.from(request.subarray(0, MAX_WAITING_REQUEST)) : request;
      thrown.ready.then(
        () => attempt(kept, reply, false),
        (error) => finish(kept, reply, report(error)),
      );
      return false;
    }
    return finish(request, reply, result);
  }

  return {
    handle(request, reply) {
      if (request.length >= ARGS && takesAnswer(request.readUInt32LE(InHeader.offsets.opcode))) {
        return attempt(request, reply, true);
      }
      reply(NO_ANSWER);
      return true;
    },
  };
}

/** An interrupted read is not given up: any signal sends INTERRUPT, and a failed page fault is SIGBUS. */
function takesAnswer(opcode: number): boolean {
  return opcode !== Opcode.FORGET && opcode !== Opcode.BATCH_FORGET && opcode !== Opcode.INTERRUPT;
}

/** Logs the cause of an EIO, at most once in a while, with the count of those left out. */
function failureReporter(log: Log): (error: unknown) => Errno {
  let next = 0;
  let failures = 0;
  return (error) => {
    // The image was closed, after its unmount, while some readahead still waited.
    if (error instanceof Error && error.name === "AbortError") return EIO;
    failures++;
    if (performance.now() >= next) {
      log("error", "a read failed with EIO", { cause: describeError(error), failures });
      next = performance.now() + LOG_INTERVAL_MS;
      failures = 0;
    }
    return EIO;
  };
}

function readU64(request: Buffer, at: number): number {
  return request.readUInt32LE(at) + request.readUInt32LE(at + 4) * 2 ** 32;
}

function writeU64(at: number, value: number): void {
  fields.setUint32(at, value >>> 0, true);
  fields.setInt32(at + 4, Math.floor(value / 2 ** 32), true);
}

function declinesReadahead(fs: FileSystem, request: Buffer): boolean {
  if (request.readUInt32LE(InHeader.offsets.opcode) !== Opcode.READ || request.length < ARGS + ReadIn.size)
    return false;
  const size = request.readUInt32LE(ARGS + ReadIn.offsets.size);
  if (size <= LARGEST_PAGE || size > MAX_BODY || request.readUInt32LE(ARGS + ReadIn.offsets.flags) & O_DIRECT)
    return false;
  const offset = readU64(request, ARGS + ReadIn.offsets.offset);
  return fs.declinesReadahead?.(readU64(request, InHeader.offsets.nodeid), offset, size) ?? false;
}

/** Writes the body of the answer to `out`, and returns its size. */
function answer(fs: FileSystem, request: Buffer, options: HandlerOptions): number | Errno {
  const opcode = request.readUInt32LE(InHeader.offsets.opcode);
  const node = readU64(request, InHeader.offsets.nodeid);
  switch (opcode) {
    case Opcode.READ:
    case Opcode.READDIR:
    case Opcode.READDIRPLUS: {
      need(request, ReadIn.size);
      const offset = readU64(request, ARGS + ReadIn.offsets.offset);
      const size = request.readUInt32LE(ARGS + ReadIn.offsets.size);
      if (size > MAX_BODY) return EINVAL;
      if (opcode === Opcode.READ) return fs.read(node, offset, viewsOf(size).body);
      return writeListing(fs, node, offset, size, opcode === Opcode.READDIRPLUS);
    }
    case Opcode.LOOKUP:
      return writeEntry(fs, BODY, node, fs.lookup(node, nameAt(request, ARGS, ENAMETOOLONG)));
    case Opcode.GETATTR:
      out.fill(0, BODY, BODY + AttrOut.size);
      writeU64(BODY + AttrOut.offsets.attrValid, lifetime(fs, node));
      writeAttr(BODY + AttrOut.size, fs.attributes(node));
      return AttrOut.size + Attr.size;
    case Opcode.READLINK:
      return out.write(fs.target(node), BODY, "latin1");
    case Opcode.GETXATTR: {
      const name = nameAt(request, ARGS + XattrSize.size, ERANGE);
      const value = fs.xattrs(node).get(name);
      return value ? writeXattr(request, value) : ENODATA;
    }
    case Opcode.LISTXATTR: {
      need(request, XattrSize.size);
      const root = request.readUInt32LE(InHeader.offsets.uid) === 0;
      const names = [...fs.xattrs(node).keys()].filter((name) => root || !name.startsWith("trusted."));
      return writeXattr(request, Buffer.from(names.map((name) => `${name}\0`).join(""), "latin1"));
    }
    case Opcode.OPEN:
      need(request, OpenIn.size);
      if (OpenIn.read(request, ARGS).flags & 3) return EROFS;
      if (!fs.directIo) return ENOSYS;
      return OpenOut.encode({ openFlags: OpenFlag.DIRECT_IO | OpenFlag.KEEP_CACHE | OpenFlag.NOFLUSH }).copy(out, BODY);
    case Opcode.STATFS: {
      const { bytes, names } = fs.usage;
      const usage = { blocks: Math.ceil(bytes / PAGE), files: names, bsize: PAGE, frsize: PAGE, namelen: NAME_MAX };
      return StatfsOut.encode(usage).copy(out, BODY);
    }
    case Opcode.INIT:
      return writeInit(request, options);
    case Opcode.RELEASE:
    case Opcode.RELEASEDIR:
    case Opcode.DESTROY:
      return 0;
    case Opcode.IOCTL:
      return ENOTTY;
    default:
      return WRITING_OPCODES.has(opcode) ? EROFS : ENOSYS;
  }
}

function need(request: Buffer, argumentBytes: number): void {
  if (request.length < ARGS + argumentBytes) throw EINVAL;
}

function nameAt(request: Buffer, at: number, tooLong: Errno): ByteString {
  const end = request.indexOf(0, at);
  if (end <= at) throw EINVAL;
  if (end - at > NAME_MAX) throw tooLong;
  return request.toString("latin1", at, end);
}

function writeInit(request: Buffer, { readahead = Number.POSITIVE_INFINITY, readdirPlus = true }: HandlerOptions) {
  need(request, InitIn.size);
  const offer = InitIn.read(request, ARGS);
  // Before 7.29 (Linux 5.1) the kernel cannot open a directory by itself.
  if (offer.major !== MAJOR || offer.minor < 29) return EPROTO;
  const wanted = Object.values(InitFlag).reduce((all: number, flag) => all | flag, 0);
  return InitOut.encode({
    major: MAJOR,
    minor: MINOR,
    maxReadahead: Math.min(offer.maxReadahead, readahead),
    flags: offer.flags & wanted & ~(readdirPlus ? 0 : InitFlag.DO_READDIRPLUS),
    maxBackground: MAX_BACKGROUND,
    congestionThreshold: MAX_BACKGROUND,
    maxWrite: PAGE,
    timeGran: 1,
    maxPages: MAX_PAGES,
  }).copy(out, BODY);
}

function writeAttr(at: number, inode: Inode): void {
  const to = Attr.offsets;
  writeU64(at + to.ino, inode.nid);
  writeU64(at + to.size, inode.size);
  writeU64(at + to.blocks, alignUp(inode.size, PAGE) / 512);
  for (let time = 0; time < 3; time++) {
    writeU64(at + to.atime + 8 * time, inode.mtime);
    fields.setUint32(at + to.atimensec + 4 * time, inode.mtimeNsec, true);
  }
  fields.setUint32(at + to.mode, inode.mode, true);
  fields.setUint32(at + to.nlink, inode.nlink, true);
  fields.setUint32(at + to.uid, inode.uid, true);
  fields.setUint32(at + to.gid, inode.gid, true);
  fields.setUint32(at + to.rdev, inode.rdev, true);
  fields.setUint32(at + to.blksize, PAGE, true);
  fields.setUint32(at + to.flags, 0, true);
}

/** For how many seconds the kernel may keep the attributes of `node`, and the names in it. */
function lifetime(fs: FileSystem, node: number): number {
  return fs.mayChange?.(node) ? 0 : FOREVER;
}

/** Without a `node`, the entry is a miss that the kernel remembers. */
function writeEntry(fs: FileSystem, at: number, directory: number, node: number | undefined): number {
  for (let word = 0; word < (node ? EntryOut.size : ENTRY_SIZE); word += 8) fields.setFloat64(at + word, 0);
  writeU64(at + EntryOut.offsets.entryValid, lifetime(fs, directory));
  if (node) {
    writeU64(at + EntryOut.offsets.nodeid, node);
    writeU64(at + EntryOut.offsets.attrValid, lifetime(fs, node));
    writeAttr(at + EntryOut.size, fs.attributes(node));
  }
  return ENTRY_SIZE;
}

function writeListing(fs: FileSystem, directory: number, from: number, size: number, plus: boolean): number {
  let at = BODY;
  for (const { name, nid, type, next } of fs.entries(directory, from)) {
    const end = at + (plus ? ENTRY_SIZE : 0) + alignUp(Dirent.size + name.length, 8);
    if (end > BODY + size) {
      // An empty answer would say that the directory ends here.
      if (at === BODY) throw EINVAL;
      break;
    }
    if (plus) at += writeEntry(fs, at, directory, name === "." || name === ".." ? undefined : fs.nodeOf(nid));
    fields.setFloat64(end - 8, 0);
    writeU64(at + Dirent.offsets.ino, nid);
    writeU64(at + Dirent.offsets.off, next);
    fields.setUint32(at + Dirent.offsets.namelen, name.length, true);
    fields.setUint32(at + Dirent.offsets.type, type >> 12, true);
    for (let i = 0; i < name.length; i++) out[at + Dirent.size + i] = name.charCodeAt(i);
    at = end;
  }
  return at - BODY;
}

/** A request with no room asks for the size. */
function writeXattr(request: Buffer, value: Buffer): number | Errno {
  const room = Math.min(XattrSize.read(request, ARGS).size, XATTR_MAX);
  if (room === 0) return XattrSize.encode({ size: value.length }).copy(out, BODY);
  return value.length > room ? ERANGE : value.copy(out, BODY);
}
