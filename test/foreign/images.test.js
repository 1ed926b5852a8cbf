// Images that Nydus's and stargz's own tools built, read through the one read path.
import assert from "node:assert/strict";
import { join } from "node:path";
import { after, before, describe, test } from "node:test";
import { readFooter } from "#src/format/estargz.js";
import { translateImage } from "#src/image/foreign/translate.js";
import { check, inspectImage, listFiles, mount, openImage, readFile, readLink, statFile } from "#src/index.js";
import { openSource } from "#src/oci/open.js";
import { run } from "#tools/testbed/process.js";
import { removeDir, tempDir } from "#tools/testbed/scratch.js";
import { needs } from "../support/needs.js";
import { assertSameTree, describeTree } from "../support/tree.js";
import { BOOTSTRAPS, IMAGES, unpackFixtures } from "./fixtures.js";
import { SAMPLE, writeSampleImage } from "./sample.js";

const dir = tempDir();
after(() => removeDir(dir));
const fixtures = unpackFixtures(dir);
const source = writeSampleImage(join(dir, "source"));

function specOf(name) {
  const backend = { type: "localfs", dirs: [fixtures.files] };
  const origin = IMAGES.includes(name)
    ? { reference: fixtures.reference(name) }
    : { bootstrap: join(fixtures.files, name), backend };
  return { origin, cacheDir: tempDir(dir) };
}

async function withImage(name, work) {
  const image = await openImage(specOf(name));
  return work(image).finally(() => image.close());
}

for (const name of IMAGES) {
  test(`${name} is intact, and has its source's tree`, async () => {
    const { differences, entries } = await check({ target: fixtures.reference(name), source });
    assert.deepEqual(differences, []);
    assert.equal(entries, 47);
  });
}

describe("mounted", { ...needs("root", "erofs", "umoci"), timeout: 60_000 }, () => {
  let expected;
  before(async () => {
    await run(["umoci", "unpack", "--image", source.replace("oci:", ""), join(dir, "bundle")]);
    expected = await describeTree(join(dir, "bundle/rootfs"));
  });
  for (const [i, name] of [...IMAGES, ...BOOTSTRAPS].entries()) {
    const driver = i % 2 ? "fuse" : "erofs";
    test(`${name} shows the tree that umoci unpacks, with ${driver}`, async () => {
      const mounted = await mount(specOf(name), tempDir(dir), { driver });
      // From a directory, Nydus dates the root to 1970.
      const ignore = (path, field) => BOOTSTRAPS.includes(name) && path === "/" && field === "mtimeNs";
      await assertSameTree(mounted.path, expected, ignore).finally(() => mounted.close());
    });
  }
});

test("hints come from a prefetch table or a landmark, in order", async () => {
  const hints = (name) => withImage(name, async (image) => (await inspectImage(image)).hints);
  for (const name of ["v6-zstd", "v5-zstd", "zran"]) assert.deepEqual(await hints(name), ["/bin/tool", "/opaque"]);
  assert.deepEqual(await hints("estargz"), ["/bin/tool", "/etc/motd"]);
  assert.deepEqual(await hints("estargz-odd"), []);
});

test("metadata takes one request, or one for each eStargz layer", async () => {
  for (const name of IMAGES) {
    const layout = await openSource(fixtures.reference(name));
    let requests = 0;
    const readRange = (...args) => ++requests && layout.readRange(...args);
    await translateImage({ readRange }, fixtures.manifest(name)).finally(() => layout.close());
    assert.equal(requests, name.startsWith("estargz") ? 2 : 1, name);
  }
});

test("files are read by path, through symlinks that never leave the image", () =>
  withImage("estargz-odd", async (image) => {
    assert.equal(String(await readFile(image, "/etc/root/../../bin/far")), SAMPLE.motd);
    const part = { offset: 499_990, length: 1_100_000 };
    assert.deepEqual(await readFile(image, "long/text", part), SAMPLE.long.subarray(499_990, 1_599_990));
    assert.equal(await readLink(image, "/bin/alias"), "tool");
    const names = (await listFiles(image, "/etc/root/etc")).map(({ name }) => name);
    assert.deepEqual(names, ["-sorts-before-dot", "empty", "größe", "motd", "root"]);
    const { type, nlink, size, xattrs } = await statFile(image, "/bin/alias");
    assert.deepEqual([type, nlink, size, String(xattrs.get("security.note"))], ["file", 2, 2500, "kept"]);
    await assert.rejects(readFile(image, "/etc/gone"), { code: "NOT_FOUND" });
    await assert.rejects(readFile(image, "/etc"), /is a directory/);
  }));

describe("a flipped byte", () => {
  for (const name of IMAGES) {
    test(`in the data of ${name} is never read`, async () => {
      const { digest } = fixtures.manifest(name === "zran" ? "source" : name).layers[0];
      // No compressor can shrink this file, but deflate may shift its bits.
      const found = fixtures.blob(digest).indexOf(SAMPLE.tool.subarray(1000, 1016));
      await fixtures.damaged(digest, found < 0 ? 1500 : found, async () => {
        await withImage(name, (image) => assert.rejects(readFile(image, "/bin/tool"), { code: "DIGEST_MISMATCH" }));
        await assert.rejects(check({ target: fixtures.reference(name) }), { code: "DIGEST_MISMATCH" });
      });
    });
  }

  test("in a bootstrap layer or a table of contents stops the image from opening", async () => {
    const bootstrap = fixtures.manifest("v6-zstd").layers.at(-1);
    await fixtures.damaged(bootstrap.digest, 4, () => assert.rejects(openImage(specOf("v6-zstd")), /digest/));
    const { digest, size } = fixtures.manifest("estargz").layers[0];
    const toc = readFooter(fixtures.blob(digest), size);
    await fixtures.damaged(digest, toc.offset + 900, () => assert.rejects(openImage(specOf("estargz")), /table of/));
  });
});

test("a table of contents that is well formed but not the pinned one is refused", async () => {
  const manifest = fixtures.manifest("estargz");
  manifest.layers[0].annotations = manifest.layers[1].annotations;
  const layout = await openSource(fixtures.reference("estargz"));
  await assert.rejects(translateImage(layout, manifest), { code: "DIGEST_MISMATCH" }).finally(() => layout.close());
});
