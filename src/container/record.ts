// Records what a program uses of an image. The image is served over plain FUSE without readahead, so that the kernel
// asks for exactly what the program touches.
import { mkdirSync, rmSync } from "node:fs";
import { join } from "node:path";
import { LazuliError } from "../errors.js";
import type { Recording } from "../format/recording.js";
import type { Image } from "../image/types.js";
import { imageHandler, type Observer } from "../mount/fuse/image.js";
import { mountHandler } from "../mount/in-process.js";
import { scratchFolder } from "./scratch.js";
import { startContainer } from "./start.js";
import type { ContainerOptions } from "./types.js";

export interface RecordOptions extends ContainerOptions {
  /** Stop recording, and the container, after this long. */
  durationMs?: number | undefined;
  /** Or as soon as a line of its output matches. */
  until?: RegExp | undefined;
  /**
   * Record what this does with the mounted folder, in place of a container. This process serves the folder, so it
   * must not touch it synchronously, nor spawn a program straight from it.
   */
  exercise?: ((folder: string) => Promise<unknown>) | undefined;
  signal?: AbortSignal | undefined;
}

function observe(rootNid: number, uses: Recording): Observer {
  const paths = new Map([[rootNid, ""]]);
  const pathOf = (nid: number) => paths.get(nid) || "/";
  return {
    lookup(directory, name, nid) {
      const path = `${paths.get(directory.nid)}/${name}`;
      if (nid !== undefined && !paths.has(nid)) paths.set(nid, path);
      uses.push({ path });
    },
    readdir({ nid }) {
      if (uses.at(-1)?.path !== pathOf(nid) || !uses.at(-1)?.listed) uses.push({ path: pathOf(nid), listed: true });
    },
    // Its lookup already stands for its target.
    readlink() {},
    read({ nid, size }, offset, length) {
      const last = uses.at(-1);
      if (last?.path === pathOf(nid) && last.read && last.read[0] + last.read[1] === offset) last.read[1] += length;
      else uses.push({ path: pathOf(nid), read: [offset, length, size] });
    },
  };
}

export async function record(image: Image, options: RecordOptions): Promise<Recording> {
  const uses: Recording = [];
  const handler = imageHandler(image, {
    observer: observe(image.tree.rootNid, uses),
    readahead: 0,
    readdirPlus: false,
  });
  const scratch = scratchFolder();
  try {
    mkdirSync(join(scratch, "image"));
    const mounted = await mountHandler(handler, join(scratch, "image"), { rootfs: !options.exercise });
    try {
      if (!options.exercise) return await recordContainer(image, mounted.path, uses, options);
      await options.exercise(mounted.path);
      return uses;
    } finally {
      await mounted.close();
    }
  } finally {
    rmSync(scratch, { recursive: true, force: true });
  }
}

async function recordContainer(image: Image, folder: string, uses: Recording, options: RecordOptions) {
  const { until, durationMs, signal } = options;
  let recorded: Recording | undefined;
  const stop = () => {
    recorded ??= structuredClone(uses);
    container.kill("SIGKILL");
  };
  const onLine: ContainerOptions["onLine"] = (line, stream) => {
    options.onLine?.(line, stream);
    if (until && line.search(until) >= 0) stop();
  };
  signal?.throwIfAborted();
  const container = await startContainer(folder, await image.config(), { ...options, onLine });
  const timer = durationMs === undefined ? undefined : setTimeout(stop, durationMs);
  signal?.addEventListener("abort", stop);
  if (signal?.aborted) stop();
  const status = await container.exited.finally(() => {
    clearTimeout(timer);
    signal?.removeEventListener("abort", stop);
  });
  signal?.throwIfAborted();
  if (recorded) return recorded;
  if (status === 0 && !until) return uses;
  const how = `the command exited with status ${status}${until ? ` before any line matched ${until}` : ""}`;
  throw new LazuliError("USAGE", `${how}, so nothing was published`, { remedy: "Record a run that starts well." });
}
