// The tree of a converted image, judged by containerd, the kernel and fsck.erofs.
import assert from "node:assert/strict";
import { mkdirSync, writeFileSync } from "node:fs";
import { readdir, readFile, readlink } from "node:fs/promises";
import { join } from "node:path";
import { after, before, describe, test } from "node:test";
import { mount } from "#src/daemon/mount.js";
import { listFiles, readBootstrap, statFile } from "#src/image/files.js";
import { startContainerd } from "#tools/testbed/containerd.js";
import { run } from "#tools/testbed/process.js";
import { blobPath, noise } from "../support/images.js";
import { needs } from "../support/needs.js";
import { assertSameTree, describeTree } from "../support/tree.js";
import { HARD_LAYERS, UNDATED } from "./layer-cases.js";
import { places } from "./support.js";

const newPlace = places();
const range = (count, make) => Array.from({ length: count }, (_, i) => make(i));

async function mounted(place, use, reference = place.target) {
  const dir = join(place.dir, "mount");
  mkdirSync(dir, { recursive: true });
  const mountPoint = await mount({ origin: { reference }, cacheDir: place.cacheDir }, dir, { driver: "erofs" });
  try {
    return await use(dir);
  } finally {
    await mountPoint.close();
  }
}

describe("against containerd", { ...needs("erofs", "overlay", "containerd", "ctr", "tar"), timeout: 60_000 }, () => {
  let containerd;
  before(async () => {
    containerd = await startContainerd(newPlace().dir);
  });
  after(() => containerd?.stop());

  async function unpacked({ dir, layout }, name) {
    const [archive, root] = [join(dir, "image.tar"), join(dir, "unpacked")];
    mkdirSync(root);
    await run(["tar", "-cf", archive, "-C", layout, "."]);
    await containerd.ctr(["images", "import", "--base-name", name, archive]);
    await containerd.ctr(["images", "mount", `${name}:latest`, root]);
    try {
      return await describeTree(root);
    } finally {
      await containerd.ctr(["images", "unmount", root]);
    }
  }

  /** Overlayfs counts names that an upper layer has hidden; `links` says which visible names share an inode. */
  const ignore = (path, field, expected) =>
    (field === "mtimeNs" && UNDATED.includes(path)) || (field === "nlink" && expected.nlink > expected.links.length);

  test("hard layers give the same tree, converted or indexed", async () => {
    const place = newPlace().make(HARD_LAYERS);
    const expected = await unpacked(place, "test.invalid/hard");
    for (const options of [{}, { ociRef: true }, { chunkSize: 4096, compressor: "lz4_block" }]) {
      await place.convert(options);
      await mounted(place, (dir) => assertSameTree(dir, expected, ignore));
    }
  });

  test("sparse files from GNU tar give the same tree", async () => {
    const place = newPlace();
    const script = "for i in $(seq 30); do printf x$i | dd of=$0 bs=70000 seek=$i status=none; done; truncate -s 5M $0";
    const layers = [];
    for (const format of ["gnu", "posix"]) {
      await run(["sh", "-c", script, format], { cwd: place.dir });
      await run(["tar", "--sparse", `--format=${format}`, "-cf", "layer.tar", format], { cwd: place.dir });
      layers.push(await readFile(join(place.dir, "layer.tar")));
    }
    const expected = await unpacked(place.make(layers.slice(1)), "test.invalid/sparse");
    await place.convert();
    await mounted(place, (dir) => assertSameTree(dir, expected, ignore));
    // containerd refuses the older GNU type.
    await place.make(layers.slice(0, 1)).convert();
    assert.ok((await place.read("/gnu")).equals(await readFile(join(place.dir, "gnu"))));
  });
});

