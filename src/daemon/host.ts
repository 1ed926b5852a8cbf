import { spawnServer } from "./spawn.js";
import type { HostOptions, MountHost } from "./types.js";

/** Starts a serving process, and holds the mounts that it serves. The process stays alive until the host is closed. */
export async function startHost(options: HostOptions = {}): Promise<MountHost> {
  // The server boots while this process loads the rest.
  const child = spawnServer();
  try {
    return await (await import("./holder.js")).hold(child, options);
  } catch (error) {
    child.kill("SIGKILL");
    throw error;
  }
}
