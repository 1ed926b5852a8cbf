import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { open } from "node:fs/promises";
import { join } from "node:path";
import { describe, test } from "node:test";
import { promisify } from "node:util";
import { optimize } from "#src/container/optimize.js";
import { mount } from "#src/daemon/mount.js";
import { formatRecording, parseRecording } from "#src/format/recording.js";
import { readFile } from "#src/image/files.js";
import { packLayer } from "#src/image/pack/stream.js";
import { LAZULI } from "../support/cli.js";
import { makeBusyboxImage, makeImage, noise, prose } from "../support/images.js";
import { needs } from "../support/needs.js";
import { flipping, KiB, MiB, testBed } from "./bed.js";

const lazuli = (...args) => promisify(execFile)(LAZULI[0], [LAZULI[1], ...args]);
const manifestOf = (image) => JSON.parse(image.manifest.bytes);

const files = { "lib/big": noise(24 * MiB), "etc/small": prose(9000) };
/** A page of every 256 KiB: no two in one frame, or in one window of readahead. */
const offsets = Array.from({ length: 96 }, (_, i) => ((i * 37) % 96) * 256 * KiB + 8192);
const recording = [
  { path: "/etc/small", read: [0, 9000, 9000] },
  ...offsets.map((offset) => ({ path: "/lib/big", read: [offset, 4096, 24 * MiB] })),
];

async function pushPacked(bed, options) {
  const [source, target] = [await bed.push("app", files, options), `${bed.registry.host}/packed:1`];
  await optimize({ source, target, recording, cacheDir: join(bed.dir, "optimizing") });
  return { source, target };
}

async function follow(image) {
  assert.ok((await readFile(image, "etc/small")).equals(files["etc/small"]));
  for (const offset of offsets) {
    const page = await readFile(image, "lib/big", { offset, length: 4096 });
    assert.ok(page.equals(files["lib/big"].subarray(offset, offset + 4096)));
  }
}

async function readPages(folder) {
  const file = await open(join(folder, "lib/big"));
  try {
    for (const offset of offsets) {
      // Two pages in a row make the kernel read ahead.
      for (const at of [offset, offset + 4096]) {
        const { buffer } = await file.read(Buffer.alloc(4096), 0, 4096, at);
        assert.ok(buffer.equals(files["lib/big"].subarray(at, at + 4096)));
      }
    }
  } finally {
    await file.close();
  }
}

