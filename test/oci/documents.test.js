import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import { LazuliError } from "#src/errors.js";
import {
  documentOf,
  makeDocument,
  parseConfig,
  parseIndex,
  parseManifest,
  resolveManifest,
} from "#src/oci/manifest.js";
import { MEDIA } from "#src/oci/media.js";
import { openTarget } from "#src/oci/open.js";
import { formatReference, parseReference } from "#src/oci/reference.js";
import { parseChallenge } from "#src/oci/registry/auth.js";
import { hostsOf } from "#src/oci/registry/hosts.js";
import { matchesImage } from "#src/oci/registry/providers.js";
import { IMAGE, makeImage } from "./support.js";

const DIGEST = `sha256:${"ab".repeat(32)}`;

test("references expand as Docker and skopeo expand them", () => {
  for (const [short, full = short] of [
    ["node", "docker.io/library/node:latest"],
    [" myapp:1.0\r\n", "docker.io/library/myapp:1.0"],
    ["user/app", "docker.io/user/app:latest"],
    ["index.docker.io/node:20", "docker.io/library/node:20"],
    ["localhost/app", "localhost/app:latest"],
    ["docker://Registry.Example:5000/a/b__c", "registry.example:5000/a/b__c:latest"],
    ["[::1]:5000/app:v1"],
    [`quay.io/app@${DIGEST}`],
    [`quay.io/app:v1@${DIGEST}`],
    ["oci:some dir/a@b"],
    [`oci:dir:v1@${DIGEST}`],
    ["docker-archive:a.tar:example.org/app:v1"],
  ]) {
    assert.equal(formatReference(parseReference(short)), full);
  }
  for (const bad of [
    "",
    "App",
    "a//b",
    "a:b:c",
    "r.io/a/../b",
    "a@sha256:12",
    "./dir",
    "oci:",
    "oci:dir:",
    "https://r.io/a",
    "r.io:99999/a",
  ]) {
    assert.throws(() => parseReference(bad), { code: "USAGE" }, bad);
  }
});

test("a layout or an archive is written only under a name that the OCI specification allows", async () => {
  for (const tag of ["v1", "1.0-rc1+b2", "a--b", "example.org/app:v1"]) {
    assert.equal((await openTarget(`oci:unwritten:${tag}`)).name, `oci:unwritten:${tag}`);
  }
  for (const place of ["oci:unwritten", "oci-archive:unwritten.tar"]) {
    for (const tag of ["a b", " v1", "a\nb", "-x", "../x", "v1:", "é"]) {
      await assert.rejects(openTarget(`${place}:${tag}`), { code: "USAGE", message: /cannot name an image/ }, tag);
    }
  }
});

test("plain HTTP is tried only on loopback, or when allowed", async () => {
  const roots = async (name, access) => (await hostsOf(name, { hostsDirs: [], ...access }))[0].roots;
  assert.deepEqual(await roots("docker.io"), ["https://registry-1.docker.io/v2"]);
  assert.deepEqual(await roots("127.example.org", { insecure: true }), ["https://127.example.org/v2"]);
  assert.equal((await roots("localhost:5000"))[0], "http://localhost:5000/v2");
  assert.equal((await roots("r.test:5000", { plainHttp: true }))[0], "http://r.test:5000/v2");
});

test("a manifest is refused if a digest could name another file, or a size is no size", () => {
  const manifest = JSON.parse(IMAGE.manifest.bytes);
  for (const defect of [
    { digest: "sha256:../../x" },
    { size: -1 },
    { size: "1" },
    { size: 2 ** 60 },
    { annotations: { a: 1 } },
  ]) {
    const bytes = Buffer.from(JSON.stringify({ ...manifest, layers: [{ ...IMAGE.layer, ...defect }] }));
    assert.throws(() => parseManifest(bytes), { code: "MALFORMED", message: /"layers"/ });
  }
  const tall = makeDocument(MEDIA.ociManifest, { ...manifest, layers: Array(1025).fill(IMAGE.layer) });
  assert.throws(() => parseManifest(tall.bytes), { code: "LIMIT" });
  assert.throws(() => documentOf(Buffer.from('{"schemaVersion":1}')), { code: "UNSUPPORTED", message: /schema 1/ });
});

