// Mounts an image's bootstrap with the kernel's EROFS, over device files that a FUSE session serves.
//
// The bootstrap always comes through FUSE, sealed or not. EROFS thereby holds the session open exactly as long as it
// lives, so the session's end is the one sign of an unmount. Never call this in the process that serves the session.
import { close, open, openSync } from "node:fs";
import { promisify } from "node:util";
import { hasCode } from "../errors.js";
import type { PackedRead } from "../format/pack.js";
import { attachMount, createMount, type MountOption, openLoop, willNeed } from "../native/mounts.js";
import { mountFlags } from "./dev-fuse.js";
import { type Readahead, stopReadahead, watchForSettings } from "./readahead.js";

export interface DeviceLayout {
  /** For each device, its cache file if the kernel can read that directly. */
  sealed: (string | null)[];
  /** How much of the start of the bootstrap is wanted, and can be read without the network. */
  localTreeBytes: number;
  /** Set while a start-up pack is being followed: what can be read ahead of the program. */
  replay: PackedRead[] | null;
}

export interface ErofsOptions {
  rootfs?: boolean | undefined;
  /** Use loop devices even where the kernel can mount files. */
  loop?: boolean | undefined;
}

/** A mount that is attached nowhere yet, and the folder in /sys that holds its readahead. */
type Created = { root: number; settings?: string | undefined };

const [openAsync, closeAsync] = [promisify(open), promisify(close)];
const pathOf = (fd: number) => `/proc/self/fd/${fd}`;

/** EROFS reads metadata a page at a time. So much of a bootstrap that is at hand is read ahead of it, in windows. */
const WARM_BYTES = 16 * 2 ** 20;
const WINDOW = 128 * 1024;

/**
 * Mounts on `path`. `devices` is the root of the served device files.
 * During a replay the mount starts with readahead off, and the result says how to turn it on again.
 */
export async function mountErofs(
  devices: number,
  layout: DeviceLayout,
  path: string,
  { rootfs, loop }: ErofsOptions = {},
): Promise<Readahead | undefined> {
  const opened: number[] = [];
  const keep = (fd: number) => {
    opened.push(fd);
    return fd;
  };
  const served = layout.sealed.map((_, index) => `${pathOf(devices)}/${index}`);
  // By descriptor, as an option holds only 255 bytes.
  const best = layout.sealed.map((file, index) => {
    try {
      return file && index > 0 ? pathOf(keep(openSync(file, "r"))) : served[index];
    } catch {
      return served[index];
    }
  });
  const [anySealed, allSealed] = [opened.length > 0, opened.length === best.length - 1];

  async function create([source, ...blobs]: string[], optional?: MountOption[]): Promise<number> {
    const options: MountOption[] = [["ro"], ["source", source], ...blobs.map((blob) => ["device", blob] as const)];
    return keep(await createMount("erofs", mountFlags(rootfs), options, optional));
  }

  async function onFiles(): Promise<Created> {
    const warm = Math.min(layout.localTreeBytes, WARM_BYTES);
    if (warm > 0) {
      const bootstrap = keep(await openAsync(served[0], "r"));
      for (let at = 0; at < warm; at += WINDOW) await willNeed(bootstrap, at, Math.min(WINDOW, warm - at));
    }
    // With `directio`, readahead runs beside the reader, and a long read that fails half-way is an error rather than
    // a short read, which EROFS would fill with zeros. Sealed files alone need neither, and gain from their page cache.
    const from = (files: string[]) => create(files, files === best && allSealed ? [] : [["directio"]]);
    // The kernel refuses cache files that lie on a stacked file system, such as a container's overlay.
    const make = () => (anySealed ? from(best).catch(() => from(served)) : from(served));
    if (!layout.replay) return { root: await make() };
    for (let tries = 1; ; tries++) {
      const found = watchForSettings();
      const created = { root: await make(), settings: found() };
      // The next try finds the superblock in the page cache, and is too quick to be likely to meet another mount.
      if (created.settings || tries === 4) return created;
    }
  }

  async function onLoops(): Promise<Created> {
    const loops = [];
    for (const [index, file] of best.entries()) {
      const { fd, name } = await openLoop(keep(await openAsync(file, "r")), file === served[index]);
      keep(fd);
      loops.push(name);
    }
    return { root: await create(loops.map((name) => `/dev/${name}`)), settings: `/sys/block/${loops[0]}/bdi` };
  }

  try {
    const { root, settings } = await (loop
      ? onLoops()
      : onFiles().catch((error) => (hasCode(error, "ENOTBLK") ? onLoops() : Promise.reject(error))));
    const readahead = layout.replay && settings ? stopReadahead(settings) : undefined;
    await attachMount(root, path);
    return readahead;
  } finally {
    await Promise.all(opened.map((fd) => closeAsync(fd)));
  }
}
