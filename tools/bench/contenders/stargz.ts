// eStargz and stargz-snapshotter.
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { startContainerd } from "../../testbed/containerd.js";
import { run, start } from "../../testbed/process.js";
import type { Snapshotter } from "../launch.js";
import type { Variant } from "../variants.js";

export const stargzSnapshotter: Snapshotter = {
  name: "stargz",
  async start(bench, { dir, socket }) {
    const config = join(dir, "stargz.toml");
    await writeFile(config, "no_background_fetch = true\nno_prometheus = true\nprefetch_timeout_sec = 120\n");
    const paths = ["--address", socket, "--root", join(dir, "stargz"), "--config", config];
    return start([bench.peer("containerd-stargz-grpc"), ...paths, "--log-level", "error"]);
  },
};

function converted(tag: string, ...verb: string[]): Variant {
  return {
    tag,
    async make({ bench, source, target, dir }) {
      const program = bench.peer("ctr-remote");
      const containerd = await startContainerd(dir, { binDir: bench.containerdDir });
      try {
        await containerd.ctr(["images", "pull", "--plain-http", source]);
        const flags = ["--oci", "--estargz-compression-level", "6"];
        await run([program, "--address", containerd.socket, "images", ...verb, ...flags, source, target]);
        await containerd.ctr(["images", "push", "--plain-http", target]);
      } finally {
        await containerd.stop();
      }
    },
  };
}

export const estargz = converted("estargz", "convert", "--estargz");
export const estargzOptimized = converted(
  "estargz-optimized",
  "optimize",
  "--period",
  "60",
  "--dns-nameservers",
  "127.0.0.1",
);
