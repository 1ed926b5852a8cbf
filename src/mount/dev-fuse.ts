// Makes FUSE mounts. A request to one waits until someone serves its session.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { closeSync, openSync } from "node:fs";
import { describeError, hasCode, LazuliError } from "../errors.js";
import { createMount, MountFlag, type MountOption, mount } from "../native/mounts.js";
import { receive, socketPair } from "../native/sockets.js";
import { createJournal } from "./journal.js";
import { closeSession, type Session } from "./session.js";

export const FUSE_TYPE = "fuse.lazuli";

export const isRoot = () => process.geteuid?.() === 0;

/** Every mount is read-only. Only a container's root gets working set-user-id bits and device nodes. */
export function mountFlags(rootfs = false): number {
  return MountFlag.RDONLY | (rootfs ? 0 : MountFlag.NOSUID | MountFlag.NODEV);
}

export function openDevFuse(): number {
  try {
    return openSync("/dev/fuse", "r+");
  } catch (cause) {
    const [problem, remedy] = hasCode(cause, "EACCES", "EPERM")
      ? ["this user may not open /dev/fuse", "Run as root, or allow it with 'chmod 666 /dev/fuse'"]
      : ["this host has no FUSE (/dev/fuse)", "Load it with 'modprobe fuse'"];
    if (!hasCode(cause, "EACCES", "EPERM", "ENOENT", "ENODEV", "ENXIO")) throw cause;
    throw new LazuliError("HOST", problem, { remedy: `${remedy}; give a container --device /dev/fuse.`, cause });
  }
}

/** Opens /dev/fuse as root, and has `use` mount it with the given options. */
async function rootSession<T>(use: (options: MountOption[]) => Promise<T>): Promise<[Session, T]> {
  const session = { fuse: openDevFuse(), journal: createJournal() };
  const owner: MountOption[] = [
    ["user_id", 0],
    ["group_id", process.getegid?.() ?? 0],
  ];
  try {
    const checks: MountOption[] = [["default_permissions"], ["allow_other"]];
    return [session, await use([["fd", session.fuse], ["rootmode", "40000"], ...owner, ...checks])];
  } catch (cause) {
    closeSession(session);
    const remedy = hasCode(cause, "EPERM", "EACCES") ? "Give a container --cap-add SYS_ADMIN." : "See 'lazuli doctor'.";
    throw new LazuliError("HOST", `cannot mount FUSE: ${describeError(cause)}`, { remedy, cause });
  }
}

/** Mounts on the canonical `path`: for all users if this is root, and otherwise for this user alone. */
export async function mountFuse(path: string, rootfs = false): Promise<Session> {
  if (!isRoot()) return { fuse: await mountAsUser(path), journal: createJournal() };
  const [session] = await rootSession((options) =>
    mount("lazuli", path, FUSE_TYPE, mountFlags(rootfs), options.map((option) => option.join("=")).join(",")),
  );
  return session;
}

/** A mount with no mount point, reached only through the descriptor `root`. It needs root. */
export async function mountPrivateFuse(): Promise<{ session: Session; root: number }> {
  const [session, root] = await rootSession((options) => createMount("fuse", mountFlags(), [["ro"], ...options]));
  return { session, root };
}

async function mountAsUser(path: string): Promise<number> {
  closeSync(openDevFuse());
  const [ours, theirs] = socketPair();
  try {
    await fusermount(["-o", "ro,nosuid,nodev,default_permissions,fsname=lazuli,subtype=lazuli", "--", path], theirs);
    const fd = receive(ours, Buffer.allocUnsafeSlow(1))?.fds[0];
    if (fd === undefined) throw new LazuliError("HOST", "fusermount3 passed no descriptor");
    return fd;
  } finally {
    closeSync(ours);
    closeSync(theirs);
  }
}

/** Runs the set-user-id helper, which sends the descriptor of a new mount to `socket`. */
export async function fusermount(args: string[], socket?: number): Promise<void> {
  const child = spawn("fusermount3", args, {
    stdio: ["ignore", "ignore", "pipe", socket ?? "ignore"],
    env: { ...process.env, _FUSE_COMMFD: "3" },
  });
  let output = "";
  child.stderr?.setEncoding("utf8").on("data", (text) => {
    output += text;
  });
  const [status] = await once(child, "close").catch((cause) => {
    const remedy = "Install it (on Debian and Ubuntu: apt install fuse3), or run as root.";
    throw new LazuliError("HOST", "a mount without root needs fusermount3", { remedy, cause });
  });
  if (status !== 0) {
    const remedy = "Use a folder that you own, or run as root.";
    throw new LazuliError("HOST", output.trim() || `fusermount3 ended with status ${status}`, { remedy });
  }
}
