// One contract for every place that holds images or blobs.
import assert from "node:assert/strict";
import { createServer } from "node:http";
import { join } from "node:path";
import { buffer } from "node:stream/consumers";
import { describe, test } from "node:test";
import aws4 from "aws4";
import { readBytes } from "#src/oci/manifest.js";
import { openBackend } from "#src/oci/open.js";
import { startDockerRegistry } from "#tools/testbed/docker-registry.js";
import { start } from "#tools/testbed/process.js";
import { freePort } from "#tools/testbed/scratch.js";
import { needs } from "../support/needs.js";
import { IMAGE, listen, makeImage, scratch, serve, source, target, write } from "./support.js";

const { digest, size } = IMAGE.layer;
const ID = digest.slice(7);
const ABSENT = `sha256:${"0".repeat(64)}`;

async function checkBlobs(from) {
  assert.equal(await from.blobSize(digest), size);
  for (const [offset, length] of [
    [0, size],
    [0, 1],
    [size - 1, 1],
    [12_345, 100_000],
    [7, 0],
  ]) {
    assert.deepEqual(await readBytes(from, digest, offset, length), IMAGE.bytes.subarray(offset, offset + length));
  }
  await assert.rejects(readBytes(from, digest, size - 4, 8), { code: "MALFORMED", message: /fewer than/ });
  await assert.rejects(readBytes(from, ABSENT, 0, 1), { code: "NOT_FOUND" });
  await assert.rejects(readBytes(from, "sha256:../../etc/passwd", 0, 1), { code: "MALFORMED" });
}

const embedded = (options) => async (t) => `${(await serve(t, options)).registry.host}/a/b`;

const PLACES = {
  "the embedded registry": [embedded()],
  "a registry with tokens, redirects and referrers": [
    embedded({ auth: { type: "token" }, redirectSeconds: 60, referrers: true }),
  ],
  "docker-registry": [
    async (t) => {
      let registry;
      t.after(() => registry.stop());
      registry = await startDockerRegistry(scratch(t));
      return `${registry.host}/a/b`;
    },
    needs("docker-registry"),
  ],
  "a layout": [(t) => `oci:${scratch(t)}/new folder`],
  "an archive": [(t) => `oci-archive:${scratch(t)}/image.tar`],
};

for (const [name, [place, options]] of Object.entries(PLACES)) {
  test(`${name} gives back what was written`, { ...options, timeout: 20_000 }, async (t) => {
    const reference = await place(t);
    const to = await target(t, `${reference}:v1`);
    assert.equal(await to.hasBlob(digest), false);
    assert.deepEqual(await to.writeBlob([IMAGE.bytes.subarray(0, 9), Buffer.alloc(0), IMAGE.bytes.subarray(9)]), {
      digest,
      size,
    });
    assert.equal(await to.hasBlob(digest), true);
    const empty = await to.writeBlob([]);
    await to.writeBlob([IMAGE.config.bytes]);
    await to.writeManifest(IMAGE.manifest);
    const subject = IMAGE.manifest.descriptor;
    const referrers = [1, 2].map((n) => makeImage({ subject, layerAnnotations: { n: String(n) } }).manifest);
    await Promise.all([...referrers, referrers[0]].map((referrer) => to.writeManifest(referrer)));
    await assert.rejects(async () => (await source(t, `${reference}:v1`)).readManifest(), { code: "NOT_FOUND" });
    await to.commit(IMAGE.manifest);

    const from = await source(t, `${reference}:v1`);
    assert.deepEqual(await from.readManifest(), IMAGE.manifest);
    assert.deepEqual(
      await (await source(t, `${reference}@${referrers[0].descriptor.digest}`)).readManifest(),
      referrers[0],
    );
    const digests = (descriptors) => descriptors.map((descriptor) => descriptor.digest).sort();
    assert.deepEqual(
      digests(await from.referrers(subject.digest)),
      digests(referrers.map(({ descriptor }) => descriptor)),
    );
    assert.deepEqual(await from.referrers(ABSENT), []);
    assert.deepEqual(await buffer(from.openBlob(IMAGE.layer)), IMAGE.bytes);
    assert.deepEqual([await from.blobSize(empty.digest), (await buffer(from.openBlob(empty))).length], [0, 0]);
    await assert.rejects(buffer(from.openBlob({ digest, size: size + 1 })), { code: "DIGEST_MISMATCH" });
    await checkBlobs(from);
  });
}

describe("back ends", { timeout: 30_000 }, () => {
  async function open(t, backend) {
    const from = await openBackend({ access: { hostsDirs: [] }, ...backend });
    t.after(() => from.close());
    return from;
  }

  test("registry", async (t) => {
    await checkBlobs(await open(t, { type: "registry", repository: `${(await serve(t)).registry.host}/app` }));
  });

  test("localfs", async (t) => {
    const dir = scratch(t);
    const blobFile = write(join(dir, "second", ID), IMAGE.bytes);
    await checkBlobs(await open(t, { type: "localfs", dirs: [join(dir, "first"), join(dir, "second")] }));
    assert.equal(await (await open(t, { type: "localfs", dirs: [], blobFile })).blobSize(ABSENT), size);
  });

  test("http-proxy, at a URL and at a Unix socket", async (t) => {
    const { registry, dir } = await serve(t);
    const relay = async ({ url, headers: { range } }, response) => {
      const reply = await fetch(`http://${registry.host}/v2/app/blobs/${url.replace("/blobs/", "sha256:")}`, {
        headers: { range },
      });
      response.writeHead(reply.status, Object.fromEntries(reply.headers)).end(Buffer.from(await reply.arrayBuffer()));
    };
    const socket = join(dir, "socket");
    await listen(t, createServer(relay), socket);
    for (const address of [`http://127.0.0.1:${await listen(t, createServer(relay))}`, socket]) {
      await checkBlobs(await open(t, { type: "http-proxy", address, path: "/blobs" }));
    }
  });

  const minio = needs("minio").skip && "needs minio (minio-server on conda-forge)";
  test("S3, as MinIO serves it", { skip: minio }, async (t) => {
    let server;
    t.after(() => server.stop());
    const dir = scratch(t);
    const keys = { accessKeyId: "lazuli", secretAccessKey: "lazuli-secret" };
    const host = `127.0.0.1:${await freePort()}`;
    const env = { PATH: process.env.PATH, HOME: dir, MINIO_BROWSER: "off", MINIO_UPDATE: "off" };
    Object.assign(env, { MINIO_ROOT_USER: keys.accessKeyId, MINIO_ROOT_PASSWORD: keys.secretAccessKey });
    server = start(["minio", "server", "--quiet", "--address", host, join(dir, "data")], { env });
    const put = async (path, body) => {
      const { headers } = aws4.sign({ service: "s3", method: "PUT", host, path, body }, keys);
      return (await fetch(`http://${host}${path}`, { method: "PUT", headers, body })).ok;
    };
    await server.until(() => put("/images").catch(() => false), 50);
    assert.ok(await put(`/images/team%20a%2Bb/${ID}`, IMAGE.bytes));

    const backend = {
      type: "s3",
      endpoint: `http://${host}`,
      region: "us-east-1",
      bucket: "images",
      prefix: "team a+b/",
    };
    await checkBlobs(await open(t, { ...backend, ...keys }));
    const stranger = await open(t, { ...backend, ...keys, secretAccessKey: "wrong" });
    await assert.rejects(stranger.blobSize(digest), { code: "DENIED", message: /SignatureDoesNotMatch/ });
  });
});
