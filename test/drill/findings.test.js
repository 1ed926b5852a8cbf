// Faults that the drill, or a reading of the same code, has found.
import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { describe, test } from "node:test";
import { setImmediate as nextTurn } from "node:timers/promises";
import { Codec, ExtentTableBuilder, encodeExtentTable } from "#src/format/extents.js";
import { decodeHead, encodeHead, formatSection, PACK_ANNOTATION } from "#src/format/head.js";
import { LIMITS } from "#src/format/limits.js";
import { readFile } from "#src/image/files.js";
import { translateImage } from "#src/image/foreign/translate.js";
import { streamPack } from "#src/image/pack/stream.js";
import { Pending, settle } from "#src/image/pending.js";
import { unpackFixtures } from "../foreign/fixtures.js";
import { testBed } from "../image/bed.js";
import { noise } from "../support/images.js";

const DATA = noise(100_000);

describe("an image that was opened from the cache", { timeout: 60_000, concurrency: true }, () => {
  const refusals = {
    "a bare 403": { status: 403 },
    "a gateway's 404": { status: 404, headers: { "content-type": "text/html" }, body: "<h1>Not here</h1>" },
    "200 for a range": { status: 200, body: "all of it" },
  };
  for (const [name, refusal] of Object.entries(refusals)) {
    test(`waits out ${name} if it is mounted, and otherwise reports it`, async (t) => {
      const bed = await testBed(t);
      const first = await bed.open(await bed.push("app", { data: DATA }));
      await first.config();
      await readFile(first, "data", { length: 1 });
      const { reference } = first.pinned.origin;
      const [served, opened] = [await bed.serve(reference), await bed.open(reference)];
      bed.registry.options.hook = () => refusal;
      const reading = readFile(served, "data");
      await assert.rejects(readFile(opened, "data"), { code: /DENIED|NOT_FOUND|UNSUPPORTED/ });
      let left = 2;
      bed.registry.options.hook = () => (left-- > 0 ? refusal : undefined);
      assert.ok((await reading).equals(DATA));
    });
  }
});

test("damage to the zeros after a file's end is noticed", async (t) => {
  const bed = await testBed(t);
  const reference = await bed.push("app", { data: "short" });
  const page = async () => {
    const [image, bytes] = [await bed.open(reference), Buffer.alloc(4096)];
    await settle(() => image.devices[1].read(0, bytes));
    await image.close();
    return bytes;
  };
  const right = await page();
  const [file] = bed.cacheFiles(/blob-\w+\.data$/);
  writeFileSync(file, readFileSync(file).fill("x", 5, 6));
  assert.ok((await page()).equals(right));
});

for (const tag of ["estargz", "zran"]) {
  test(`a flipped byte in the tables of a ${tag} image is fetched again`, async (t) => {
    const fixtures = unpackFixtures((await testBed(t)).dir);
    const manifest = fixtures.manifest(tag);
    const isBootstrap = (digest) => tag === "zran" && digest === manifest.layers.at(-1).digest;
    const tables = async (flips) => {
      const source = {
        async readRange(digest, offset, length, onData) {
          const bytes = fixtures.blob(digest).subarray(offset, offset + length);
          if (!isBootstrap(digest) && flips-- > 0) bytes[tag === "zran" ? 20 : length - 100] ^= 0x10;
          onData(bytes);
        },
      };
      const { devices } = await translateImage(source, manifest, { thorough: true });
      return devices.map(({ table }) => encodeExtentTable(table));
    };
    assert.deepEqual(await tables(1), await tables(0));
    await assert.rejects(tables(Infinity));
  });
}

test("a miss that nobody waits for may fail without ending the process", async () => {
  const { ready } = new Pending(Promise.reject(new Error("gone")));
  await nextTurn();
  await assert.rejects(ready, /gone/);
});

describe("past a limit, it refuses", () => {
  const section = { offset: 0, storedSize: 9, size: 2 ** 30, sha256: "a".repeat(64) };

  test("a blob so sparse that its cache file would pass for a full disk", () => {
    const builder = new ExtentTableBuilder();
    builder.addUnit({ codec: Codec.none, storedOffset: 0, storedSize: 1, size: 1 });
    builder.addExtent(LIMITS.deviceBytes, 1, Buffer.alloc(32));
    assert.throws(() => builder.finish("sha256"), { code: "LIMIT" });
  });

  test("tables that are too large only together", () => {
    const blob = `sha256:${section.sha256}`;
    const devices = Array(3).fill({ blob, size: 4096, index: { ...section, blob } });
    const head = encodeHead({ version: 1, bootstrap: { size: 4096, treeSize: 4096, table: "" }, devices });
    assert.throws(() => decodeHead(head), { code: "LIMIT" });
  });

  test("a pack that would pile up in memory", async () => {
    const layer = { size: LIMITS.packBytes + 1, annotations: { [PACK_ANNOTATION]: formatSection(section) } };
    await assert.rejects(streamPack({}, layer, {}), { code: "LIMIT" });
  });
});
