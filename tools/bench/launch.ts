// The two ways to run a command from an image: a chroot into a mount, and containerd.
import { randomUUID } from "node:crypto";
import { mkdir } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { startContainerd } from "../testbed/containerd.js";
import { type Child, run } from "../testbed/process.js";
import { accepts, mountsUnder } from "../testbed/scratch.js";
import { PATH } from "./catalog.js";
import { processTree } from "./measure.js";
import type { Bench } from "./types.js";

export interface Launch {
  /** All that is timed: from a reference to the command's exit. */
  run(reference: string, command: string[]): Promise<void>;
  /** The process whose memory counts, with its descendants, once it has started. */
  pid(): number | undefined;
  close(): Promise<void>;
}

/** Sets up in `dir` what a host would have running before it is asked for an image. */
export type Launcher = (bench: Bench, dir: string) => Promise<Launch>;

/** Folders that exist. The cache is empty unless an earlier mount used the same `dir`. */
export interface Place {
  dir: string;
  cache: string;
  path: string;
}

/** Starts a server that mounts `reference` on `place.path` until SIGTERM, and says when it has. */
export type Mounter = (
  bench: Bench,
  place: Place,
  reference: string,
) => Promise<{ server: Child; ready: Promise<unknown> }>;

const RUN_MS = 600_000;
/** A snapshotter may still be loading when its socket opens. */
const SETTLE_MS = 300;

export async function makePlace(dir: string): Promise<Place> {
  const place = { dir, cache: join(dir, "cache"), path: join(dir, "root") };
  for (const folder of [place.cache, place.path]) await mkdir(folder, { recursive: true });
  return place;
}

export function untilMounted(server: Child, { path }: Place) {
  return { server, ready: server.until(() => mountsUnder(path).length > 0, 1) };
}

/** Runs `command` with `root` as its root. Java needs the /proc that this mounts; `leaveRoot` unmounts it. */
export async function runInRoot(root: string, command: string[]): Promise<void> {
  const script = 'mount -nc -t proc proc "$0/proc" && exec chroot "$0" "$@"';
  await run(["sh", "-c", script, root, ...command], { env: { PATH, HOME: "/root" }, timeoutMs: RUN_MS });
}

export async function leaveRoot(root: string): Promise<void> {
  for (const path of mountsUnder(join(root, "proc"))) await run(["umount", "-c", path]);
}

/** Mounts, calls `use`, and unmounts. */
export async function whileMounted<T>(
  bench: Bench,
  mounter: Mounter,
  dir: string,
  reference: string,
  use: (root: string) => Promise<T>,
) {
  const place = await makePlace(dir);
  const { server, ready } = await mounter(bench, place, reference);
  try {
    await ready;
    return await use(place.path);
  } finally {
    await leaveRoot(place.path);
    await server.stop();
  }
}

export function byChroot(mounter: Mounter): Launcher {
  return async (bench, dir) => {
    const place = await makePlace(dir);
    let server: Child | undefined;
    return {
      async run(reference, command) {
        const mount = await mounter(bench, place, reference);
        server = mount.server;
        await mount.ready;
        await runInRoot(place.path, command);
      },
      pid: () => server?.pid,
      async close() {
        await leaveRoot(place.path);
        await server?.stop();
      },
    };
  };
}

export interface Snapshotter {
  name: string;
  start(bench: Bench, paths: { dir: string; socket: string; containerdSocket: string }): Promise<Child>;
}

/** Snapshotters leave their servers running when they are stopped, so that containers survive. */
async function killTree(child: Child): Promise<void> {
  const pids = await processTree(child.pid);
  // One of them may have ended by itself.
  await run(["sh", "-c", 'kill -KILL "$@" || true', "sh", ...pids.map(String)]);
  await child.exited;
}

/** Pulls and runs with `ctr`, through a remote snapshotter or else through overlayfs. */
export function byContainerd(snapshotter?: Snapshotter): Launcher {
  return async (bench, dir) => {
    const paths = { dir, socket: join(dir, "snapshotter.sock"), containerdSocket: join(dir, "containerd.sock") };
    const remote = await snapshotter?.start(bench, paths);
    await remote?.until(() => accepts(paths.socket));
    const containerd = await startContainerd(dir, {
      binDir: bench.containerdDir,
      snapshotter: snapshotter && { name: snapshotter.name, socket: paths.socket },
    });
    const choice = ["--snapshotter", snapshotter?.name ?? "overlayfs"];
    await containerd.ctr(["snapshots", ...choice, "list"]);
    if (remote) await sleep(SETTLE_MS);
    return {
      async run(reference, command) {
        await containerd.ctr(["images", "pull", "--plain-http", ...choice, reference], { timeoutMs: RUN_MS });
        await containerd.ctr(["run", "--rm", ...choice, reference, randomUUID(), ...command], { timeoutMs: RUN_MS });
      },
      pid: () => (remote ?? containerd.child).pid,
      async close() {
        await containerd.stop();
        if (remote) await killTree(remote);
      },
    };
  };
}