describe("through the kernel", { ...needs("erofs"), timeout: 60_000 }, () => {
  test("symlinks of every length read back, with and without xattrs", async () => {
    const text = noise(3072).toString("base64");
    const xattrs = (i) => (i % 3 ? {} : { "security.label": noise(i % 7 ? i % 200 : 5000) });
    const place = newPlace().make([
      range(4095, (i) => ({ path: `${i}`, target: text.slice(0, i + 1), xattrs: xattrs(i) })),
    ]);
    await place.convert();
    const targets = await mounted(place, (dir) => Promise.all(range(4095, (i) => readlink(`${dir}/${i}`))));
    for (const [i, target] of targets.entries()) assert.equal(target, text.slice(0, i + 1));
  });

  for (const count of [70, 130, 300]) {
    test(`${count} layers mount`, async () => {
      const layer = (i) => [{ path: `${i}`, data: `layer ${i}` }, { path: `.wh.gone${i - 1}` }, { path: `gone${i}` }];
      const place = newPlace().make(range(count, layer));
      await place.convert();
      const { layers, config } = place.json();
      assert.equal(layers.length, Math.min(count, 254) + 1);
      assert.equal(place.json(config).history.filter((entry) => !entry.empty_layer).length, layers.length);
      await mounted(place, async (dir) => {
        assert.equal((await readdir(dir)).length, count + 1);
        for (let i = 0; i < count; i++) assert.equal(await readFile(`${dir}/${i}`, "utf8"), `layer ${i}`);
      });
      if (count > 254) await assert.rejects(place.convert({ ociRef: true }), { code: "LIMIT", message: /300/ });
    });
  }
});

describe("fsck.erofs", needs("fsck.erofs"), () => {
  test("accepts the bootstrap, and extracts files from an uncompressed blob", async () => {
    const place = newPlace().make(HARD_LAYERS);
    const bootstrap = join(place.dir, "image.boot");
    const fsck = async (...flags) => {
      const blobs = await place.open(async (image) => {
        writeFileSync(bootstrap, await readBootstrap(image));
        return place.json().layers.slice(0, image.devices.length - 1);
      });
      await run([
        "fsck.erofs",
        ...blobs.map((b) => `--device=${blobPath(place.layout, b.digest)}`),
        ...flags,
        bootstrap,
      ]);
    };
    await place.convert();
    await fsck();
    // With whole pages and no compression, a blob is its own device.
    const files = range(300, (i) => ({ path: `d${i % 2}/${"n".repeat(40)}${i}`, data: noise(8192, i) }));
    await place.make([files]).convert({ compressor: "none", chunkSize: 4096 });
    await fsck(`--extract=${place.dir}/out`);
    for (const { path, data } of files) assert.ok(data.equals(await readFile(join(place.dir, "out", path))), path);
  });
});

describe("where containerd's overlay falls short", () => {
  const names = (place, path) => place.open(async (image) => (await listFiles(image, path)).map(({ name }) => name));

  test("a hardlink may name a file of a lower layer", async () => {
    const lower = [{ path: "a", data: "old" }];
    const place = newPlace().make([lower, [{ path: "c", link: "a" }], [{ path: "a", data: "new" }]]);
    await place.convert();
    assert.deepEqual([`${await place.read("/a")}`, `${await place.read("/c")}`], ["new", "old"]);
    place.make([lower, [{ path: "c", link: "b" }]]);
    await assert.rejects(place.convert(), { code: "MALFORMED", message: /"c" is a hardlink to "b"/ });
  });

  test("an opaque root hides the lower layers, wherever its marker stands", async () => {
    const upper = [{ path: "before" }, { path: ".wh..wh..opq" }, { path: "later" }];
    const place = newPlace().make([[{ path: "old/file" }], upper]);
    await place.convert();
    assert.deepEqual(await names(place, "/"), ["before", "later"]);
  });

  test("a whiteout spares what its own layer put there", async () => {
    const place = newPlace().make([[{ path: "d/old" }], [{ path: "d/new" }, { path: ".wh.d" }]]);
    await place.convert();
    assert.deepEqual(await names(place, "/d"), ["new"]);
  });
});

test("a directory of 100,000 entries is listed and searched", async () => {
  const header = (i) => ({ path: `big/${i}` });
  const place = newPlace().make([range(100_000, header)]);
  await place.convert();
  await place.open(async (image) => {
    assert.equal((await listFiles(image, "/big")).length, 100_000);
    for (const i of [0, 54_321, 99_999]) assert.equal((await statFile(image, `/big/${i}`)).type, "file");
  });
});
