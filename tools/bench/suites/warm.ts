// Reads of an image that is wholly in the cache: the first time after a mount, and again.
import { existsSync } from "node:fs";
import { rename, rm } from "node:fs/promises";
import { join } from "node:path";
import { run } from "../../testbed/process.js";
import { tempDir } from "../../testbed/scratch.js";
import { IMAGES } from "../catalog.js";
import { lazuliImage, lazuliMount } from "../contenders/lazuli.js";
import { nydusd, nydusImage } from "../contenders/nydus.js";
import { nydus3, nydus3Image } from "../contenders/nydus3.js";
import { buildImage } from "../images.js";
import { leaveRoot, type Mounter, runInRoot, whileMounted } from "../launch.js";
import { timed } from "../measure.js";
import type { Cell, Contender, Figures, Suite } from "../types.js";
import { prepared, type Variant } from "../variants.js";

const shell = (script: string, root: string) => run(["bash", "-o", "pipefail", "-c", script], { cwd: root });

const JOBS = {
  find: (root: string) => shell("find . -printf '%p %s %m %T@\\n' >/dev/null", root),
  // tar reads nothing when it writes to /dev/null.
  tar: (root: string) => shell("tar c . | wc -c", root),
  start: (root: string, image: string) => runInRoot(root, IMAGES[image].command),
};

/** Times each job twice in a root of its own, which `inRoot` provides. */
async function timeJobs(image: string, inRoot: (use: (root: string) => Promise<void>) => Promise<unknown>) {
  const figures: Figures = {};
  for (const [name, job] of Object.entries(JOBS)) {
    await inRoot(async (root) => {
      for (const metric of [name, `${name}-again`]) {
        figures[metric] = await timed(() => job(root, image)).finally(() => leaveRoot(root));
      }
    });
  }
  return figures;
}

function mounted(id: string, label: string, variant: Variant, mounter: Mounter): Contender {
  return {
    id,
    label,
    async prepare(bench, image) {
      const reference = `${bench.registry.host}/${await prepared(bench, image, variant)}`;
      const dir = tempDir(bench.scratch);
      const inRoot = (use: (root: string) => Promise<unknown>) => whileMounted(bench, mounter, dir, reference, use);
      let filled: Promise<unknown> | undefined;
      return async () => {
        filled ??= inRoot(JOBS.tar).then(() => run(["sync", "--file-system", dir]));
        await filled;
        return timeJobs(image, inRoot);
      };
    },
  };
}

const unpacked: Contender = {
  id: "unpacked",
  label: "Unpacked on the host's disk",
  async prepare(bench, image) {
    const root = join(bench.work, `unpacked-${image}`);
    if (!existsSync(root)) {
      const layout = await buildImage(join(bench.work, "images"), image);
      await rm(`${root}.partial`, { recursive: true, force: true });
      await run(["umoci", "raw", "unpack", "--image", `${layout}:latest`, `${root}.partial`]);
      await rename(`${root}.partial`, root);
    }
    return async () => {
      await JOBS.tar(root);
      return timeJobs(image, (use) => use(root));
    };
  },
};

const METRICS = Object.fromEntries(
  Object.keys(JOBS).flatMap((name) => [
    [name, `\`${name}\`, s`],
    [`${name}-again`, `\`${name}\` again, s`],
  ]),
);

const ratio = (metric: string, label: string, theirs: string, ours: string) => ({
  label: `${METRICS[metric].replace(", s", "")}: ${label}`,
  value: ({ of }: Cell) => of(theirs, metric) / of(ours, metric),
});

export const warm: Suite = {
  id: "warm",
  title: "Warm reads",
  images: ["python"],
  links: ["loopback"],
  contenders: [
    unpacked,
    mounted("nydus", "Nydus v2, FUSE", nydusImage, nydusd()),
    { ...mounted("v3", "Nydus v3, FUSE", nydus3Image, nydus3("fuse")), defaultOn: [] },
    mounted("lazuli", "Lazuli, EROFS", lazuliImage, lazuliMount("--driver", "erofs")),
    mounted("lazuli-fuse", "Lazuli, FUSE", lazuliImage, lazuliMount("--driver", "fuse")),
  ],
  metrics: METRICS,
  ratios: [
    ...Object.keys(JOBS).map((job) => ratio(job, "Nydus v2 / Lazuli EROFS", "nydus", "lazuli")),
    ...Object.keys(JOBS).map((job) => ratio(`${job}-again`, "unpacked / Lazuli EROFS", "unpacked", "lazuli")),
    ...Object.keys(METRICS).map((metric) => ratio(metric, "Nydus v2 / Lazuli FUSE", "nydus", "lazuli-fuse")),
  ],
};
