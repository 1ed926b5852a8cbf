// Mounts and loop devices. Calls that may wait for a FUSE server run off the main thread.
import { closeSync, fstatSync, openSync } from "node:fs";
import { open } from "node:fs/promises";
import { hasCode, LazuliError } from "../errors.js";
import { struct, u32, u64 } from "./struct.js";
import { checked, libc, O_CLOEXEC, O_NONBLOCK, offThread } from "./syscalls.js";

/** The same bits serve `mount(2)` and `fsmount(2)`. */
export const MountFlag = { RDONLY: 1, NOSUID: 2, NODEV: 4 } as const;

const AT_FDCWD = -100;
const CLOEXEC = 1;
const Syscall = { move_mount: 429, fsopen: 430, fsconfig: 431, fsmount: 432, openat2: 437 };
const Fsconfig = { SET_FLAG: 0, SET_STRING: 1, CMD_CREATE: 6 };

const mountCall = libc("int mount(const char *, const char *, const char *, unsigned long, const char *)");
const umount2 = libc("int umount2(const char *, int)");
const ioctl = libc("int ioctl(int, unsigned long, void *)");
const fadvise = libc("int posix_fadvise(int, int64_t, int64_t, int)");
// C libraries have named the calls below only since 2022.
const fsopen = libc("long syscall(long, const char *, long)");
const fsconfig = libc("long syscall(long, long, long, const char *, const char *, long)");
const fsmount = libc("long syscall(long, long, long, long)");
const openat2 = libc("long syscall(long, long, const char *, const void *, size_t)");
const moveMount = libc("long syscall(long, long, const char *, long, const char *, long)");

export async function mount(source: string, path: string, type: string, flags: number, options: string): Promise<void> {
  await offThread("mount", mountCall, source, path, type, flags, options);
}

/** Takes the mount at `path` out of the tree. It ends when its last file is closed. */
export async function detach(path: string): Promise<void> {
  const [MNT_DETACH, UMOUNT_NOFOLLOW] = [2, 8];
  await offThread("umount", umount2, path, MNT_DETACH | UMOUNT_NOFOLLOW);
}

/** A mount option, with its value unless it is a flag. */
export type MountOption = readonly [key: string, value?: string | number];

/**
 * Makes a mount that is attached nowhere, and returns a descriptor of its root. Closing that ends the mount, once
 * nothing else uses it. Of `optional`, what this kernel does not know is left out.
 */
export async function createMount(
  type: string,
  flags: number,
  options: readonly MountOption[],
  optional: readonly MountOption[] = [],
): Promise<number> {
  const context = checked(`fsopen ${type}`, fsopen()(Syscall.fsopen, type, CLOEXEC));
  const set = ([key, value]: MountOption): number =>
    value === undefined
      ? fsconfig()(Syscall.fsconfig, context, Fsconfig.SET_FLAG, key, null, 0)
      : fsconfig()(Syscall.fsconfig, context, Fsconfig.SET_STRING, key, String(value), 0);
  try {
    for (const option of options) checked(`the ${type} option ${option[0]}`, set(option));
    for (const option of optional) set(option);
    await offThread(`mount ${type}`, fsconfig, Syscall.fsconfig, context, Fsconfig.CMD_CREATE, null, null, 0);
    return checked("fsmount", fsmount()(Syscall.fsmount, context, CLOEXEC, flags));
  } finally {
    closeSync(context);
  }
}

/** Whether the kernel lets this process make a file system of `type`, loading its module if need be. */
export function hasFileSystem(type: string): boolean {
  const context = fsopen()(Syscall.fsopen, type, CLOEXEC);
  if (context >= 0) closeSync(context);
  return context >= 0;
}

const OpenHow = struct({ flags: u64, mode: 8, resolve: u64 });

/** Opens `path` for reading as if `root` were `/`: no symlink leads out of it, and a FIFO does not block. */
export async function openInRoot(root: string, path: string, flags = O_NONBLOCK): Promise<number> {
  const [NO_MAGICLINKS, IN_ROOT] = [0x2, 0x10];
  const how = OpenHow.encode({ flags: O_CLOEXEC | flags, resolve: NO_MAGICLINKS | IN_ROOT });
  const folder = await open(root);
  try {
    for (let tries = 1; ; tries++) {
      try {
        return await offThread(`open ${path}`, openat2, Syscall.openat2, folder.fd, path, how, how.length);
      } catch (error) {
        // A `..` met a rename or a mount anywhere on the host.
        if (!hasCode(error, "EAGAIN") || tries === 100) throw error;
      }
    }
  } finally {
    await folder.close();
  }
}

/** The same for a regular file alone, where device nodes work: merely opening one can have an effect. */
export async function openFileInRoot(root: string, path: string): Promise<number> {
  const O_PATH = 0o10000000;
  const found = await openInRoot(root, path, O_PATH);
  try {
    if (!fstatSync(found).isFile()) throw new LazuliError("MALFORMED", `${path} is not a regular file`);
    return openSync(`/proc/self/fd/${found}`, "r");
  } finally {
    closeSync(found);
  }
}

/** Puts a mount from `createMount` on `path`. */
export async function attachMount(root: number, path: string): Promise<void> {
  const MOVE_MOUNT_F_EMPTY_PATH = 4;
  await offThread("move_mount", moveMount, Syscall.move_mount, root, "", AT_FDCWD, path, MOVE_MOUNT_F_EMPTY_PATH);
}

/** Starts reading a range of a file into the page cache. The kernel takes at most one readahead window of it. */
export async function willNeed(fd: number, offset: number, length: number): Promise<void> {
  const POSIX_FADV_WILLNEED = 3;
  await offThread("posix_fadvise", fadvise, fd, offset, length, POSIX_FADV_WILLNEED);
}

const LoopConfig = struct({ fd: u32, blockSize: u32, before: 52, flags: u32, after: 240 });

/**
 * Binds a free loop device to the open file `file`, read-only. It is freed when `fd` and all its other users are closed.
 * With `directIo`, reads of it run side by side.
 */
export async function openLoop(file: number, directIo: boolean): Promise<{ fd: number; name: string }> {
  const [LOOP_CONFIGURE, LOOP_CTL_GET_FREE] = [0x4c0a, 0x4c82];
  const [READ_ONLY, AUTOCLEAR, DIRECT_IO] = [1, 4, 16];
  const config = LoopConfig.encode({ fd: file, flags: READ_ONLY | AUTOCLEAR | (directIo ? DIRECT_IO : 0) });
  const control = openSync("/dev/loop-control", "r+");
  try {
    for (let tries = 1; ; tries++) {
      const name = `loop${checked("finding a loop device", ioctl()(control, LOOP_CTL_GET_FREE, null))}`;
      const fd = openSync(`/dev/${name}`, "r");
      try {
        await offThread(`setting up ${name}`, ioctl, fd, LOOP_CONFIGURE, config);
        return { fd, name };
      } catch (error) {
        closeSync(fd);
        // Someone else took it meanwhile.
        if (!hasCode(error, "EBUSY") || tries === 1000) throw error;
      }
    }
  } finally {
    closeSync(control);
  }
}
