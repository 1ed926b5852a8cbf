import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { closeSync, openSync, readFileSync, writeSync } from "node:fs";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { readFile } from "#src/image/files.js";
import { noise, prose } from "../support/images.js";
import { needs } from "../support/needs.js";
import { eventually, KiB, MiB, testBed } from "./bed.js";

const localBytes = async (image) => (await image.stats()).localBytes;

describe("behind a mounted image", { timeout: 60_000 }, () => {
  test("hinted files arrive with no read of them, and others do not", async (t) => {
    const bed = await testBed(t);
    const files = {
      "lib/a": noise(MiB, 1),
      "lib/sub/b": noise(MiB, 2),
      "bin/c": noise(MiB, 3),
      other: noise(8 * MiB, 4),
    };
    const reference = await bed.push("app", files, { prefetchPaths: ["/lib"] });
    const image = await bed.serve(reference, { prefetchPaths: ["/bin/c", "/nothing"] });
    await eventually(t, async () => (await localBytes(image)) >= 3 * MiB);
    await sleep(100);
    assert.ok((await localBytes(image)) < 4 * MiB);
    assert.equal(bed.events.find(({ message }) => /matches nothing/.test(message)).path, "/nothing");
    await bed.registry.stop();
    for (const path of ["lib/a", "lib/sub/b", "bin/c"]) assert.ok((await readFile(image, path)).equals(files[path]));
  });

  test("a filled image needs no registry and is sealed, until its file changes", async (t) => {
    const bed = await testBed(t);
    const files = { a: prose(3 * MiB), b: noise(MiB) };
    const reference = await bed.push("app", files);
    const filling = await bed.serve(reference, { fill: true });
    await eventually(t, () => bed.events.some(({ message }) => /whole image/.test(message)));
    await filling.close();
    const sealed = await bed.serve(reference);
    const [bootstrap, blob] = sealed.sealedFiles();
    assert.ok(
      bootstrap &&
        readFileSync(blob)
          .subarray(0, 3 * MiB)
          .equals(files.a),
    );
    assert.equal((await bed.traffic(() => readFile(sealed, "b"))).requests, 0);
    await sealed.close();

    const fd = openSync(blob, "r+");
    writeSync(fd, "changed", 5000);
    closeSync(fd);
    const changed = await bed.serve(reference);
    assert.equal(changed.sealedFiles()[1], undefined);
    assert.ok((await readFile(changed, "a")).equals(files.a));
    await eventually(t, () => changed.sealedFiles()[1] === blob);
  });

  test("filling outlasts a registry that fails for a while", async (t) => {
    const bed = await testBed(t);
    const reference = await bed.push("app", { data: noise(4 * MiB) });
    let failures = 0;
    const isData = ({ range }) => range?.startsWith("bytes=0-") && Number(range.slice(8)) > 30 * KiB;
    bed.registry.options.hook = (request) => (isData(request) && failures++ < 1 ? { status: 503 } : undefined);
    const image = await bed.serve(reference, { fill: true });
    await eventually(t, () => image.sealedFiles().every(Boolean));
    assert.ok(failures > 1);
  });

  test("a reader that goes in order is fetched ahead of", async (t) => {
    const bed = await testBed(t);
    const image = await bed.serve(await bed.push("app", { data: noise(40 * MiB) }));
    for (let offset = 0; offset < 8 * MiB; offset += 128 * KiB)
      await readFile(image, "data", { offset, length: 128 * KiB });
    await eventually(t, async () => (await localBytes(image)) >= 40 * MiB);
  });

  test("so is one that walks the tree", async (t) => {
    const bed = await testBed(t);
    const paths = Array.from({ length: 400 }, (_, i) => `d${100 + (i >> 2)}/f${i % 4}.kind${i}x`);
    const image = await bed.serve(
      await bed.push(
        "app",
        paths.map((path) => ({ path, data: noise(8 * KiB, path) })),
      ),
    );
    for (const path of paths.slice(0, 100)) await readFile(image, path);
    await eventually(t, async () => (await localBytes(image)) >= 300 * 8 * KiB);
  });

  test("a program's libraries are fetched before the loader asks for them", needs("ldd"), async (t) => {
    const bed = await testBed(t);
    const libraries = execFileSync("ldd", ["/bin/ls"], { encoding: "utf8" }).match(/\/\S+/g);
    const entries = ["/bin/ls", ...libraries].map((path) => ({ path, mode: 0o755, data: readFileSync(path) }));
    const unused = { path: "opt/unused", data: noise(16 * MiB) };
    const image = await bed.serve(await bed.push("app", [...entries, unused], { config: { Cmd: ["ls"] } }));
    await eventually(t, async () => {
      const before = bed.registry.log.length;
      await sleep(300);
      return (await localBytes(image)) > 0 && before === bed.registry.log.length;
    });
    assert.ok((await localBytes(image)) < 8 * MiB);
    for (const path of libraries) await readFile(image, path, { length: 4096 });
    const waitedFor = (await image.stats()).slowest.map(({ path }) => path);
    assert.deepEqual(waitedFor, ["(metadata)"]);
  });

  test("stats name the files that were waited for", async (t) => {
    const bed = await testBed(t);
    const image = await bed.serve(await bed.push("app", { "usr/lib/slow": noise(KiB), quick: "q" }));
    bed.registry.options.hook = () => sleep(150);
    await readFile(image, "usr/lib/slow");
    const stats = await image.stats();
    assert.equal(stats.slowest[0].path, "/usr/lib/slow");
    assert.ok(stats.waitedMs >= stats.slowest[0].waitedMs && stats.requests > 0 && stats.fetchedBytes > KiB);
  });
});
