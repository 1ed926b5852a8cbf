// The drill's image, and the folder that it was made from.
import { mkdirSync, writeFileSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { optimize } from "#src/container/optimize.js";
import { convert } from "#src/convert/convert.js";
import { putPlainImage } from "../testbed/plain-image.js";
import { run } from "../testbed/process.js";
import { type Random, randomBytes } from "../testbed/random.js";
import type { Registry } from "../testbed/registry.js";

const MiB = 2 ** 20;

/** No reader touches it, so only a server can answer for it. */
export const PROBE = "probe";
export const FOLDERS = { large: "large", small: "small", names: "names" };

/** Random stretches that repeat, so that they compress, and that differ all the way. */
function content(random: Random, size: number): Buffer {
  const bytes = Buffer.alloc(size);
  for (let at = 0; at < size; at += 16384) bytes.fill(randomBytes(random, 1021), at, Math.min(size, at + 16384));
  return bytes;
}

/** Fills `source`, and returns two references to it: without a start-up pack, and with one. */
export async function publishSample(registry: Registry, source: string, random: Random): Promise<string[]> {
  for (const folder of Object.values(FOLDERS)) mkdirSync(join(source, folder), { recursive: true });
  const write = (path: string, bytes: Buffer) => writeFileSync(join(source, path), bytes);
  write(PROBE, content(random, 4096));
  for (let i = 0; i < 8; i++) write(`large/${i}`, content(random, 4 * MiB + random(MiB)));
  write("large/zeros", content(random, 5 * MiB).fill(0, MiB / 2, 4 * MiB));
  for (let i = 0; i < 200; i++) write(`small/${i}`, content(random, 1 + random(i % 2 ? 3000 : 40_000)));
  // Several times what one getdents returns, so that kills fall inside listings.
  for (let i = 0; i < 600; i++) write(`names/${`${i}-`.padEnd(100 + random(155), "n")}`, Buffer.alloc(0));
  await run(["tar", "-cf", `${source}.tar`, "--sort=name", "-C", source, "."]);
  await putPlainImage(registry, "drill", await readFile(`${source}.tar`));

  const [plain, lazy, packed] = ["latest", "lazy", "packed"].map((tag) => `${registry.host}/drill:${tag}`);
  const cacheDir = `${source}.cache`;
  await convert({ source: plain, target: lazy, cacheDir });
  const used = ["large/0", ...Array.from({ length: 50 }, (_, i) => `small/${i}`)];
  const exercise = (folder: string) => Promise.all(used.map((path) => readFile(join(folder, path))));
  await optimize({ source: lazy, target: packed, cacheDir, exercise });
  return [lazy, packed];
}
