import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { join } from "node:path";
import { describe, test } from "node:test";
import fc from "fast-check";
import { findInode, readFile } from "#src/image/files.js";
import { Pending } from "#src/image/pending.js";
import {
  findTag,
  makeImage,
  makeLazyImage,
  noise,
  prose,
  putBlob,
  putImage,
  putTag,
  readJson,
} from "../support/images.js";
import { eventually, flipping, KiB, MiB, testBed } from "./bed.js";

describe("reading an image", { timeout: 60_000 }, () => {
  for (const options of [
    {},
    { compressor: "lz4_block" },
    { compressor: "gzip" },
    { compressor: "none" },
    { ociRef: true },
  ]) {
    test(`any range of any file is right, with ${JSON.stringify(options)}`, async (t) => {
      const bed = await testBed(t);
      const files = {
        text: prose(3 * MiB + 5),
        noise: noise(MiB + 4097),
        zeros: Buffer.alloc(2 * MiB + 1),
        tiny: Buffer.from("x"),
      };
      const image = await bed.open(await bed.push("app", files, options));
      const range = fc.tuple(fc.constantFrom(...Object.keys(files)), fc.nat(3 * MiB), fc.nat(300 * KiB));
      const property = fc.asyncProperty(range, async ([name, start, length]) => {
        const offset = start % files[name].length;
        assert.ok(
          (await readFile(image, name, { offset, length })).equals(files[name].subarray(offset, offset + length)),
        );
      });
      await fc.assert(property, { seed: 1, numRuns: 60 });
    });
  }

  test("a page costs a part of its chunk, and concurrent reads of it one request", async (t) => {
    const bed = await testBed(t);
    const data = noise(4 * MiB);
    const image = await bed.open(await bed.push("app", { data }));
    await readFile(image, "data", { length: 1 });
    const read = () => readFile(image, "data", { offset: 2 * MiB, length: 4096 });
    const { bytes, requests } = await bed.traffic(() => Promise.all(Array.from({ length: 20 }, read)));
    assert.equal(requests, 1);
    assert.ok(bytes <= 128 * KiB, `${bytes} bytes`);
  });

  test("misses of neighbours merge into one request", async (t) => {
    const bed = await testBed(t);
    const names = Array.from({ length: 30 }, (_, i) => `f${i}`);
    const image = await bed.open(
      await bed.push("app", Object.fromEntries(names.map((name) => [name, noise(5000, name)]))),
    );
    const inodes = await Promise.all(names.map(async (name) => (await findInode(image, name)).inode));
    await readFile(image, "f0");
    const { requests } = await bed.traffic(async () => {
      const arrivals = inodes.slice(1).map((inode) => {
        try {
          return image.readFile(inode, 0, Buffer.alloc(5000));
        } catch (pending) {
          return pending.ready;
        }
      });
      await Promise.all(arrivals);
    });
    assert.equal(requests, 1);
  });

  test("a miss that hangs does not hold up a hit", async (t) => {
    const bed = await testBed(t);
    const image = await bed.open(await bed.push("app", { hit: "here", miss: noise(MiB) }));
    await readFile(image, "hit");
    bed.registry.options.hook = () => "handled";
    const { inode } = await findInode(image, "miss");
    assert.throws(
      () => image.readFile(inode, 512 * KiB, Buffer.alloc(4096)),
      (thrown) => thrown instanceof Pending && thrown.ready.catch(() => {}) !== undefined,
    );
    assert.equal(String(await readFile(image, "hit")), "here");
  });

  test("a byte that is flipped on its way is fetched again, whichever answer it is in", async (t) => {
    const bed = await testBed(t);
    const data = prose(300 * KiB);
    const reference = await bed.push("app", { data });
    const readAll = async (cacheDir) => readFile(await bed.open(reference, { cacheDir }), "data");
    const { requests } = await bed.traffic(() => readAll(`${bed.dir}/clean`));
    for (let nth = 0; nth < requests - 1; nth++) {
      let seen = 0;
      bed.registry.options.hook = flipping(1, () => seen++ === nth);
      assert.ok((await readAll(`${bed.dir}/${nth}`)).equals(data), `answer ${nth}`);
      assert.ok(seen > nth + 1);
    }
  });

  test("data that stays wrong fails the read, and nothing else", async (t) => {
    const bed = await testBed(t);
    const files = { good: noise(200 * KiB, 1), bad: noise(60 * KiB, 2) };
    const image = await bed.open(await bed.push("app", files));
    await readFile(image, "good");
    bed.registry.options.hook = flipping(Infinity);
    await assert.rejects(readFile(image, "bad"), { code: "DIGEST_MISMATCH" });
    assert.ok((await readFile(image, "good")).equals(files.good));
    bed.registry.options.hook = undefined;
    assert.ok((await readFile(image, "bad")).equals(files.bad));
  });

  test("a read that waits on a refused password goes on with the one that it is given", async (t) => {
    const bed = await testBed(t);
    const data = noise(MiB);
    const reference = await bed.push("app", { data, other: "x" });
    const login = (password) => ({ deadlineMs: 3000, credentials: { username: "ann", password } });
    bed.registry.options.auth = { type: "basic", ...login("old").credentials };
    const image = await bed.open(reference, { access: login("old") });
    await readFile(image, "other");
    bed.registry.options.auth = { type: "basic", ...login("new").credentials };
    const requests = bed.registry.log.length;
    const reading = readFile(image, "data");
    await eventually(t, () => bed.registry.log.length > requests);
    for (const password of ["wrong", "new"]) image.setAccess(login(password));
    assert.ok((await reading).equals(data));
  });

  test("what late credentials fetch for a bootstrap file is kept from images without any", async (t) => {
    const bed = await testBed(t);
    const data = noise(MiB);
    const { manifest } = await bed.open(await bed.push("app", { data }));
    const { digest } = JSON.parse(manifest.bytes).layers.at(-1);
    const layer = await fetch(`http://${bed.registry.host}/v2/app/blobs/${digest}`);
    execFileSync("tar", ["xz", "-C", bed.dir], { input: Buffer.from(await layer.arrayBuffer()) });
    const backend = { type: "registry", repository: `${bed.registry.host}/app`, access: { deadlineMs: 300 } };
    const origin = { bootstrap: join(bed.dir, "image/image.boot"), backend };
    const [owner, stranger] = [await bed.open(undefined, { origin }), await bed.open(undefined, { origin })];
    const credentials = { username: "ann", password: "secret" };
    bed.registry.options.auth = { type: "basic", ...credentials };
    owner.setAccess({ credentials });
    assert.ok((await readFile(owner, "data")).equals(data));
    await assert.rejects(readFile(stranger, "data"), { code: "DENIED" });
  });

  test("a bootstrap that stays wrong does not open", async (t) => {
    const bed = await testBed(t);
    const reference = await bed.push("app", { data: "x" });
    for (const spared of [0, 1]) {
      let seen = 0;
      bed.registry.options.hook = flipping(Infinity, () => seen++ >= spared);
      await assert.rejects(bed.open(reference), { code: "DIGEST_MISMATCH" });
    }
  });

  test("opening does not wait for the whole bootstrap", async (t) => {
    const bed = await testBed(t);
    const files = Array.from({ length: 12_000 }, (_, i) => ({
      path: `d${i % 60}/${noise(12, i).toString("hex")}`,
      data: `${i}`,
    }));
    const reference = await bed.push("app", files);
    let image;
    const { bytes } = await bed.traffic(async () => {
      image = await bed.open(reference);
      await findInode(image, files[7000].path);
    });
    assert.ok(bytes < JSON.parse(image.manifest.bytes).layers.at(-1).size / 8, `${bytes} bytes`);
  });

  test("plain layers on top of a lazy image, as a commit adds, are not left out in silence", async (t) => {
    const bed = await testBed(t);
    const layout = `${bed.dir}/layout`;
    await makeLazyImage(layout, [[{ path: "a", data: "old" }]]);
    const manifest = readJson(layout, findTag(layout, "lazy"));
    manifest.layers.push(...readJson(layout, putImage(layout, [[{ path: "a", data: "new" }]])).layers);
    const committed = putTag(layout, "committed", putBlob(layout, manifest.mediaType, manifest));
    await assert.rejects(bed.open(committed), { code: "UNSUPPORTED", message: /plain layers on top/ });
  });

  test("an ordinary image is refused with the remedy", async (t) => {
    const bed = await testBed(t);
    const reference = makeImage(`${bed.dir}/plain`, [[{ path: "a", data: "a" }]]);
    await assert.rejects(bed.open(reference), { code: "NOT_LAZY", remedy: /lazuli convert/ });
  });
});
