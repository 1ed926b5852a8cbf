// An image inside a QEMU guest, over virtio-fs. The guest's CPU is emulated, so its own work is most of each figure.
import { existsSync } from "node:fs";
import { rm } from "node:fs/promises";
import { join } from "node:path";
import { fetchKernel, startGuest } from "../../testbed/guest.js";
import { start } from "../../testbed/process.js";
import { IMAGES, PATH } from "../catalog.js";
import { lazuliImage, recorded } from "../contenders/lazuli.js";
import { nydusd, nydusHinted, nydusImage } from "../contenders/nydus.js";
import { type Mounter, makePlace } from "../launch.js";
import { timed } from "../measure.js";
import type { Bench, Cell, Contender, Figures, Suite } from "../types.js";
import { preload, prepared, type Variant } from "../variants.js";

/** Later kernels refuse nydusd's answers, whose length it gives as 0. */
const KERNEL = "linux-image-6.1.0-47-cloud-amd64";

const kernelDir = (bench: Bench) => join(bench.work, KERNEL);
const quoted = (word: string) => `'${word.replaceAll("'", "'\\''")}'`;

const lazuli: Mounter = async (bench, { cache, path }, reference) => {
  const server = start([...bench.lazuli, "mount", reference, "--virtiofs", path, "--cache-dir", cache]);
  return { server, ready: server.until(() => existsSync(path), 1) };
};

function jobsOf(image: string, all: boolean): Record<string, string> {
  const command = IMAGES[image].command.map(quoted).join(" ");
  const run = `mount -t proc proc /mnt/proc; env -i PATH=${PATH} HOME=/root /bin/chroot /mnt /usr/bin/env ${command}`;
  return all ? { run, walk: "find /mnt/usr -size +16384k >/large", read: "cat $(cat /large) >/dev/null" } : { run };
}

/** Starts a server on the cache in `dir`, then a guest, and times each step. */
async function boot(bench: Bench, mounter: Mounter, dir: string, reference: string, jobs: Record<string, string>) {
  const place = { ...(await makePlace(dir)), path: join(dir, "device.sock") };
  await rm(place.path, { force: true });
  const began = performance.now();
  const { server, ready } = await mounter(bench, place, reference);
  try {
    await ready;
    const seconds: Figures = { serve: (performance.now() - began) / 1000 };
    const steps = Object.entries({ boot: "", ...jobs });
    const script = steps.map(([name, line]) => `${line}\nread -r times </proc/stat; echo STEP-${name} $times\n`);
    const options = { dir, socket: place.path, kernelDir: kernelDir(bench), memory: "1G", timeoutMs: 600_000 };
    const guest = await startGuest({ ...options, script: script.join("") });
    const stepDone = (name: string) => guest.printed(new RegExp(`STEP-${name} cpu \\d+ \\d+ \\d+ (\\d+) (\\d+) `));
    for (const [name] of steps) seconds[name] = await timed(() => stepDone(name));
    // The guest has one CPU and one job, so it is idle just when it waits for the device.
    const idleAfter = (name: string) =>
      stepDone(name).then(([, idle, ioWait]) => (Number(idle) + Number(ioWait)) / 100);
    seconds.idle = (await idleAfter("run")) - (await idleAfter("boot"));
    await guest.stop();
    return seconds;
  } finally {
    await server.stop();
  }
}

/** A guest on an empty cache and, with `reads`, another on the cache that it leaves. */
function contender(id: string, label: string, variant: Variant, mounter: Mounter, reads: boolean): Contender {
  return {
    id,
    label,
    defaultOn: ["wan"],
    async prepare(bench, image) {
      await fetchKernel(kernelDir(bench), KERNEL);
      const name = await prepared(bench, image, variant);
      return async (dir, link) => {
        await preload(bench, image, variant);
        const once = () => boot(bench, mounter, dir, `${link.host}/${name}`, jobsOf(image, reads));
        const cold = await once();
        const started = { seconds: cold.serve + cold.boot + cold.run, waited: cold.serve + cold.idle };
        if (!reads) return started;
        const warm = await once();
        return { ...started, "walk-cold": cold.walk, walk: warm.walk, "read-cold": cold.read, read: warm.read };
      };
    },
  };
}

const METRICS = {
  seconds: "Cold start with the guest's boot, s",
  waited: "Of that, waiting on the image, s",
  "read-cold": "Sequential read, empty cache, s",
  read: "Sequential read, cached, s",
  "walk-cold": "Tree walk, empty cache, s",
  walk: "Tree walk, cached, s",
};

export const guest: Suite = {
  id: "guest",
  title: "In a virtio-fs guest",
  images: ["node"],
  links: ["slow", "wan", "lan"],
  contenders: [
    contender("nydus", "Nydus v2", nydusImage, nydusd({ virtiofs: true }), true),
    contender("nydus-hints", "Nydus v2, hints", nydusHinted, nydusd({ virtiofs: true, prefetch: "hints" }), false),
    contender("lazuli", "Lazuli", lazuliImage, lazuli, true),
    contender("lazuli-recorded", "Lazuli, recorded", recorded(lazuliImage), lazuli, false),
  ],
  metrics: METRICS,
  ratios: [
    ...Object.entries(METRICS).map(([metric, caption]) => ({
      label: `${caption.replace(/, s$/, "")}: Nydus v2 / Lazuli`,
      value: ({ of }: Cell) => of("nydus", metric) / of("lazuli", metric),
    })),
    {
      label: "Waiting on the image: best Nydus v2 / Lazuli recorded",
      value: ({ of, best }) => best(["nydus", "nydus-hints"], "waited") / of("lazuli-recorded", "waited"),
    },
  ],
};
