// Nydus v3.
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { run, start } from "../../testbed/process.js";
import { IMAGES } from "../catalog.js";
import { type Mounter, runInRoot, untilMounted, whileMounted } from "../launch.js";
import type { Job, Variant } from "../variants.js";
import { fetchBootstrap } from "./bootstrap.js";

export function nydus3(mode: "fuse" | "fanotify", { prefetch = false, flags = [] as string[] } = {}): Mounter {
  return async (bench, place, reference) => {
    const program = bench.peer("v3/nydus");
    const { bootstrap, ...registry } = await fetchBootstrap(reference, place.cache);
    const config = join(place.dir, "nydus.yaml");
    const settings = {
      backend: { type: "registry", config: { ...registry, insecure: true, timeout: 120 } },
      cache: { type: "local", config: { dir: place.cache } },
      prefetch: { enable: prefetch, threads: 10, full: false },
    };
    writeFileSync(config, JSON.stringify(settings));
    const paths = ["--config", config, "--bootstrap", bootstrap, "--mountpoint", place.path, "--log-dir", place.dir];
    return untilMounted(start([program, mode, ...paths, "--log-level", "error", ...flags]), place);
  };
}

export function nydusify3Command({ bench, source, target, dir }: Job, verb: string, flags: string[]): string[] {
  const images = ["--source", source, "--source-plain-http", "--target", target, "--target-plain-http"];
  const tools = ["--builder", bench.peer("v3/nydus"), "--work-dir", join(dir, "nydusify")];
  return [bench.peer("v3/nydusify"), verb, ...images, ...tools, ...flags];
}

export const nydus3Image: Variant = { tag: "v3", make: (job) => run(nydusify3Command(job, "convert", [])) };

export const nydus3SmallGroups: Variant = {
  tag: "v3-1m",
  make: (job) => run(nydusify3Command(job, "convert", ["--compress-size", String(1 << 20)])),
};

export function traced(from: Variant): Variant {
  return {
    tag: `${from.tag}-traced`,
    from,
    make(job) {
      const flags = ["--apiserver", `unix://${join(job.dir, "api.sock")}`];
      return whileMounted(job.bench, nydus3("fuse", { flags }), job.dir, job.source, async (root) => {
        await runInRoot(root, IMAGES[job.image].command);
        await run(nydusify3Command(job, "optimize", flags));
      });
    },
  };
}