test("any JSON in any field gives a document or a LazuliError", () => {
  const valid = { ...JSON.parse(IMAGE.config.bytes), ...JSON.parse(IMAGE.manifest.bytes), manifests: [IMAGE.layer] };
  const property = fc.property(fc.constantFrom(...Object.keys(valid)), fc.jsonValue(), (key, value) => {
    for (const parse of [parseManifest, parseIndex, parseConfig, documentOf]) {
      try {
        parse(Buffer.from(JSON.stringify({ ...valid, [key]: value })));
      } catch (error) {
        assert.ok(error instanceof LazuliError, error);
      }
    }
  });
  fc.assert(property, { seed: 1, numRuns: 500 });
});

test("an index yields the nearest platform, past attestations and through nested indexes", async () => {
  const documents = new Map();
  const keep = (document, more) => {
    documents.set(document.descriptor.digest, document);
    return { ...document.descriptor, ...more };
  };
  const entry = (name, more) => {
    const [os, architecture, variant] = name.split("/");
    return keep(makeImage({ seed: documents.size, size: 512 }).manifest, {
      platform: { os, architecture, variant },
      ...more,
    });
  };
  const index = (manifests) => keep(makeDocument(MEDIA.ociIndex, { schemaVersion: 2, manifests }));
  const lazy = entry("linux/amd64", { artifactType: MEDIA.nydusArtifact });
  const [v3, plain, arm64, v6, v7] = ["amd64/v3", "amd64", "arm64/v8", "arm/v6", "arm/v7"].map((p) =>
    entry(`linux/${p}`),
  );
  const top = index([entry("unknown/unknown"), v3, lazy, plain, index([arm64, v6, v7])]);
  const pick = async (platform, preferLazy, from = top) =>
    (await resolveManifest(async (digest) => documents.get(digest ?? from.digest), { platform, preferLazy })).document
      .descriptor.digest;

  assert.equal(await pick("linux/amd64"), plain.digest);
  assert.equal(await pick("Linux/x86_64", true), lazy.digest);
  assert.equal(await pick("linux/amd64/v4"), v3.digest);
  assert.equal(await pick("arm64", true), arm64.digest);
  assert.equal(await pick("linux/arm"), v7.digest);
  assert.equal(await pick("linux/arm/v6"), v6.digest);
  await assert.rejects(pick("linux/s390x"), { code: "NOT_FOUND", remedy: /linux\/arm\/v6/ });
  let bomb = top;
  for (let depth = 0; depth < 30; depth++) bomb = index([bomb, bomb]);
  await assert.rejects(pick("linux/amd64", false, bomb), { code: "LIMIT" });
});

test("a challenge may hold commas, escapes and several schemes", () => {
  const { scheme, parameters } = parseChallenge(
    'Basic realm="x", bearer Realm="https://a/t?q=\\"",service=r,scope="repository:a:pull,push"',
  );
  assert.equal(scheme, "bearer");
  assert.deepEqual(Object.fromEntries(parameters), {
    realm: 'https://a/t?q="',
    service: "r",
    scope: "repository:a:pull,push",
  });
  assert.equal(parseChallenge("Negotiate"), undefined);
});

test("a provider's patterns match as kubelet's do", () => {
  for (const [pattern, image, matches] of [
    ["*.dkr.ecr.*.amazonaws.com", "1.dkr.ecr.eu-west-1.amazonaws.com/app", true],
    ["*.example.org", "a.b.example.org/app", false],
    ["example.org", "exampleXorg/app", false],
    ["example.org", "example.org.evil.test/app", false],
    ["example.org", "example.org:5000/app", false],
    ["example.org:5000/team", "example.org:5000/team/app", true],
    ["example.org/team", "example.org/other", false],
  ]) {
    assert.equal(matchesImage(pattern, image), matches, `${pattern} ${image}`);
  }
});
