// The system calls that Node lacks. Constants are those of x64 and arm64, which agree on all of them.
// Every descriptor made here is close-on-exec.
import { getSystemErrorName } from "node:util";
import { koffi, once, self } from "./library.js";

/** A function of the C library, declared at its first use. */
export const libc = (prototype: string) => once(() => self().func(prototype));

export const O_CLOEXEC = 0o2000000;
export const O_NONBLOCK = 0o4000;

/** Node has no name for it. */
const ENOTBLK = 15;

/** The failure of the latest call, shaped like Node's own system errors. */
export function systemError(syscall: string, errno = koffi().errno()): NodeJS.ErrnoException {
  const code = errno === ENOTBLK ? "ENOTBLK" : getSystemErrorName(-errno);
  return Object.assign(new Error(`${syscall}: ${strerror()(errno)} (${code})`), { code, errno: -errno, syscall });
}

/** Passes on the result of a call, or throws its error. */
export function checked(syscall: string, result: number): number {
  if (result < 0) throw systemError(syscall);
  return result;
}

/** Makes a call that may block on a thread of Node's pool. */
export function offThread(syscall: string, call: ReturnType<typeof libc>, ...args: unknown[]): Promise<number> {
  return new Promise((resolve, reject) => {
    const run = () =>
      call().async(...args, (error: unknown, result: number) => {
        const failure = error ?? (result < 0 ? systemError(syscall) : undefined);
        const next = queued.shift();
        if (next) next();
        else running--;
        if (failure) reject(failure);
        else resolve(result);
      });
    if (running === MAX_RUNNING) queued.push(run);
    else {
      running++;
      run();
    }
  });
}

/** Koffi refuses calls past a limit of its own, and gives each one memory while it waits for a thread. */
const MAX_RUNNING = 8;
const queued: (() => void)[] = [];
let running = 0;

const strerror = libc("const char *strerror(int)");
const read = libc("intptr_t read(int, void *, size_t)");
const write = libc("intptr_t write(int, const void *, size_t)");
const poll = libc("int poll(void *, unsigned long, int)");
const pipe2 = libc("int pipe2(void *, int)");
const fcntl = libc("int fcntl(int, int, long)");
const memfdCreate = libc("int memfd_create(const char *, unsigned int)");
const mmap = libc("intptr_t mmap(void *, size_t, int, int, int, int64_t)");
const munmap = libc("int munmap(void *, size_t)");
const mlock = libc("int mlock(const void *, size_t)");

/** `read(2)`: the count of bytes, or a negated errno. Unlike `fs.readSync`, an empty queue costs no exception. */
export function tryRead(fd: number, into: Buffer): number {
  const count = read()(fd, into, into.length);
  return count < 0 ? -koffi().errno() : count;
}

/** `write(2)`: the count of bytes, or a negated errno. */
export function tryWrite(fd: number, bytes: Buffer): number {
  const count = write()(fd, bytes, bytes.length);
  return count < 0 ? -koffi().errno() : count;
}

/** Whether the other side of `fd` is gone for good. It reads nothing. */
export function isHungUp(fd: number): boolean {
  return poll()(Int32Array.of(fd, 0), 1, 0) > 0;
}

export function duplicate(fd: number): number {
  const F_DUPFD_CLOEXEC = 1030;
  return checked("dup", fcntl()(fd, F_DUPFD_CLOEXEC, 0));
}

/** A pipe's end for reading, and its end for writing. */
export function pipe(): [number, number] {
  const fds = new Int32Array(2);
  checked("pipe", pipe2()(fds, O_CLOEXEC));
  return [fds[0], fds[1]];
}

/** An empty file in memory, which lives as long as a descriptor or a mapping of it. */
export function memoryFile(name: string): number {
  const MFD_CLOEXEC = 1;
  return checked("memfd_create", memfdCreate()(name, MFD_CLOEXEC));
}

export interface Mapping {
  /** A view of part of the mapping, of less than 4 GiB. Touching it after `unmap` kills the process. */
  view(offset: number, length: number): Buffer;
  unmap(): void;
}

/** Maps `length` bytes of a file, shared and writable. */
export function mapShared(fd: number, length: number, offset = 0): Mapping {
  const [PROT_READ_WRITE, MAP_SHARED] = [3, 1];
  const address = BigInt(checked("mmap", mmap()(null, length, PROT_READ_WRITE, MAP_SHARED, fd, offset)));
  return {
    view(start, size) {
      if (!(start >= 0 && size >= 0 && start + size <= length)) throw new RangeError("the view is outside the mapping");
      return Buffer.from(koffi().view(address + BigInt(start), size));
    },
    unmap: () => void munmap()(address, length),
  };
}

/** Faults `bytes` in for writing, unchanged, and keeps them out of swap if the process may. */
export function makeResident(bytes: Buffer): void {
  mlock()(bytes, bytes.length);
  for (let at = 0; at < bytes.length; at += 4096) Atomics.or(bytes, at, 0);
}

export interface Watch {
  /** Changes what is waited for. */
  want(events: { readable?: boolean; writable?: boolean }): void;
  /** Whether the watch keeps the process alive, as it does at first. */
  keepAlive(keep: boolean): void;
  /** Call this before closing the descriptor. */
  close(): void;
}

/** Koffi ends a watch whose handle is collected. */
const watching = new Set<unknown>();
let flushing = false;

function flushed(): void {
  flushing = false;
}

/**
 * Makes `fd` non-blocking, and calls `onReady` from the event loop for as long as it is readable.
 * A descriptor in error is reported once: read it to learn the cause.
 */
export function watch(fd: number, onReady: () => void): Watch {
  const callback = () => {
    try {
      onReady();
    } catch (error) {
      // Koffi would swallow it.
      setImmediate(() => {
        throw error;
      });
    }
    // Koffi calls from outside Node's callback scope, so promises settled here run only after some other callback.
    if (!flushing) setImmediate(flushed);
    flushing = true;
  };
  const handle = koffi().node.poll(fd, { readable: true }, callback);
  watching.add(handle);
  return {
    want(events) {
      if (!watching.has(handle)) return;
      if (events.readable || events.writable) handle.start(events, callback);
      else handle.stop();
    },
    keepAlive(keep) {
      if (watching.has(handle)) handle[keep ? "ref" : "unref"]();
    },
    close() {
      if (watching.delete(handle)) handle.close();
    },
  };
}
