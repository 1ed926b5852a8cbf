// The forms of an image that contenders start from, made once and kept in the benchmark's registry.
import { dirname, join } from "node:path";
import type { Manifest } from "#src/oci/types.js";
import { pushImage } from "../testbed/docker-registry.js";
import { run } from "../testbed/process.js";
import { withTempDir } from "../testbed/scratch.js";
import { buildImage } from "./images.js";
import type { Bench } from "./types.js";

export interface Job {
  bench: Bench;
  image: string;
  /** References in the benchmark's registry. */
  source: string;
  target: string;
  /** A new folder, deleted afterwards. */
  dir: string;
}

export interface Variant {
  tag: string;
  /** What it is made from. Default: the original. */
  from?: Variant;
  make(job: Job): Promise<unknown>;
}

export const MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json";

export const original: Variant = {
  tag: "latest",
  async make({ bench, image, target }) {
    await pushImage(`oci:${await buildImage(join(bench.work, "images"), image)}:latest`, target);
  },
};

export async function readManifest(bench: Bench, image: string, variant: Variant): Promise<Manifest | undefined> {
  const url = `http://${bench.registry.host}/v2/${image}/manifests/${variant.tag}`;
  const response = await fetch(url, { headers: { accept: MANIFEST_TYPE } });
  return response.ok ? ((await response.json()) as Manifest) : undefined;
}

const redone = new Set<string>();

/** Makes the variant unless the registry has it. Returns its name there, without the host. */
export async function prepared(bench: Bench, image: string, variant: Variant): Promise<string> {
  const name = `${image}:${variant.tag}`;
  const stale = bench.redo && variant.tag.startsWith("lazuli") && !redone.has(name);
  if (stale || !(await readManifest(bench, image, variant))) {
    const from = variant === original ? name : await prepared(bench, image, variant.from ?? original);
    const [source, target] = [from, name].map((each) => `${bench.registry.host}/${each}`);
    console.error(`making ${name}`);
    await withTempDir((dir) => variant.make({ bench, image, source, target, dir }), bench.scratch);
    redone.add(name);
  }
  return name;
}

/** Reads the variant's layers into memory, so that no run waits for the registry's disk. */
export async function preload(bench: Bench, image: string, variant: Variant): Promise<void> {
  const blobs = join(dirname(bench.registry.configFile), "docker/registry/v2/blobs/sha256");
  // An index into gzip layers is read together with those layers.
  const variants = variant.tag.includes("zran") ? [variant, original] : [variant];
  const manifests = await Promise.all(variants.map((each) => readManifest(bench, image, each)));
  const hexes = manifests.flatMap((manifest) => manifest?.layers ?? []).map(({ digest }) => digest.split(":")[1]);
  await run([
    "sh",
    "-c",
    'cat "$@" >/dev/null',
    "sh",
    ...hexes.map((hex) => join(blobs, hex.slice(0, 2), hex, "data")),
  ]);
}
