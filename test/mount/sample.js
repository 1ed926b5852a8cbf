// A lazy image in an embedded registry, for the suites that mount.
import { chmodSync, mkdtempSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { after, before } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { startRegistry } from "#tools/testbed/registry.js";
import { removeDir, tempDir } from "#tools/testbed/scratch.js";
import { makeLazyImage } from "../support/images.js";

/** Each way to mount, with the driver that it reports and what it needs of the host. */
export const WAYS = [
  { name: "FUSE", options: { driver: "fuse" }, needs: ["root", "fuse"] },
  { name: "EROFS", options: { driver: "erofs" }, needs: ["erofs"] },
  { name: "EROFS on loop devices", options: { driver: "erofs", loop: true }, needs: ["erofs"] },
];

/** Call it in a `describe`. The fields are set once its tests run. */
export function useImage(layers, options) {
  const sample = {
    folder: (prefix = "mount-") => mkdtempSync(join(sample.dir, prefix)),
    /** With a new, empty cache. */
    spec: (more) => ({ origin: { reference: sample.reference }, cacheDir: sample.folder("cache-"), ...more }),
    /** Holds back all requests until the returned function is called. */
    stall() {
      let release;
      const released = new Promise((resolve) => {
        release = resolve;
      });
      sample.stalled = 0;
      sample.registry.options.hook = () => {
        sample.stalled++;
        return released;
      };
      return () => {
        sample.registry.options.hook = undefined;
        release();
      };
    },
  };
  before(async () => {
    sample.dir = tempDir();
    chmodSync(sample.dir, 0o755);
    sample.registry = await startRegistry();
    const target = `${sample.registry.host}/sample:lazy`;
    sample.reference = await makeLazyImage(join(sample.dir, "layout"), layers(), { target, ...options });
  });
  after(async () => {
    await sample.registry?.close();
    await removeDir(sample.dir);
  });
  return sample;
}

export async function until(holds) {
  const deadline = Date.now() + 20_000;
  while (!(await holds())) {
    if (Date.now() > deadline) throw new Error(`it never came to hold: ${holds}`);
    await sleep(5);
  }
}

/** Whether the process is gone, or only waits to be reaped. */
export function hasEnded(pid) {
  try {
    return /\) Z /.test(readFileSync(`/proc/${pid}/stat`, "utf8"));
  } catch {
    return true;
  }
}

export const childOf = (pid) => Number(readFileSync(`/proc/${pid}/task/${pid}/children`, "utf8").split(" ")[0]);
export const descriptorsOf = (pid) => readdirSync(`/proc/${pid}/fd`).length;
