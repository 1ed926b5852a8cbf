// Mounts an image and runs it as a container.
import { mkdirSync, rmdirSync } from "node:fs";
import { dirname, join } from "node:path";
import { startHost } from "../daemon/host.js";
import type { MountOptions } from "../daemon/types.js";
import type { ImageSpec, ImageStats } from "../image/types.js";
import type { Log } from "../log.js";
import { scratchFolder } from "./scratch.js";
import type { Bundle } from "./start.js";
import type { Container, ContainerOptions } from "./types.js";

export interface RunOptions extends ContainerOptions, Pick<MountOptions, "driver"> {
  log?: Log | undefined;
  /** Gives up the start, or kills the container. */
  signal?: AbortSignal | undefined;
  /** Called when the container is started. */
  onStart?: ((container: Container) => void) | undefined;
  /** Report what was fetched and waited for. */
  stats?: boolean | undefined;
}

export interface RunResult {
  /** The exit status, or 128 plus the number of the signal that ended it. */
  status: number;
  stats: ImageStats | undefined;
}

/** Runs an image to its end, and leaves nothing behind but the cache. It needs root, and crun or runc. */
export async function runContainer(spec: ImageSpec, options: RunOptions = {}): Promise<RunResult> {
  const { signal } = options;
  signal?.throwIfAborted();
  const host = await startHost({ log: options.log });
  let bundle: Bundle | undefined;
  let container: Container | undefined;
  let folder: string | undefined;
  const abort = () => (container ? container.kill("SIGKILL") : void host.close().catch(() => {}));
  signal?.addEventListener("abort", abort);
  try {
    signal?.throwIfAborted();
    const opening = host.open(spec);
    // The host's own faults come first.
    opening.catch(() => {});
    bundle = await (await import("./start.js")).prepareContainer(options);
    folder = join(scratchFolder(), "image");
    mkdirSync(folder);
    const image = await opening;
    const [config] = await Promise.all([image.config(), image.mount(folder, { driver: options.driver, rootfs: true })]);
    container = await bundle.start(folder, config);
    if (signal?.aborted) abort();
    options.onStart?.(container);
    const status = await container.exited;
    return { status, stats: options.stats ? await image.stats() : undefined };
  } catch (error) {
    container?.kill("SIGKILL");
    await container?.exited.catch(() => {});
    throw signal?.aborted ? signal.reason : error;
  } finally {
    signal?.removeEventListener("abort", abort);
    await bundle?.remove();
    await host.close();
    if (folder) for (const path of [folder, dirname(folder)]) rmdirSync(path);
  }
}
