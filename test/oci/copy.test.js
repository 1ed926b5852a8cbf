// `copy` and archives, with skopeo and docker-registry as judges.
import assert from "node:assert/strict";
import { readdirSync, readFileSync, symlinkSync, truncateSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { gzipSync } from "node:zlib";
import { copy } from "#src/oci/copy.js";
import { makeDocument, parseIndex, parseManifest, readBlob } from "#src/oci/manifest.js";
import { ANNOTATION, MEDIA } from "#src/oci/media.js";
import { startDockerRegistry } from "#tools/testbed/docker-registry.js";
import { run, start } from "#tools/testbed/process.js";
import { LAZULI } from "../support/cli.js";
import { needs } from "../support/needs.js";
import { IMAGE, LOGIN, makeImage, putImage, serve, skopeo, source, write } from "./support.js";

const access = { hostsDirs: [] };
const copyImage = (from, to, more) =>
  copy({ source: from, target: to, sourceAccess: access, targetAccess: access, ...more });
const inspect = (reference) => skopeo("inspect", "--raw", "--tls-verify=false", reference);

async function layersOf(t, reference) {
  const from = await source(t, reference);
  return Promise.all(parseManifest((await from.readManifest()).bytes).layers.map((layer) => readBlob(from, layer)));
}

async function withDockerRegistry(t) {
  let judge;
  t.after(() => judge.stop());
  const served = await serve(t);
  judge = await startDockerRegistry(join(served.dir, "registry"));
  return { ...served, judge };
}

describe("copy", { ...needs("skopeo", "docker-registry"), timeout: 30_000 }, () => {
  test("keeps an index's digest through an archive, a layout and a registry, or narrows it", async (t) => {
    const { registry, dir, judge } = await withDockerRegistry(t);
    const manifests = ["amd64", "arm64", "s390x", "unknown"].map((architecture, seed) => {
      const image = makeImage({ seed, architecture });
      putImage(registry, "app", undefined, image);
      return { ...image.manifest.descriptor, platform: { os: seed === 3 ? "unknown" : "linux", architecture } };
    });
    const index = makeDocument(MEDIA.ociIndex, { schemaVersion: 2, mediaType: MEDIA.ociIndex, manifests });
    registry.putManifest("app", "multi", MEDIA.ociIndex, index.bytes);

    const all = { allPlatforms: true };
    await copyImage(`${registry.host}/app:multi`, `oci-archive:${dir}/out/a.tar`, all);
    assert.deepEqual(readdirSync(join(dir, "out")), ["a.tar"]);
    await skopeo("copy", "--all", "--preserve-digests", `oci-archive:${dir}/out/a.tar`, `oci-archive:${dir}/b.tar:x`);
    await copyImage(`oci-archive:${dir}/b.tar`, `oci:${dir}/layout:v1`, all);
    assert.equal(await inspect(`oci:${dir}/layout:v1`), String(index.bytes));
    await copyImage(`oci:${dir}/layout`, `${judge.host}/app`, all);
    await skopeo("copy", "--all", "--src-tls-verify=false", `docker://${judge.host}/app`, `dir:${dir}/pulled`);
    assert.deepEqual(readFileSync(join(dir, "pulled/manifest.json")), index.bytes);

    const one = await copyImage(`${judge.host}/app`, `${judge.host}/one`, { platforms: ["linux/arm64"] });
    assert.equal(one.digest, manifests[1].digest);
    await copyImage(`${judge.host}/app`, `oci:${dir}/layout:v2`, { platforms: ["linux/s390x", "linux/amd64"] });
    assert.deepEqual(parseIndex(Buffer.from(await inspect(`oci:${dir}/layout:v2`))).manifests, [
      manifests[0],
      manifests[2],
    ]);
    await assert.rejects(copyImage(`oci:${dir}/layout`, `${judge.host}/x`), { code: "USAGE", remedy: /v1, v2/ });
  });

  test("brings a ZRAN image's original layers, and garbage collection keeps them", async (t) => {
    const { registry, dir, judge } = await withDockerRegistry(t);
    const lazy = makeImage({ seed: 1, layerAnnotations: { [ANNOTATION.ref]: IMAGE.layer.digest } });
    putImage(registry, "app", "lazy", lazy);
    await copyImage(`${registry.host}/app:lazy`, `oci-archive:${dir}/a.tar`);
    await copyImage(`oci-archive:${dir}/a.tar`, `${judge.host}/far`);
    await run(["docker-registry", "garbage-collect", "--delete-untagged", judge.configFile]);
    assert.deepEqual(await readBlob(await source(t, `${judge.host}/far`), IMAGE.layer), IMAGE.bytes);
    const companion = await inspect(
      `docker://${judge.host}/far:${lazy.manifest.descriptor.digest.replace(":", "-")}.layers`,
    );
    assert.deepEqual(JSON.parse(companion).layers, [IMAGE.layer]);

    putImage(registry, "bare", "lazy", lazy);
    await assert.rejects(copyImage(`${registry.host}/bare:lazy`, `${judge.host}/none`), {
      message: /lacks the original layer/,
    });
    await assert.rejects(layersOf(t, `${judge.host}/none`), { code: "NOT_FOUND" });
  });

  test("writes no tag if a layer is damaged", async (t) => {
    const { registry, dir, judge } = await withDockerRegistry(t);
    registry.blobs.set(IMAGE.layer.digest, Buffer.alloc(IMAGE.layer.size));
    for (const to of [`${judge.host}/app`, `oci:${dir}/layout`, `oci-archive:${dir}/a.tar`]) {
      await assert.rejects(copyImage(`${registry.host}/app`, to), {
        code: "DIGEST_MISMATCH",
        message: new RegExp(IMAGE.layer.digest),
      });
      await assert.rejects(layersOf(t, to), { code: "NOT_FOUND" });
    }
  });

  test("reads what `docker save` writes, old and new, and compressed", async (t) => {
    const { registry, dir } = await serve(t);
    await copyImage(`${registry.host}/app`, `oci:${dir}/layout`);
    await skopeo("copy", `oci:${dir}/layout`, `docker-archive:${dir}/old.tar:app:v1`);
    write(join(dir, "old.tgz"), gzipSync(readFileSync(join(dir, "old.tar"))));
    for (const name of ["old.tar", "old.tar:app:v1", "old.tar:docker.io/library/app:v1", "old.tgz"]) {
      assert.deepEqual(await layersOf(t, `docker-archive:${dir}/${name}`), [IMAGE.tar]);
    }
    await assert.rejects(layersOf(t, `docker-archive:${dir}/old.tar:app:v2`), { code: "NOT_FOUND", remedy: /app:v1/ });

    const pack = (folder) => run(["tar", "-C", join(dir, folder), "-cf", join(dir, `${folder}.tar`), "."]);
    const diff_ids = Array(2).fill(JSON.parse(IMAGE.config.bytes).rootfs.diff_ids[0]);
    write(join(dir, "links/c.json"), { rootfs: { type: "layers", diff_ids } });
    write(join(dir, "links/a/layer.tar"), IMAGE.bytes);
    write(join(dir, "links/b/VERSION"), "1.0");
    symlinkSync("../a/layer.tar", join(dir, "links/b/layer.tar"));
    write(join(dir, "links/manifest.json"), [
      { Config: "c.json", RepoTags: null, Layers: ["a/layer.tar", "b/layer.tar"] },
    ]);
    await pack("links");
    assert.deepEqual(await layersOf(t, `docker-archive:${dir}/links.tar`), [IMAGE.bytes, IMAGE.bytes]);

    const annotations = { [ANNOTATION.imageName]: "docker.io/library/app:v1", [ANNOTATION.refName]: "v1" };
    write(join(dir, "layout/index.json"), {
      schemaVersion: 2,
      manifests: [{ ...IMAGE.manifest.descriptor, annotations }],
    });
    await pack("layout");
    assert.deepEqual(await layersOf(t, `docker-archive:${dir}/layout.tar:app:v1`), [IMAGE.bytes]);

    truncateSync(join(dir, "old.tar"), 100_000);
    await assert.rejects(layersOf(t, `docker-archive:${dir}/old.tar`), { code: "MALFORMED", message: /cut short/ });
    await assert.rejects(layersOf(t, `docker-archive:${dir}/links/c.json`), { message: /not a tar archive/ });
    await assert.rejects(layersOf(t, `oci:${dir}/layout.tar`), { code: "NOT_FOUND", remedy: /oci-archive:/ });
  });

  test("the command copies, and gives one line for a missing image or a refused login", async (t) => {
    const { registry, dir } = await serve(t);
    const lazuli = async (tag) => {
      const flags = [
        "--source",
        `${registry.host}/app:${tag}`,
        "--target",
        `oci:${dir}/out`,
        "--hosts-dir",
        dir,
        "--json",
      ];
      const child = start([...LAZULI, "copy", ...flags]);
      await new Promise((resolve) => child.process.on("close", resolve));
      return `${await child.exited} ${child.log()}`;
    };
    assert.equal(await lazuli("latest"), `0 ${JSON.stringify(IMAGE.manifest.descriptor)}\n`);
    assert.match(
      await lazuli("nope"),
      /^1 lazuli: the image \S+app:nope does not exist\. Check the name and the tag.*\n$/,
    );
    registry.options.auth = { type: "token", ...LOGIN };
    assert.match(await lazuli("latest"), /^1 lazuli: \S+ refused to sign in without a login\. .*docker login.*\n$/);
  });
});