describe("start-up packs", { timeout: 90_000 }, () => {
  for (const options of [{}, { ociRef: true }]) {
    test(`a recorded start takes four requests and little more than its pages, with ${JSON.stringify(options)}`, async (t) => {
      const bed = await testBed(t);
      const { source, target } = await pushPacked(bed, options);
      let image;
      const { bytes, requests } = await bed.traffic(async () => {
        image = await bed.serve(target);
        await follow(image);
      });
      assert.equal(requests, 4);
      assert.ok(bytes < 96 * 4096 + 20 * KiB, `${bytes} bytes`);
      const digests = (each) => manifestOf(each).layers.filter((layer) => layer !== packLayer(manifestOf(each)));
      const kept = digests(await bed.open(source)).map(({ digest }) => digest);
      assert.deepEqual(
        manifestOf(image)
          .layers.map(({ digest }) => digest)
          .toSpliced(-2, 1),
        kept,
      );
      assert.ok((await readFile(image, "lib/big")).equals(files["lib/big"]), "a program may stray");
      await lazuli("check", "--target", target);
    });
  }

  test("a flipped byte is fetched again, and a pack that stays wrong is done without", async (t) => {
    const bed = await testBed(t);
    const { target } = await pushPacked(bed);
    const { digest } = packLayer(manifestOf(await bed.open(target, { cacheDir: join(bed.dir, "other") })));
    for (const times of [1, Infinity]) {
      bed.registry.options.hook = flipping(times, ({ path }) => path.endsWith(digest));
      await follow(await bed.serve(target, { cacheDir: join(bed.dir, `${times}`) }));
      assert.equal(
        bed.events.some(({ message }) => /pack failed/.test(message)),
        times > 1,
      );
    }
  });

  test("a tree that was validated without it is validated again with it", async (t) => {
    const bed = await testBed(t);
    const { target } = await pushPacked(bed);
    const verdicts = () => bed.cacheFiles(/\.valid/).map((path) => path.split(".").at(-1));
    const plain = await bed.open(target);
    await follow(plain);
    await plain.stats();
    assert.deepEqual(verdicts(), ["valid"]);
    const { digest } = packLayer(manifestOf(plain));
    bed.registry.options.hook = flipping(Infinity, ({ path }) => path.endsWith(digest));
    await (await bed.serve(target)).close();
    assert.deepEqual(verdicts(), ["valid"]);
    bed.registry.options.hook = undefined;
    await bed.serve(target);
    assert.deepEqual(verdicts().sort(), ["valid", "valid-with-pack"]);
  });

  test("its pages are not reused by another image", async (t) => {
    const bed = await testBed(t);
    const { source, target } = await pushPacked(bed);
    const packed = await bed.serve(target);
    await follow(packed);
    await packed.close();
    assert.ok((await bed.traffic(async () => follow(await bed.open(source)))).bytes > 96 * 4096);
  });

  test("optimizing again replaces the pack", async (t) => {
    const bed = await testBed(t);
    const { target } = await pushPacked(bed);
    const before = manifestOf(await bed.open(target));
    const { pages } = await optimize({
      source: target,
      target,
      recording: recording.slice(0, 1),
      cacheDir: bed.cacheDir,
    });
    const image = await bed.open(target);
    assert.equal(manifestOf(image).layers.length, before.layers.length);
    assert.equal((await image.config()).rootfs.diff_ids.length, before.layers.length);
    assert.ok(pages < 10);
  });

  test("a saved recording fits the next version by path", async (t) => {
    const bed = await testBed(t);
    const saved = join(bed.dir, "start.json");
    const text = formatRecording([...recording, { path: "/gone", read: [0, 1, 1] }]);
    writeFileSync(saved, `\ufeff${text.replaceAll("\n", " \r\n\r\n")}`);
    const next = { "a/new": noise(MiB, 9), ...files, "etc/small": prose(30_000, "changed") };
    const source = makeImage(join(bed.dir, "next"), [Object.entries(next).map(([path, data]) => ({ path, data }))]);
    const target = `${bed.registry.host}/app:2`;
    const flags = ["--source", source, "--target", target, "--cache-dir", join(bed.dir, "converting")];
    assert.match((await lazuli("convert", ...flags, "--recording", saved)).stdout, /\/gone was recorded, but/);
    const { requests } = await bed.traffic(async () => {
      const image = await bed.serve(target);
      assert.ok((await readFile(image, "etc/small")).equals(next["etc/small"]));
      await readFile(image, "lib/big", { offset: offsets[5], length: 4096 });
    });
    assert.equal(requests, 4);
  });

  test("a recording keeps any name, and a file that is none is refused", () => {
    const uses = [{ path: "/caf\xc3\xa9 100%/\xff\n", listed: true }];
    assert.deepEqual(parseRecording(Buffer.from(formatRecording(uses)), "f"), uses);
    for (const text of [
      "",
      "[]",
      '{"version":1,"uses":[{"path":"a"}]}',
      '{"version":1,"uses":[{"path":"/a","read":[-1,0,0]}]}',
    ]) {
      assert.throws(() => parseRecording(Buffer.from(text), "f"), {
        code: "MALFORMED",
        message: /^f is not a recording/,
      });
    }
  });

  describe("through the kernel", needs("erofs"), () => {
    for (const driver of ["erofs", "fuse"]) {
      test(`with ${driver}, readahead fetches nothing beyond the pack`, async (t) => {
        const bed = await testBed(t);
        const target = `${bed.registry.host}/packed:1`;
        await optimize({
          source: await bed.push("app", files),
          target,
          exercise: readPages,
          cacheDir: join(bed.dir, "optimizing"),
        });
        const { bytes } = await bed.traffic(async () => {
          const mounted = await mount(
            { origin: { reference: target }, cacheDir: bed.cacheDir },
            join(bed.dir, "source-app"),
            { driver },
          );
          await readPages(mounted.path).finally(() => mounted.close());
        });
        assert.ok(bytes < 2 * 96 * 4096 + 20 * KiB, `${bytes} bytes`);
      });
    }
  });

  describe("lazuli optimize", needs("root", "fuse", "overlay", "runc", "busybox"), () => {
    async function record(t, ...args) {
      const bed = await testBed(t);
      const layers = [["early", "late"].map((path) => ({ path, data: noise(20 * KiB, path) }))];
      const saved = join(bed.dir, "start.json");
      const target = `${bed.registry.host}/app:1`;
      const flags = ["--source", makeBusyboxImage(join(bed.dir, "plain"), { layers }), "--target", target];
      const ran = lazuli("optimize", ...flags, "--cache-dir", bed.cacheDir, "--save-recording", saved, ...args);
      const read = () =>
        new Set(parseRecording(readFileSync(saved), saved).flatMap((use) => (use.read ? [use.path] : [])));
      return { bed, target, ran, read };
    }
    const server = ["--", "sh", "-c", "md5sum /early; echo listening; sleep 60; md5sum /late"];

    test("records a command of an ordinary image, which then runs from its pack alone", async (t) => {
      const { bed, target, ran } = await record(t, "--", "md5sum", "/early");
      const { stderr } = await ran;
      const run = await lazuli(
        "run",
        target,
        "--stats",
        "--cache-dir",
        join(bed.dir, "empty"),
        "--",
        "md5sum",
        "/early",
      );
      assert.ok(run.stdout.endsWith("/early\n") && stderr.includes(run.stdout));
      assert.match(run.stderr, /in 4 requests/);
    });

    for (const limit of [
      ["--until", "^listen"],
      ["--duration", "1.5 S"],
    ]) {
      test(`records a server with ${limit[0]}`, async (t) => {
        const { ran, read } = await record(t, ...limit, ...server);
        await ran;
        assert.ok(read().has("/early") && !read().has("/late"));
      });
    }

    test("publishes nothing if the command fails", async (t) => {
      const { bed, target, ran } = await record(t, "--", "false");
      await assert.rejects(ran, { stderr: /exited with status 1, so nothing was published/ });
      await assert.rejects(bed.open(target), { code: "NOT_FOUND" });
    });
  });
});
