// Images as mounts on, or below, a folder of this host. Each is a mount of its own.
import { createHash } from "node:crypto";
import { mkdirSync, rmdirSync, rmSync } from "node:fs";
import { dirname, join, relative } from "node:path";
import { describeError, LazuliError } from "../../errors.js";
import { cacheRoot } from "../../image/cache/directory.js";
import type { Log } from "../../log.js";
import { canonicalPath, mountAt } from "../../mount/mount-point.js";
import { startHost } from "../host.js";
import type { Driver, ServedImage } from "../types.js";
import type { Share, Transport } from "./transport.js";

/** Named after the mount point, which is all that a daemon shares with the next: an upgrade changes the API socket. */
function stateDirOf(root: string): string {
  const runtime = process.geteuid?.() === 0 ? "/run" : process.env.XDG_RUNTIME_DIR;
  const name = `daemon-${createHash("sha256").update(root).digest("hex").slice(0, 16)}`;
  return join(runtime ? join(runtime, "lazuli") : cacheRoot({}), name);
}

export async function hostTransport(mountpoint: string, driver: Driver | "auto", log: Log): Promise<Transport> {
  const root = await canonicalPath(mountpoint).catch((cause) => {
    throw new LazuliError("NOT_FOUND", `the mount point cannot be reached: ${describeError(cause)}`, { cause });
  });
  const stateDir = stateDirOf(root);
  const host = await startHost({ stateDir, log });

  function removeEmptyFolders(path: string): void {
    try {
      for (let folder = path; folder !== "/"; folder = dirname(folder)) rmdirSync(join(root, folder));
    } catch {
      // It leads to another mount.
    }
  }

  function shareOf(image: ServedImage, path: string): Share {
    return {
      pinned: image.pinned,
      ended: image.ended,
      stats: () => image.stats(),
      setAccess: (access) => image.setAccess(access),
      close: () => image.close().finally(() => removeEmptyFolders(path)),
    };
  }

  const inherited = new Map<string, Share>();
  for (const image of host.images) {
    const { mounted } = image;
    // One that was unmounted meanwhile is served only until its last reader leaves.
    if (!mounted || !mountAt(mounted.path)) await image.close();
    else {
      const path = join("/", relative(root, mounted.path));
      inherited.set(path, shareOf(image, path));
    }
  }

  return {
    inherited,
    stateDir,
    async share(spec, path, makeRoom) {
      const image = await host.open(spec);
      try {
        await makeRoom();
        if (path !== "/") mkdirSync(join(root, path), { recursive: true });
        await image.mount(join(root, path), { driver });
      } catch (error) {
        await shareOf(image, path).close();
        throw error;
      }
      return shareOf(image, path);
    },
    detach: () => host.detach(),
    async close() {
      await host.close();
      rmSync(stateDir, { recursive: true, force: true });
    },
  };
}
