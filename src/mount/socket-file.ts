// The socket file that a server is reached by.
import { closeSync, lstatSync, rmSync } from "node:fs";
import { describeError, hasCode, LazuliError } from "../errors.js";
import { connectUnix, listenUnix } from "../native/sockets.js";

export interface SocketFile {
  /** Listening. The caller closes it. */
  fd: number;
  /** Whether a server that died had left its socket at this path. */
  wasStale: boolean;
  /** Removes the file, unless another server has put its own there. */
  remove(): void;
}

function isServed(path: string): boolean {
  try {
    closeSync(connectUnix(path));
    return true;
  } catch (error) {
    return !hasCode(error, "ECONNREFUSED");
  }
}

/** Listens at `path`, for the owner only. It replaces a socket that nobody serves, and nothing else. */
export function claimSocket(path: string): SocketFile {
  const inspect = () => lstatSync(path, { throwIfNoEntry: false });
  const existing = inspect();
  if (existing && !existing.isSocket()) throw new LazuliError("USAGE", `${path} exists and is not a socket`);
  if (existing && isServed(path)) throw new LazuliError("BUSY", `another process serves ${path}`);
  let fd: number;
  try {
    if (existing) rmSync(path);
    fd = listenUnix(path);
  } catch (cause) {
    throw new LazuliError("HOST", `cannot listen on ${path}: ${describeError(cause)}`, { cause });
  }
  const inode = inspect()?.ino;
  return {
    fd,
    wasStale: existing !== undefined,
    remove() {
      if (inspect()?.ino === inode) rmSync(path, { force: true });
    },
  };
}
