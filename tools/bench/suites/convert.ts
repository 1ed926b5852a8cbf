// Conversion from one registry to another on loopback, with an empty cache.
import { existsSync } from "node:fs";
import { rename } from "node:fs/promises";
import { join } from "node:path";
import { pushImage, startDockerRegistry } from "../../testbed/docker-registry.js";
import { type Child, finish, run, start } from "../../testbed/process.js";
import { MAIN_IMAGES } from "../catalog.js";
import { lazuliCommand } from "../contenders/lazuli.js";
import { nydusifyCommand } from "../contenders/nydus.js";
import { nydusify3Command } from "../contenders/nydus3.js";
import { measured } from "../measure.js";
import type { Bench, Contender, Suite } from "../types.js";
import { type Job, original, preload, prepared, readManifest } from "../variants.js";

/** The storage of a registry that holds nothing but `name`. */
async function storageWith(bench: Bench, name: string): Promise<string> {
  const storage = join(bench.work, `registry-${name.split(":")[0]}`);
  if (existsSync(storage)) return storage;
  const registry = await startDockerRegistry(`${storage}.partial`);
  await pushImage(`docker://${bench.registry.host}/${name}`, `${registry.host}/${name}`);
  await registry.stop();
  await run(["rm", registry.configFile]);
  await rename(`${storage}.partial`, storage);
  return storage;
}

async function storedBytes(storage: string): Promise<number> {
  const sizes = await run(["find", storage, "-name", "data", "-printf", "%s\\n"]);
  return sizes.split("\n").reduce((sum, size) => sum + Number(size), 0);
}

function converting(id: string, label: string, command: (job: Job) => string[]): Contender {
  return {
    id,
    label,
    async prepare(bench, image) {
      const name = await prepared(bench, image, original);
      const layers = (await readManifest(bench, image, original))?.layers ?? [];
      const sourceBytes = layers.reduce((sum, { size }) => sum + size, 0);
      // An index is of no use without the layers that it points into, so it is written beside them.
      const seed = id.endsWith("zran") && (await storageWith(bench, name));
      return async (dir) => {
        const storage = join(dir, "registry");
        if (seed) await run(["cp", "-al", seed, storage]);
        const registry = await startDockerRegistry(storage);
        try {
          await preload(bench, image, original);
          const before = await storedBytes(storage);
          const argv = command({
            bench,
            image,
            dir,
            source: `${bench.registry.host}/${name}`,
            target: `${registry.host}/${image}:new`,
          });
          let child: Child | undefined;
          const figures = await measured(
            () => child?.pid,
            () => {
              child = start(argv);
              return finish(child);
            },
          );
          const written = (await storedBytes(storage)) - before;
          return { ...figures, megabytes: written / 1e6, share: (100 * written) / sourceBytes };
        } finally {
          await registry.stop();
        }
      };
    },
  };
}

export const convert: Suite = {
  id: "convert",
  title: "Conversion",
  images: MAIN_IMAGES,
  links: ["loopback"],
  contenders: [
    converting("nydus", "Nydus v2", (job) => nydusifyCommand(job, [])),
    { ...converting("v3", "Nydus v3", (job) => nydusify3Command(job, "convert", [])), defaultOn: [] },
    converting("lazuli", "Lazuli", (job) => lazuliCommand(job, "convert")),
    converting("nydus-zran", "Nydus v2 `--oci-ref`", (job) => nydusifyCommand(job, ["--oci-ref"])),
    converting("lazuli-zran", "Lazuli `--oci-ref`", (job) => lazuliCommand(job, "convert", ["--oci-ref"])),
  ],
  metrics: {
    seconds: "Seconds",
    megabytes: "MB written",
    share: "Written, as % of the source",
    memory: "Peak memory (PSS), MB",
  },
  ratios: [
    { label: "Time: Nydus v2 / Lazuli", value: ({ of }) => of("nydus") / of("lazuli") },
    { label: "Size: Lazuli / Nydus v2", value: ({ of }) => of("lazuli", "megabytes") / of("nydus", "megabytes") },
    { label: "Time with `--oci-ref`: Nydus v2 / Lazuli", value: ({ of }) => of("nydus-zran") / of("lazuli-zran") },
  ],
};
