// One image, mounted by a host of its own.
import { specOf } from "../image/spec.js";
import type { ImageSpec, ImageStats } from "../image/types.js";
import type { Log } from "../log.js";
import type { ImageConfig } from "../oci/types.js";
import { startHost } from "./host.js";
import type { Driver, MountOptions } from "./types.js";

export interface Mount {
  /** The canonical path of the mount point. */
  readonly path: string;
  readonly driver: Driver;
  /** The process that serves the mount. It is restarted whenever it dies. */
  readonly serverPid: number | undefined;
  /** Resolves when the mount is closed, or when someone else unmounts it. */
  readonly ended: Promise<void>;
  config(): Promise<ImageConfig | undefined>;
  stats(): Promise<ImageStats>;
  /** Unmounts. Files that are still open keep working until they are closed. */
  close(): Promise<void>;
}

/**
 * Mounts an image read-only on the existing folder `dir`. The mount keeps this process alive until it ends.
 * Prefer asynchronous calls on its files: a process that is blocked on the mount cannot restart its server.
 */
export async function mount(
  spec: ImageSpec | string,
  dir: string,
  { log, signal, ...options }: MountOptions & { log?: Log | undefined; signal?: AbortSignal | undefined } = {},
): Promise<Mount> {
  signal?.throwIfAborted();
  const host = await startHost({ log });
  let closing: Promise<void> | undefined;
  const close = () => {
    closing ??= host.close();
    return closing;
  };
  const abort = () => void close().catch(() => {});
  signal?.addEventListener("abort", abort);
  try {
    signal?.throwIfAborted();
    const opening = host.open(specOf(spec));
    // A fault of this host or of the folder is reported without waiting for the registry.
    const checking = import("../mount/mount-point.js").then(({ checkMountable }) => checkMountable(dir));
    const [image] = await Promise.all([opening, checking]);
    await image.mount(dir, options);
    signal?.throwIfAborted();
    const { path, driver } = image.mounted ?? { path: dir, driver: "fuse" };
    return {
      path,
      driver,
      get serverPid() {
        return host.serverPid;
      },
      ended: image.ended.then(close).catch(() => {}),
      config: () => image.config(),
      stats: () => image.stats(),
      close,
    };
  } catch (error) {
    await close();
    throw signal?.aborted ? signal.reason : error;
  } finally {
    signal?.removeEventListener("abort", abort);
  }
}
