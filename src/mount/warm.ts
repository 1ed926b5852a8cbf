// Reads the long runs of a start-up pack into the page cache of an EROFS mount, ahead of the program.
// Never call this in the process that serves the mount.
import { closeSync } from "node:fs";
import type { PackedRead } from "../format/pack.js";
import { openFileInRoot, willNeed } from "../native/mounts.js";

/** One mount at a time, since each may keep a thread of the pool waiting for its registry. */
let queue: Promise<void> = Promise.resolve();

/** `reads` come from the image, so they are only hints: the first that does not fit ends it. */
export function warm(root: string, reads: PackedRead[], isMounted: () => boolean): void {
  queue = queue.then(() => readAll(root, reads, isMounted)).catch(() => {});
}

async function readAll(root: string, reads: PackedRead[], isMounted: () => boolean): Promise<void> {
  const lastReads = new Map(reads.map(({ path }, index) => [path, index]));
  const open = new Map<string, number>();
  try {
    for (const [index, { path, offset, length }] of reads.entries()) {
      if (!isMounted()) return;
      const fd = open.get(path) ?? (await openFileInRoot(root, path));
      open.set(path, fd);
      await willNeed(fd, offset, length);
      if (lastReads.get(path) === index && open.delete(path)) closeSync(fd);
    }
  } finally {
    for (const fd of open.values()) closeSync(fd);
  }
}
