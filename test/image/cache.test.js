import assert from "node:assert/strict";
import { execFile, execFileSync } from "node:child_process";
import { hash } from "node:crypto";
import { chmodSync, mkdirSync, rmSync, statSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import { listCache, pruneCache } from "#src/image/cache/manage.js";
import { readFile } from "#src/image/files.js";
import { openImage } from "#src/image/open.js";
import { LAZULI } from "../support/cli.js";
import { noise, prose } from "../support/images.js";
import { needs } from "../support/needs.js";
import { eventually, KiB, MiB, testBed } from "./bed.js";

const lazuli = (...args) =>
  promisify(execFile)(LAZULI[0], [LAZULI[1], ...args], { encoding: "buffer", maxBuffer: 64 * MiB });

async function readOnce(bed, reference, path, spec) {
  const image = await bed.open(reference, spec);
  const data = await readFile(image, path);
  await image.close();
  return data;
}

describe("the cache", { timeout: 90_000 }, () => {
  test("what was read needs no registry again, by tag or by pin", async (t) => {
    const bed = await testBed(t);
    const data = prose(MiB);
    const reference = await bed.push("app", { data });
    const first = await bed.open(reference);
    await readFile(first, "data");
    await first.close();
    bed.registry.options.hook = () => ({ status: 503 });
    assert.ok((await readOnce(bed, reference, "data")).equals(data));
    assert.match(bed.events.at(-1).cause, /answered 503 .*\(tried for \d s\)/);
    await bed.registry.stop();
    assert.ok((await readOnce(bed, reference, "data")).equals(data));
    assert.match(bed.events.at(-1).message, /tag last named/);
    const again = await openImage(first.pinned);
    assert.ok((await readFile(again, "data").finally(() => again.close())).equals(data));
  });

  const damages = {
    zeroed: (path) => writeFileSync(path, Buffer.alloc(statSync(path).size)),
    "cut short": (path) => truncateSync(path, statSync(path).size >> 1),
    deleted: (path) => rmSync(path),
    "filled with noise": (path) => writeFileSync(path, noise(statSync(path).size, path.length)),
  };
  for (const [name, damage] of Object.entries(damages)) {
    test(`files that were ${name} are noticed and fetched again`, async (t) => {
      const bed = await testBed(t);
      const data = prose(700 * KiB);
      const reference = await bed.push("app", { data });
      await readOnce(bed, reference, "data", { cacheLimit: 64 * MiB });
      for (const pattern of [/\.data$/, /\.map$/, /\.(table|head|manifest|digest)$/, /usage|digests/, /\.\w+$/]) {
        const files = bed.cacheFiles(pattern);
        assert.ok(files.length > 0, String(pattern));
        files.forEach(damage);
        assert.ok((await readOnce(bed, reference, "data", { cacheLimit: 64 * MiB })).equals(data), String(pattern));
      }
    });
  }

  test("a file that is cut short under an open image is fetched again", async (t) => {
    const bed = await testBed(t);
    const data = prose(MiB);
    const image = await bed.open(await bed.push("app", { data }));
    await readFile(image, "data");
    for (const path of bed.cacheFiles(/blob-.*\.data$/)) truncateSync(path, 1000);
    assert.ok((await readFile(image, "data")).equals(data));
  });

  test("five times the limit passes through, while a live image keeps its data", async (t) => {
    const bed = await testBed(t);
    const cacheLimit = 8 * MiB;
    const kept = noise(MiB, "kept");
    const live = await bed.open(await bed.push("live", { kept }), { cacheLimit });
    await readFile(live, "kept");
    for (let i = 0; i < 14; i++) {
      const data = noise(3 * MiB, i);
      assert.ok((await readOnce(bed, await bed.push(`app${i}`, { data }), "data", { cacheLimit })).equals(data));
      assert.ok(bed.cacheBytes() <= cacheLimit, `${bed.cacheBytes()} bytes after image ${i}`);
    }
    const latest = await bed.traffic(() => readOnce(bed, `${bed.registry.host}/app13:1`, "data", { cacheLimit }));
    assert.ok(latest.bytes < 10 * KiB, "the latest image is still cached");
    await bed.registry.stop();
    assert.ok((await readFile(live, "kept")).equals(kept));
  });

  test("an image larger than the limit is served uncached", async (t) => {
    const bed = await testBed(t);
    const data = noise(12 * MiB);
    assert.ok((await readOnce(bed, await bed.push("app", { data }), "data", { cacheLimit: 2 * MiB })).equals(data));
    assert.ok(bed.cacheBytes() <= 2 * MiB);
  });

  test("on a full disk reads go on, and caching resumes by itself", needs("root"), async (t) => {
    const bed = await testBed(t);
    const files = { first: noise(2 * MiB, 1), second: noise(2 * MiB, 2) };
    const reference = await bed.push("app", files);
    mkdirSync(bed.cacheDir);
    execFileSync("mount", ["-t", "tmpfs", "-o", "size=8m", "lazuli-test", bed.cacheDir]);
    const filler = join(bed.cacheDir, "filler");
    assert.throws(() => writeFileSync(filler, Buffer.alloc(9 * MiB)), { code: "ENOSPC" });
    const image = await bed.open(reference, { cacheLimit: 100 * MiB });
    assert.ok((await readFile(image, "first")).equals(files.first));
    rmSync(filler);
    await sleep(1100);
    assert.ok((await readFile(image, "second")).equals(files.second));
    assert.ok((await image.stats()).localBytes >= 2 * MiB);
  });

  test("several processes share one cache", async (t) => {
    const bed = await testBed(t);
    const data = prose(12 * MiB);
    const reference = await bed.push("app", { data });
    const cat = () => lazuli("cat", reference, "/data", "--cache-dir", bed.cacheDir);
    for (const { stdout } of await Promise.all([cat(), cat(), cat()]))
      assert.equal(hash("sha256", stdout), hash("sha256", data));
    assert.ok((await bed.traffic(cat)).bytes < 10 * KiB);
  });

  test("unrelated images fetch a file that they share once", async (t) => {
    const bed = await testBed(t);
    const shared = noise(Number(process.env.SHARED_FILE_MIB ?? 5) * MiB);
    const one = await bed.push("one", { before: "1", shared });
    const other = await bed.push("other", { a: noise(9000, "a"), elsewhere: shared });
    await readOnce(bed, one, "shared");
    const { bytes } = await bed.traffic(async () =>
      assert.ok((await readOnce(bed, other, "elsewhere")).equals(shared)),
    );
    // The other image has a digest of its own for each frame.
    assert.ok(bytes < 20 * KiB + shared.length / 2000, `${bytes} bytes`);
  });

  test("what came with credentials is reused only with the same ones, and what is public by all", async (t) => {
    const bed = await testBed(t);
    const files = { secret: noise(MiB, "secret"), common: noise(MiB, "common") };
    const reference = await bed.push("app", files);
    const cost = async (path, username) => {
      bed.registry.options.auth = username && { type: "basic", username, password: "p" };
      const access = username && { credentials: { username, password: "p" } };
      return (await bed.traffic(() => readOnce(bed, reference, path, { access }))).bytes;
    };
    assert.ok((await cost("common")) >= MiB);
    assert.ok((await cost("common", "ann")) < 20 * KiB);
    assert.ok((await cost("secret", "ann")) >= MiB);
    assert.ok((await cost("secret", "ann")) < 20 * KiB);
    assert.ok((await cost("secret", "bob")) >= MiB);
    assert.ok((await cost("secret")) >= MiB);
  });

  test("nothing is written once an image is closed", async (t) => {
    const bed = await testBed(t);
    const reference = await bed.push("app", { data: "x" });
    for (let run = 0; run < 2; run++) await readOnce(bed, reference, "data");
    rmSync(join(bed.cacheDir, "v1/public"), { recursive: true });
    await sleep(20);
    assert.deepEqual(bed.cacheFiles(/public/), []);
  });

  test("it is private to its owner", async (t) => {
    const bed = await testBed(t);
    const reference = await bed.push("app", { data: "x" });
    await readOnce(bed, reference, "data");
    chmodSync(join(bed.cacheDir, "v1"), 0o777);
    await readOnce(bed, reference, "data");
    for (const path of bed.cacheFiles(/./)) assert.equal(statSync(path).mode & 0o077, 0, path);
  });

  test("list shows what is in use, and prune removes the rest", async (t) => {
    const bed = await testBed(t);
    const { cacheDir } = bed;
    const [idle, busy] = await Promise.all(
      ["idle", "busy"].map(async (name) => bed.serve(await bed.push(name, { data: noise(MiB, name) }))),
    );
    await Promise.all([idle, busy].map((image) => readFile(image, "data")));
    await eventually(t, () => listCache({ cacheDir }).images.length === 2);
    await idle.close();
    const inUse = Object.fromEntries(
      listCache({ cacheDir }).images.map(({ name, inUse }) => [name.split("/")[1], inUse]),
    );
    assert.deepEqual(inUse, { "idle:1": false, "busy:1": true });
    assert.equal(pruneCache({ cacheDir, keep: 100 * MiB }).freed, 0);
    assert.match(String((await lazuli("cache", "prune", "--cache-dir", cacheDir)).stdout), /^Freed 1\.\d MB/);
    const listed = String((await lazuli("cache", "list", "--cache-dir", cacheDir)).stdout);
    assert.match(listed, /busy:1 .* in use/);
    assert.doesNotMatch(listed, /idle:1/);
    await bed.registry.stop();
    assert.ok((await readFile(busy, "data")).equals(noise(MiB, "busy")));
  });

  test("an image that was only read is listed too, and pruning it leaves no index", async (t) => {
    const bed = await testBed(t);
    const reference = await bed.push("app", { data: noise(4 * MiB) });
    process.env.LAZULI_CACHE_DIR = bed.cacheDir;
    t.after(() => delete process.env.LAZULI_CACHE_DIR);
    const image = await openImage(reference);
    await readFile(image, "data");
    await image.close();
    assert.equal(listCache().images[0].name, reference);
    assert.ok(pruneCache().size < 32 * KiB);
  });
});
