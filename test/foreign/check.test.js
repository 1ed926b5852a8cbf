import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { after, describe, test } from "node:test";
import { packBootstrap } from "#src/convert/bootstrap-layer.js";
import { Codec, ExtentTableBuilder, encodeExtentTable } from "#src/format/extents.js";
import { decodeHead, packSection } from "#src/format/head.js";
import { S_IFLNK } from "#src/format/tree.js";
import { readArchive } from "#src/image/foreign/archive.js";
import { check, convert } from "#src/index.js";
import { digest } from "#src/native/digest.js";
import { removeDir, tempDir } from "#tools/testbed/scratch.js";
import { blobPath, findTag, putBlob, putTag, readJson } from "../support/images.js";
import { SAMPLE, SAMPLE_LAYERS, writeSampleImage } from "./sample.js";

const dir = tempDir();
after(() => removeDir(dir));
const layout = join(dir, "layout");
const imageOf = (layers) => writeSampleImage(tempDir(dir), layers);
const changed = (changes) => SAMPLE_LAYERS.map((layer) => layer.map((entry) => ({ ...entry, ...changes[entry.path] })));

async function lazy(tag, layers, options) {
  const target = `oci:${layout}:${tag}`;
  await convert({ source: imageOf(layers), target, cacheDir: join(dir, "cache"), ...options });
  return target;
}

for (const [tag, options] of Object.entries({ v6: {}, v5: { fsVersion: 5 }, zran: { ociRef: true } })) {
  test(`accepts our ${tag} images`, async () => {
    const result = await check({ target: await lazy(tag, SAMPLE_LAYERS, options), source: imageOf(SAMPLE_LAYERS) });
    assert.deepEqual([result.differences, result.entries, result.blobs], [[], 47, 2]);
  });
}

test("names each difference from the source", async () => {
  const source = imageOf(
    changed({
      "bin/alias": { target: "else" },
      "bin/tool-again": { link: undefined, data: SAMPLE.tool, size: SAMPLE.tool.length, mode: 0o104755 },
      "dev/disk": { gid: 7, mtimeNsec: 5 },
      "dev/pipe": { mode: S_IFLNK | 0o777, target: "x" },
      "etc/empty": { path: "etc/renamed" },
      "long/": { mode: 0o40700, xattrs: new Map([["user.new", Buffer.from([1])]]) },
      "long/text": { data: Buffer.from(SAMPLE.long).fill("!", 2_000_000, 2_000_001) },
    }),
  );
  const { differences } = await check({ target: await lazy("plain", SAMPLE_LAYERS), source });
  assert.deepEqual(differences, [
    "/bin/alias: target is tool, not else",
    "/bin/tool-again: has other hardlinks",
    "/dev/disk: owner is 0:6, not 0:7",
    "/dev/disk: mtime is 1700000000.000000000, not 1700000000.000000005",
    "/dev/pipe: has another type",
    "/etc/renamed: is missing",
    "/etc/empty: is not in the source",
    "/long: mode is 40755, not 40700",
    "/long: xattrs is [], not [user.new=01]",
    "/long/text: content differs",
  ]);
});

describe("refuses an image whose digests all hold, but", () => {
  async function parts(tag, layers) {
    await lazy(tag, layers, { compressor: "none" });
    const manifest = readJson(layout, findTag(layout, tag));
    const files = await readArchive(readFileSync(blobPath(layout, manifest.layers.at(-1).digest)), "", () => true);
    return { manifest, bootstrap: files.get("image/image.boot"), head: decodeHead(files.get("image/lazuli.head")) };
  }

  /** Checks the image with another bootstrap layer. */
  function checkWith({ manifest }, { content, diffId, annotations }) {
    const old = manifest.layers.at(-1);
    const layer = {
      ...putBlob(layout, old.mediaType, Buffer.concat(content)),
      annotations: { ...old.annotations, ...annotations },
    };
    const config = readJson(layout, manifest.config);
    config.rootfs.diff_ids.splice(-1, 1, diffId);
    const forged = {
      ...manifest,
      config: putBlob(layout, manifest.config.mediaType, config),
      layers: manifest.layers.with(-1, layer),
    };
    return check({ target: putTag(layout, "forged", putBlob(layout, manifest.mediaType, forged)) });
  }

  test("whose index shows other bytes than Nydus would read", async () => {
    const file = (path, text) => ({ ...SAMPLE_LAYERS[1][3], path, data: Buffer.from(text), size: text.length });
    const image = await parts("two", [[file("a", "one"), file("b", "two")]]);
    const { devices } = image.head;
    await checkWith(image, await packBootstrap(image.bootstrap, devices));
    // The blob starts with "onetwo". This index reads it from one byte further on.
    const builder = new ExtentTableBuilder();
    for (const [i, text] of ["net", "etw"].entries()) {
      builder.addUnit({ codec: Codec.none, storedOffset: i + 1, storedSize: 3, size: 3 });
      builder.addExtent(i * 4096, 3, digest("sha256", Buffer.from(text)));
    }
    const { stored, section } = packSection(encodeExtentTable(builder.finish("sha256")), 0);
    const index = { ...section, blob: putBlob(layout, "", stored).digest };
    const layer = await packBootstrap(image.bootstrap, [{ ...devices[0], index }]);
    await assert.rejects(checkWith(image, layer), /the index and the chunk table of blob .* differ/);
  });

  test("whose head names other blobs than its bootstrap", async () => {
    const image = await parts("raw", SAMPLE_LAYERS);
    const layer = await packBootstrap(image.bootstrap, image.head.devices.toReversed());
    await assert.rejects(checkWith(image, layer), /name different blobs/);
  });

  test("whose diff id is wrong", async () => {
    const image = await parts("raw", SAMPLE_LAYERS);
    const layer = await packBootstrap(image.bootstrap, image.head.devices);
    await assert.rejects(checkWith(image, { ...layer, diffId: `sha256:${"0".repeat(64)}` }), /bootstrap layer's tar/);
  });
});
