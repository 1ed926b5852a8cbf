// A container on a folder that holds its image. The folder is touched only from other threads and processes, so this
// process may be the one that serves it.
import { chmodSync, chownSync, copyFileSync, existsSync, mkdirSync, statfsSync, writeFileSync } from "node:fs";
import { rm, stat } from "node:fs/promises";
import { join, posix, resolve } from "node:path";
import { describeError, hasCode, LazuliError } from "../errors.js";
import { isRoot } from "../mount/dev-fuse.js";
import { detach, MountFlag, mount } from "../native/mounts.js";
import type { ImageConfig } from "../oci/types.js";
import { checkTerminal, findRuntime, runBundle } from "./runtime.js";
import { runtimeSpec } from "./runtime-spec.js";
import { scratchFolder } from "./scratch.js";
import type { Container, ContainerOptions, Volume } from "./types.js";
import { resolveUser } from "./user.js";

const OVERLAYFS_MAGIC = 0x794c7630;

/** A container that lacks only its image. */
export interface Bundle {
  /** Starts it on the folder `image`. From then on the bundle is removed when the container ends, or fails to start. */
  start(image: string, config: ImageConfig | undefined): Promise<Container>;
  /** Does nothing the second time. */
  remove(): Promise<void>;
}

/** Checks the host and the options, and does what needs no image. */
export async function prepareContainer(options: ContainerOptions = {}): Promise<Bundle> {
  if (!isRoot()) throw new LazuliError("HOST", "running a container needs root", { remedy: "Use sudo." });
  const runtime = findRuntime(options.runtime);
  if (options.tty) checkTerminal(options);
  const binds = (options.volumes ?? []).map(checkVolume);
  const folder = scratchFolder();
  const [root, upper, work] = ["root", "upper", "work"].map((name) => join(folder, name));
  const mounts: string[] = [];

  let removing: Promise<void> | undefined;
  function remove(): Promise<void> {
    removing ??= (async () => {
      for (const path of mounts.reverse()) await detach(path);
      await rm(folder, { recursive: true, force: true });
    })();
    return removing;
  }

  async function orRemove<T>(step: () => Promise<T>): Promise<T> {
    try {
      return await step();
    } catch (cause) {
      await remove();
      if (cause instanceof LazuliError) throw cause;
      const remedy = "See 'lazuli doctor'.";
      throw new LazuliError("HOST", `cannot set up the container: ${describeError(cause)}`, { remedy, cause });
    }
  }

  await orRemove(async () => {
    // An overlay cannot write to another, as it would have to inside a container.
    if (statfsSync(folder).type === OVERLAYFS_MAGIC) {
      await mount("lazuli", folder, "tmpfs", 0, "mode=700");
      mounts.push(folder);
    }
    for (const path of [root, upper, work]) mkdirSync(path);
    for (const target of ["/etc/resolv.conf", "/etc/hosts"]) {
      if (!existsSync(target) || binds.some((bind) => bind.target === target)) continue;
      const source = join(folder, posix.basename(target));
      copyFileSync(target, source);
      binds.push({ source, target });
    }
  });

  async function start(image: string, config: ImageConfig | undefined): Promise<Container> {
    // The overlay's root takes its owner and mode from the upper folder.
    const { uid, gid, mode } = await stat(image);
    chownSync(upper, uid, gid);
    chmodSync(upper, mode);
    await mountOverlay(resolve(image), upper, work, root);
    mounts.push(root);
    const settings = config?.config ?? {};
    const user = await resolveUser(root, options.user ?? settings.User ?? "");
    writeFileSync(join(folder, "config.json"), JSON.stringify(runtimeSpec(root, settings, user, binds, options)));
    const { exited, kill } = runBundle(runtime, folder, options);
    return { exited: exited.finally(remove), kill };
  }

  return { start: (image, config) => orRemove(() => start(image, config)), remove };
}

/** Runs a container on the folder `image`, which it does not change. */
export async function startContainer(
  image: string,
  config: ImageConfig | undefined,
  options?: ContainerOptions,
): Promise<Container> {
  return (await prepareContainer(options)).start(image, config);
}

function checkVolume({ source, target, readOnly }: Volume): Volume {
  if (!existsSync(source)) throw new LazuliError("NOT_FOUND", `the volume ${source} does not exist`);
  if (!posix.isAbsolute(target) || posix.resolve(target) === "/") {
    throw new LazuliError("USAGE", `a volume goes on an absolute path other than /, not on "${target}"`);
  }
  return { source: resolve(source), target: posix.resolve(target), readOnly };
}

/** The image's device nodes do not work: nothing else would keep them from the host's disks. */
async function mountOverlay(lowerdir: string, upperdir: string, workdir: string, path: string): Promise<void> {
  const folders = Object.entries({ lowerdir, upperdir, workdir });
  const options = folders.map(([name, folder]) => `${name}=${folder.replace(/[\\,:]/g, "\\$&")}`).join(",");
  const mountWith = (more: string) => mount("lazuli", path, "overlay", MountFlag.NODEV, options + more);
  // Without `volatile` (Linux 5.10), unmounting syncs the whole file system below what is about to be deleted.
  await mountWith(",volatile").catch((error) => (hasCode(error, "EINVAL") ? mountWith("") : Promise.reject(error)));
}
