// A FUSE mount that the calling process serves itself, as a recording needs.
import { mountFuse } from "./dev-fuse.js";
import { claimMountPoint, mountAt, unmount } from "./mount-point.js";
import { closeSession, serveSession } from "./session.js";
import type { FuseHandler } from "./types.js";

export interface HandlerMount {
  readonly path: string;
  /** Unmounts and stops serving. Files that are still open fail from then on. */
  close(): Promise<void>;
}

/**
 * Mounts `handler` on the folder `dir`. The mount dies with this process, whose main thread must never wait for it:
 * no synchronous call on its files, and no `spawn` of a program in it or with it as the working folder.
 */
export async function mountHandler(
  handler: FuseHandler,
  dir: string,
  { rootfs }: { rootfs?: boolean | undefined } = {},
): Promise<HandlerMount> {
  const path = await claimMountPoint(dir);
  const session = await mountFuse(path, rootfs);
  const mounted = mountAt(path);
  let ended = false;
  const stop = serveSession(session, handler, end);

  function end(): void {
    if (ended) return;
    ended = true;
    stop();
    closeSession(session);
  }

  return {
    path,
    async close() {
      if (mounted && !ended) await unmount(path, mounted.device);
      end();
    },
  };
}
