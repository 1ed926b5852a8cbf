// The holder: keeps every session's descriptors, so that no mount ends when its server does.
import type { ChildProcess } from "node:child_process";
import { chmodSync, mkdirSync } from "node:fs";
import { resolve } from "node:path";
import { silent } from "../log.js";
import type { Held } from "./handover.js";
import { HeldImage } from "./held-image.js";
import { Supervisor } from "./supervisor.js";
import type { HostOptions, MountHost } from "./types.js";

export async function hold(child: ChildProcess, { stateDir, log = silent }: HostOptions): Promise<MountHost> {
  const images = new Map<number, HeldImage>();
  let socket: string | undefined;
  let latestId = 0;

  const server = new Supervisor(child, {
    log,
    ended: (id) => images.get(id)?.forget(),
    refused: (id, error) => images.get(id)?.refuse(error),
    restore() {
      for (const image of images.values()) image.reopen();
      for (const image of images.values()) image.resume();
      if (socket) server.tell("listen", { path: socket });
    },
  });

  function add(held: Held): HeldImage {
    const { id } = held.record;
    const image = new HeldImage(held, server, log, () => images.delete(id));
    images.set(id, image);
    latestId = Math.max(latestId, id);
    return image;
  }

  async function letGo(wait: boolean): Promise<void> {
    const stopped = server.stop(wait);
    for (const image of images.values()) image.letGo();
    await stopped;
  }

  async function takeOver(folder: string): Promise<void> {
    mkdirSync(folder, { recursive: true, mode: 0o700 });
    chmodSync(folder, 0o700);
    const path = resolve(folder, "server.sock");
    const takeover = await (await import("./handover.js")).takeMounts(path);
    // The old server serves on while the new one gets ready, which keeps the pause short.
    await server.call("ping", {});
    await takeover.retire();
    for (const held of takeover.images) {
      const image = add(held);
      image.reopen();
      image.resume();
    }
    await server.call("listen", { path });
    socket = path;
  }

  if (stateDir !== undefined) {
    await takeOver(stateDir).catch(async (error) => {
      await letGo(false);
      throw error;
    });
  }

  return {
    get images() {
      return [...images.values()].filter((image) => image.isOpen);
    },
    get serverPid() {
      return server.pid;
    },
    async open(spec) {
      server.suspects.throwIfRefused(spec);
      const id = ++latestId;
      return add({ record: { id, pinned: await server.call("open", { id, spec }) }, session: undefined });
    },
    async detach() {
      // Its answer shows that the server has all that was sent before.
      await server.call("ping", {}).catch(() => {});
      await letGo(false);
    },
    async close() {
      const results = await Promise.allSettled([...images.values()].map((image) => image.close()));
      await letGo(images.size === 0);
      for (const result of results) if (result.status === "rejected") throw result.reason;
    },
  };
}
