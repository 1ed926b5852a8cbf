// Measuring and deleting trees that containers wrote.
import { execFile } from "node:child_process";
import { lstat, readdir } from "node:fs/promises";
import { promisify } from "node:util";
import { hasCode } from "../errors.js";

export interface Usage {
  size: number;
  inodes: number;
}

const SLASH = Buffer.from("/");
const CALLS_IN_FLIGHT = 64;

/** The blocks and inodes below `root`, each counted once however many names it has. The tree may be changing. */
export async function diskUsage(root: string): Promise<Usage> {
  const usage = { size: 0, inodes: 0 };
  const linked = new Set<number>();
  const queue = [Buffer.from(root)];
  const visit = async (path: Buffer) => {
    try {
      const stats = await lstat(path);
      if (!stats.isDirectory() && stats.nlink > 1) {
        if (linked.has(stats.ino)) return;
        linked.add(stats.ino);
      }
      usage.size += stats.blocks * 512;
      usage.inodes++;
      if (!stats.isDirectory()) return;
      for (const name of await readdir(path, "buffer")) queue.push(Buffer.concat([path, SLASH, name]));
    } catch (error) {
      if (!hasCode(error, "ENOENT", "ENOTDIR", "ENAMETOOLONG")) throw error;
    }
  };
  while (queue.length > 0) await Promise.all(queue.splice(-CALLS_IN_FLIGHT).map(visit));
  return usage;
}

/** Through rm(1), which unlike `fs.rm` copes with paths longer than PATH_MAX and keeps our memory out of it. */
export async function removeTrees(paths: string[]): Promise<void> {
  for (let at = 0; at < paths.length; at += 500) {
    await promisify(execFile)("rm", ["-rf", "--", ...paths.slice(at, at + 500)]);
  }
}
