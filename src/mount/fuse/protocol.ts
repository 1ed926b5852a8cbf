// The messages of <linux/fuse.h> that a read-only file system needs, under the kernel's names.
import { i32, i64, struct, u16, u32, u64 } from "../../native/struct.js";

export const MAJOR = 7;
export const MINOR = 31;

export const Opcode = {
  LOOKUP: 1,
  FORGET: 2,
  GETATTR: 3,
  READLINK: 5,
  OPEN: 14,
  READ: 15,
  STATFS: 17,
  RELEASE: 18,
  GETXATTR: 22,
  LISTXATTR: 23,
  INIT: 26,
  READDIR: 28,
  RELEASEDIR: 29,
  INTERRUPT: 36,
  DESTROY: 38,
  IOCTL: 39,
  BATCH_FORGET: 42,
  READDIRPLUS: 44,
} as const;

/** SETATTR, SYMLINK to LINK, WRITE, SETXATTR, REMOVEXATTR, CREATE, FALLOCATE, RENAME2, COPY_FILE_RANGE and TMPFILE. */
export const WRITING_OPCODES: ReadonlySet<number> = new Set([
  4, 6, 8, 9, 10, 11, 12, 13, 16, 21, 24, 35, 43, 45, 47, 51,
]);

export const InitFlag = {
  ASYNC_READ: 1 << 0,
  DO_READDIRPLUS: 1 << 13,
  ASYNC_DIO: 1 << 15,
  PARALLEL_DIROPS: 1 << 18,
  POSIX_ACL: 1 << 20,
  MAX_PAGES: 1 << 22,
  CACHE_SYMLINKS: 1 << 23,
} as const;

export const OpenFlag = { DIRECT_IO: 1 << 0, KEEP_CACHE: 1 << 1, NOFLUSH: 1 << 5 } as const;

/** `unique` is in two halves, as it must come back exact. */
export const InHeader = struct({
  len: u32,
  opcode: u32,
  uniqueLow: i32,
  uniqueHigh: i32,
  nodeid: u64,
  uid: u32,
  rest: 12,
});
export const OutHeader = struct({ len: u32, error: i32, uniqueLow: i32, uniqueHigh: i32 });

export const InitIn = struct({ major: u32, minor: u32, maxReadahead: u32, flags: u32 });
export const InitOut = struct({
  major: u32,
  minor: u32,
  maxReadahead: u32,
  flags: u32,
  maxBackground: u16,
  congestionThreshold: u16,
  maxWrite: u32,
  timeGran: u32,
  maxPages: u16,
  unused: 34,
});

export const Attr = struct({
  ino: u64,
  size: u64,
  blocks: u64,
  atime: i64,
  mtime: i64,
  ctime: i64,
  atimensec: u32,
  mtimensec: u32,
  ctimensec: u32,
  mode: u32,
  nlink: u32,
  uid: u32,
  gid: u32,
  rdev: u32,
  blksize: u32,
  flags: u32,
});

/** An `Attr` follows each of these two. */
export const EntryOut = struct({ nodeid: u64, generation: 8, entryValid: u64, attrValid: u64, nsecs: 8 });
export const AttrOut = struct({ attrValid: u64, nsecs: 8 });

export const OpenIn = struct({ flags: u32, openFlags: 4 });
export const OpenOut = struct({ fh: 8, openFlags: u32, padding: 4 });
export const ReadIn = struct({ fh: 8, offset: u64, size: u32, readFlags: 4, lockOwner: 8, flags: u32, padding: 4 });
/** Both `fuse_getxattr_in` and `fuse_getxattr_out`. */
export const XattrSize = struct({ size: u32, padding: 4 });
/** The name follows, padded to 8 bytes. */
export const Dirent = struct({ ino: u64, off: u64, namelen: u32, type: u32 });
export const StatfsOut = struct({
  blocks: u64,
  free: 16,
  files: u64,
  ffree: 8,
  bsize: u32,
  namelen: u32,
  frsize: u32,
  spare: 28,
});

export const NAME_MAX = 255;
/** No request that has to wait is longer: GETXATTR with the longest name. */
export const MAX_WAITING_REQUEST = InHeader.size + XattrSize.size + NAME_MAX + 1;
