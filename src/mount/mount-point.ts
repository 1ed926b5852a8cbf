// The folders that mounts go on.
import { closeSync, readFileSync } from "node:fs";
import { realpath, stat, statfs } from "node:fs/promises";
import { basename, dirname, join, resolve } from "node:path";
import { describeError, hasCode, LazuliError } from "../errors.js";
import { detach } from "../native/mounts.js";
import { FUSE_TYPE, fusermount, isRoot, openDevFuse } from "./dev-fuse.js";

export interface MountEntry {
  /** `major:minor`, which no other live mount of an image has. */
  device: string;
  type: string;
}

/** The topmost mount on the canonical `path`. It asks no file system anything. */
export function mountAt(path: string): MountEntry | undefined {
  const escaped = path.replace(/[ \t\n\\]/g, (c) => `\\${c.charCodeAt(0).toString(8).padStart(3, "0")}`);
  const fields = readFileSync("/proc/self/mountinfo", "utf8")
    .split("\n")
    .filter((line) => line.includes(escaped))
    .map((line) => line.split(" "))
    .findLast((found) => found[4] === escaped);
  return fields && { device: fields[2], type: fields[fields.indexOf("-") + 1] };
}

/** Detaches the mount of `device` from `path`, unless someone else has. Open files keep working. */
export async function unmount(path: string, device: string): Promise<void> {
  const isThere = () => mountAt(path)?.device === device;
  if (!isThere()) return;
  try {
    await (isRoot() ? detach(path) : fusermount(["-u", "-z", "--", path]));
  } catch (error) {
    if (isThere()) throw error;
  }
}

/** As `realpath`, even if the server of a mount on `dir` is dead. */
export function canonicalPath(dir: string): Promise<string> {
  return realpath(dir).catch(async (error) => {
    if (!hasCode(error, "ENOTCONN")) throw error;
    return join(await realpath(dirname(resolve(dir))), basename(resolve(dir)));
  });
}

/** Checks that `dir` is a folder with nothing mounted on it, and returns its canonical path. */
export async function claimMountPoint(dir: string): Promise<string> {
  try {
    const path = await canonicalPath(dir);
    const found = mountAt(path);
    if (found?.type === FUSE_TYPE && (await isDead(path))) await unmount(path, found.device);
    else if (found?.type === "erofs") {
      // The kernel answers for EROFS from its caches, so nothing tells a dead mount from one that is in use.
      const problem = `${dir} is already a mount point (erofs), which is dead if both of Lazuli's processes were killed`;
      const remedy = `If its files fail with EIO, clear it as root with 'umount --lazy ${path}'; else choose another folder.`;
      throw new LazuliError("BUSY", problem, { remedy });
    } else if (found) {
      const remedy = `Choose another folder, or unmount it with '${isRoot() ? "umount" : "fusermount3 -u"} ${path}'.`;
      throw new LazuliError("BUSY", `${dir} is already a mount point (${found.type})`, { remedy });
    }
    if ((await stat(path)).isDirectory()) return path;
    throw new LazuliError("USAGE", `the mount point ${dir} is not a folder`, { remedy: "Name an empty folder." });
  } catch (cause) {
    if (cause instanceof LazuliError) throw cause;
    const [code, problem, remedy] = hasCode(cause, "ENOENT", "ENOTDIR")
      ? (["NOT_FOUND", "does not exist", "Make it with mkdir."] as const)
      : (["HOST", `cannot be reached: ${describeError(cause)}`, "Choose another folder."] as const);
    throw new LazuliError(code, `the mount point ${dir} ${problem}`, { remedy, cause });
  }
}

/** Fails as a mount on `dir` would for want of FUSE or of a free folder. */
export async function checkMountable(dir: string): Promise<void> {
  closeSync(openDevFuse());
  await claimMountPoint(dir);
}

/** Whether the FUSE mount on `path` has lost its server for good. `statfs` is never answered from a cache. */
function isDead(path: string): Promise<boolean> {
  return statfs(path).then(
    () => false,
    (error) => hasCode(error, "ENOTCONN"),
  );
}
