// Lazuli, through its command line and with default settings.
import { join } from "node:path";
import { run, start } from "../../testbed/process.js";
import type { Mounter, Snapshotter } from "../launch.js";
import type { Job, Variant } from "../variants.js";

export function lazuliMount(...flags: string[]): Mounter {
  return async (bench, { cache, path }, reference) => {
    const server = start([...bench.lazuli, "mount", reference, path, "--cache-dir", cache, ...flags]);
    return { server, ready: server.printed(/\n/) };
  };
}

export const lazuliSnapshotter: Snapshotter = {
  name: "lazuli",
  async start(bench, { dir, socket, containerdSocket }) {
    const folders = ["--root", join(dir, "lazuli"), "--cache-dir", join(dir, "cache")];
    return start([
      ...bench.lazuli,
      "snapshotter",
      ...folders,
      "--address",
      socket,
      "--containerd-address",
      containerdSocket,
    ]);
  },
};

export function lazuliCommand({ bench, source, target, dir }: Job, verb: string, flags: string[] = []): string[] {
  return [...bench.lazuli, verb, "--source", source, "--target", target, "--cache-dir", join(dir, "cache"), ...flags];
}

export const lazuliImage: Variant = { tag: "lazuli", make: (job) => run(lazuliCommand(job, "convert")) };
export const lazuliZran: Variant = {
  tag: "lazuli-zran",
  make: (job) => run(lazuliCommand(job, "convert", ["--oci-ref"])),
};

/** With a start-up pack for the image's own command. */
export function recorded(from: Variant): Variant {
  return { tag: `${from.tag}-recorded`, from, make: (job) => run(lazuliCommand(job, "optimize")) };
}
