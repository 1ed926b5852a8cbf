// What a conversion makes of whole images: options, indexes, hints, and the memory of earlier conversions.
import assert from "node:assert/strict";
import { readdirSync, rmSync, truncateSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { gunzipSync } from "node:zlib";
import { readFile, statFile } from "#src/image/files.js";
import { settle } from "#src/image/pending.js";
import { run } from "#tools/testbed/process.js";
import { LAZULI } from "../support/cli.js";
import { blobPath, digestOf, HOST_PLATFORM, noise, prose, putBlob, putImage, putTag } from "../support/images.js";
import { needs } from "../support/needs.js";
import { places } from "./support.js";

const newPlace = places();
const files = [
  { path: "text", data: prose(2_300_000) },
  { path: "noise", data: noise(1_200_000) },
  { path: "mixed", data: Buffer.concat([noise(200_000, 1), prose(200_000, 1)]) },
  { path: "tiny", data: "x" },
];
const layers = [files.slice(0, 1), files.slice(1)];

function lazuli(place, flags, { prefix = [], input } = {}) {
  const where = ["--source", place.source, "--target", place.target, "--cache-dir", place.cacheDir];
  const command = [...prefix, ...LAZULI, "convert", "--json", ...where, ...flags];
  return run(command, { input }).then(JSON.parse);
}

describe("files read back with", () => {
  const variants = [
    ...["zstd", "lz4_block", "gzip", "none"].map((compressor) => ({ compressor })),
    { chunkSize: 4096 },
    { chunkSize: 2 ** 24 },
    { digester: "blake3" },
    { fsVersion: 5 },
  ];
  for (const options of variants) {
    test(JSON.stringify(options), async () => {
      const place = newPlace().make(layers);
      await place.convert(options);
      await place.open(async (image) => {
        for (const { path, data } of files) assert.ok((await readFile(image, path)).equals(Buffer.from(data)), path);
      });
    });
  }
});

test("options that cannot work are refused", async () => {
  const place = newPlace().make(layers);
  for (const options of [
    { chunkSize: 5000 },
    { chunkSize: 2048 },
    { compressor: "xz" },
    { ociRef: true, fsVersion: 5 },
    { ociRef: true, chunkSize: 2 ** 24 },
    { allPlatforms: true, platform: "linux/amd64" },
  ]) {
    await assert.rejects(place.convert(options), { code: "USAGE" }, JSON.stringify(options));
  }
  await place.convert();
  await assert.rejects(place.convert({ source: place.target }), { message: /already lazy/ });
});

test("the configuration is kept, and its diff ids are those of the new layers", async () => {
  const place = newPlace().make(layers, { config: { Cmd: ["run"], Labels: { a: "b" } } });
  await place.convert();
  const manifest = place.json();
  const { config, rootfs } = place.json(manifest.config);
  assert.deepEqual(config, { Cmd: ["run"], Labels: { a: "b" } });
  const [one, two, bootstrap] = manifest.layers;
  assert.deepEqual(rootfs.diff_ids, [one.digest, two.digest, digestOf(gunzipSync(place.blob(bootstrap)))]);
  assert.match(await run(["tar", "-tzf", blobPath(place.layout, bootstrap.digest)]), /^image\/image\.boot$/m);
});

describe("on one core and on all", needs("taskset"), () => {
  test("the digests are the same", async () => {
    for (const flags of [[], ["--oci-ref"]]) {
      const [one, all] = [newPlace().make(layers), newPlace().make(layers)];
      const { descriptor } = await lazuli(one, flags, { prefix: ["taskset", "--cpu-list", "0"] });
      assert.deepEqual((await lazuli(all, flags)).descriptor, descriptor);
    }
  });
});

test("a layer is converted again only if its record, or its blob in the target, is gone", async () => {
  const place = newPlace().make(layers);
  const states = async (options) => {
    const seen = [];
    const onProgress = ({ state }) => state !== "converting" && seen.push(state);
    const { descriptor } = await place.convert({ ...options, onProgress });
    return { descriptor, seen: seen.sort().join() };
  };
  const { descriptor } = await states();
  assert.deepEqual(await states(), { descriptor, seen: "remembered,remembered" });
  rmSync(blobPath(place.layout, place.json().layers[0].digest));
  assert.deepEqual(await states(), { descriptor, seen: "converted,remembered" });
  const records = join(place.cacheDir, "v1/converted");
  truncateSync(join(records, readdirSync(records)[0]), 100);
  assert.deepEqual(await states(), { descriptor, seen: "converted,remembered" });
  assert.equal((await states({ compressor: "none" })).seen, "converted,converted");
  place.make([layers[1], [{ path: "new", data: "new" }]]);
  assert.equal((await states()).seen, "converted,remembered");
  assert.ok((await place.read("/noise")).equals(files[1].data));
});

describe("hints", () => {
  const root = [
    { path: "usr/lib/libssl.so.1.1", data: "ssl" },
    { path: "usr/lib/libssl.so", target: "libssl.so.1.1" },
    { path: "usr/bin/my app", data: "app" },
    { path: "lib", target: "usr/lib" },
  ];
  const hinted = (place) => place.open((image) => settle(() => image.tree.prefetch()));

  test("are none unless given", async () => {
    const place = newPlace().make([root]);
    await place.convert();
    assert.deepEqual(await hinted(place), []);
  });

  test("keep their order, follow symlinks, and are reported if they match nothing", async () => {
    const place = newPlace().make([root]);
    const clean = await lazuli(place, ["--prefetch"], {
      input: "/usr/bin/my app\n/lib/libssl.so\n/nothing\n/usr/bin\n",
    });
    assert.deepEqual(clean.notes, ["the prefetch path /nothing matches nothing in the image"]);
    const paths = ["/usr/bin/my app", "/lib", "/usr/lib/libssl.so", "/usr/lib/libssl.so.1.1", "/usr/bin"];
    const inode = async (image, path) => (await statFile(image, path, { follow: false })).ino;
    assert.deepEqual(await hinted(place), await place.open((image) => Promise.all(paths.map((p) => inode(image, p)))));
    const input = "\ufeff /lib/libssl.so\t\r\n\r\n/nothing \r\nusr//bin/";
    assert.deepEqual(
      await lazuli(place, ["--prefetch-path", "/usr/bin/my app", "--prefetch-patterns"], { input }),
      clean,
    );
  });
});

describe("an index with two platforms and an attestation", () => {
  function makeIndex() {
    const place = newPlace();
    const platforms = [
      HOST_PLATFORM,
      { os: "linux", architecture: "s390x" },
      { os: "unknown", architecture: "unknown" },
    ];
    const manifests = platforms.map((platform) => ({
      ...putImage(place.layout, [[{ path: "arch", data: platform.architecture }]], { platform }),
      platform,
    }));
    const mediaType = "application/vnd.oci.image.index.v1+json";
    putTag(place.layout, "latest", putBlob(place.layout, mediaType, { schemaVersion: 2, mediaType, manifests }));
    return { place, manifests };
  }

  test("gives one platform's manifest, and says what was left out", async () => {
    const { place } = makeIndex();
    assert.match((await place.convert()).notes.join("\n"), /linux\/s390x.*\n.*1 attestation/);
    assert.equal(`${await place.read("/arch")}`, HOST_PLATFORM.architecture);
    await place.convert({ platform: "linux/s390x" });
    assert.equal(`${await place.read("/arch")}`, "s390x");
    await assert.rejects(place.convert({ platform: "linux/mips64" }), { code: "NOT_FOUND" });
  });

  test("gives an index of all that can run", async () => {
    const { place, manifests } = makeIndex();
    assert.match((await place.convert({ allPlatforms: true })).notes.join(), /1 attestation/);
    assert.deepEqual(
      place.json().manifests.map((entry) => entry.platform),
      [manifests[0].platform, manifests[1].platform],
    );
    assert.equal(`${await place.read("/arch", { platform: "linux/s390x" })}`, "s390x");
  });

  test("can keep the plain image beside the lazy one, which refers to it", async () => {
    const { place, manifests } = makeIndex();
    const to = newPlace();
    await place.convert({ target: to.target, mergePlatform: true, withReferrer: true });
    const [plain, lazy] = to.json().manifests;
    assert.deepEqual(plain, manifests[0]);
    assert.ok(to.blob(to.json(plain).layers[0]).length > 0);
    assert.equal(lazy.artifactType, "application/vnd.nydus.image.manifest.v1+json");
    assert.equal(to.json(lazy).subject.digest, plain.digest);
    assert.equal(`${await to.read("/arch")}`, HOST_PLATFORM.architecture);
  });
});

test("media types follow the source's, unless OCI's are asked for", async () => {
  const place = newPlace().make(layers);
  const mediaType = "application/vnd.docker.distribution.manifest.v2+json";
  putTag(place.layout, "latest", putBlob(place.layout, mediaType, { ...place.json("latest"), mediaType }));
  const types = ({ mediaType, config, layers }) => [mediaType, config.mediaType, layers.at(-1).mediaType];
  for (const [oci, family] of [
    [false, /docker/],
    [true, /oci/],
  ]) {
    await place.convert({ oci });
    for (const type of types(place.json())) assert.match(type, family);
  }
});

test("a chunk dictionary's chunks are not stored again, and its blobs come along", async () => {
  const dictionary = newPlace().make(layers);
  await dictionary.convert({ chunkSize: 65536 });
  const place = newPlace().make([
    [
      { path: "moved", data: files[1].data },
      { path: "own", data: "own" },
    ],
  ]);
  for (const chunkDict of [dictionary.target, `bootstrap:registry:${dictionary.target}`]) {
    await place.convert({ chunkDict });
    const [own, borrowed, bootstrap] = place.json().layers;
    assert.ok(own.size < 20_000);
    assert.equal(borrowed.digest, dictionary.json().layers[1].digest);
    assert.ok("containerd.io/snapshot/lazuli-head" in bootstrap.annotations);
    assert.ok((await place.read("/moved")).equals(files[1].data));
  }
  await assert.rejects(place.convert({ chunkDict: dictionary.target, chunkSize: 4096 }), { code: "USAGE" });
  await assert.rejects(place.convert({ chunkDict: dictionary.source }), { code: "NOT_LAZY" });
});
