// The cache's disk: a small tmpfs that the drill fills, and whose files it damages while nothing is mounted.
import { execFileSync } from "node:child_process";
import { mkdirSync, readdirSync, readFileSync, rmSync, statSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { hasCode } from "#src/errors.js";
import { run } from "../testbed/process.js";
import { pick, type Random } from "../testbed/random.js";

const DISK_BYTES = 96 * 2 ** 20;

function edit(path: string, change: (bytes: Buffer) => void): void {
  const bytes = readFileSync(path);
  if (bytes.length > 0) change(bytes);
  writeFileSync(path, bytes);
}

const DAMAGES: ((path: string, random: Random) => void)[] = [
  () => {},
  (path) => rmSync(path),
  (path, random) => truncateSync(path, random(statSync(path).size + 1)),
  (path) => edit(path, (bytes) => bytes.fill(0)),
  // Power was lost: some pages never reached the disk.
  (path, random) =>
    edit(path, (bytes) => {
      for (let at = 0; at < bytes.length; at += 4096) if (random(20) === 0) bytes.subarray(at, at + 4096).fill(0);
    }),
  (path, random) =>
    edit(path, (bytes) => {
      for (let at = random(Math.min(bytes.length, 9000)); at < bytes.length; at += 1 + random(50_000)) bytes[at] ^= 1;
    }),
];

export class Disk {
  readonly cacheDir: string;
  readonly #ballast: string;

  private constructor(dir: string) {
    this.cacheDir = join(dir, "cache");
    this.#ballast = join(dir, "ballast");
  }

  static async mount(dir: string): Promise<Disk> {
    mkdirSync(dir);
    await run(["mount", "-t", "tmpfs", "-o", `size=${DISK_BYTES}`, "drill", dir]);
    mkdirSync(join(dir, "cache"));
    return new Disk(dir);
  }

  /** Takes all the room but `spare` bytes. */
  fill(spare: number): void {
    try {
      writeFileSync(this.#ballast, Buffer.alloc(DISK_BYTES + 1));
    } catch (error) {
      if (!hasCode(error, "ENOSPC")) throw error;
    }
    truncateSync(this.#ballast, Math.max(0, statSync(this.#ballast).size - spare));
  }

  free(): void {
    rmSync(this.#ballast);
  }

  /** Damages most files. Blobs also lose their first two thirds, so that the next mount needs its registry. */
  damage(random: Random): void {
    const names = readdirSync(this.cacheDir, { recursive: true, encoding: "utf8" }).sort();
    for (const path of names.map((name) => join(this.cacheDir, name))) {
      if (!statSync(path).isFile()) continue;
      pick(random, DAMAGES)(path, random);
      const size = statSync(path, { throwIfNoEntry: false })?.size;
      if (size && /\/blob-\w+\.data$/.test(path)) {
        execFileSync("fallocate", ["--punch-hole", "--length", String(Math.ceil((size * 2) / 3)), path]);
      }
    }
  }
}
