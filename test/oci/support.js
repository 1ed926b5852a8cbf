import { once } from "node:events";
import { chmodSync, mkdirSync, rmSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { gzipSync } from "node:zlib";
import { plainTarHeader } from "#src/format/tar/header.js";
import { ociDigest } from "#src/native/digest.js";
import { makeDocument } from "#src/oci/manifest.js";
import { MEDIA } from "#src/oci/media.js";
import { openSource, openTarget } from "#src/oci/open.js";
import { run } from "#tools/testbed/process.js";
import { startRegistry } from "#tools/testbed/registry.js";
import { tempDir } from "#tools/testbed/scratch.js";
import { noise } from "../support/images.js";

export const LOGIN = { username: "ada", password: "pa:ss wörd" };

/** A folder for this test, which also stands in for ~/.docker. */
export function scratch(t) {
  const dir = tempDir();
  process.env.DOCKER_CONFIG = dir;
  t.after(() => rmSync(dir, { recursive: true, force: true }));
  return dir;
}

export function write(path, content) {
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, typeof content === "string" || Buffer.isBuffer(content) ? content : JSON.stringify(content));
  return path;
}

export function script(path, text) {
  chmodSync(write(path, `#!/bin/sh\n${text}\n`), 0o755);
}

export function setEnv(t, variables) {
  for (const [name, value] of Object.entries(variables)) {
    const before = process.env[name];
    process.env[name] = value;
    t.after(() => (before === undefined ? delete process.env[name] : Object.assign(process.env, { [name]: before })));
  }
}

export function dockerLogin(dir, host, { username, password } = LOGIN) {
  write(join(dir, "config.json"), {
    auths: { [host]: { auth: Buffer.from(`${username}:${password}`).toString("base64") } },
  });
}

async function opened(t, open, reference, access) {
  const place = await open(reference, { hostsDirs: [], ...access });
  t.after(() => place.close());
  return place;
}

export const source = (t, reference, access) => opened(t, openSource, reference, access);
export const target = (t, reference, access) => opened(t, openTarget, reference, access);

/** A valid image of one layer, which holds one file. */
export function makeImage({ seed = 0, size = 256 * 1024, architecture = "amd64", ...extra } = {}) {
  const tar = Buffer.concat([plainTarHeader("file", size), noise(size, seed), Buffer.alloc(1024)]);
  const bytes = gzipSync(tar, { level: 1 });
  const layer = { mediaType: MEDIA.ociLayerGzip, digest: ociDigest(bytes), size: bytes.length };
  const rootfs = { type: "layers", diff_ids: [ociDigest(tar)] };
  const config = makeDocument(MEDIA.ociConfig, { os: "linux", architecture, rootfs });
  const layers = [{ ...layer, annotations: extra.layerAnnotations }];
  const body = {
    schemaVersion: 2,
    mediaType: MEDIA.ociManifest,
    config: config.descriptor,
    layers,
    subject: extra.subject,
  };
  return { tar, bytes, layer, config, manifest: makeDocument(MEDIA.ociManifest, body) };
}

export function putImage(registry, repository, tag, { bytes, config, manifest }) {
  for (const blob of [bytes, config.bytes]) registry.putBlob(repository, blob);
  registry.putManifest(repository, tag, MEDIA.ociManifest, manifest.bytes);
}

export const IMAGE = makeImage();

/** An embedded registry that holds `IMAGE` as app:latest. */
export async function serve(t, options) {
  const dir = scratch(t);
  const registry = await startRegistry(options);
  t.after(() => registry.close());
  putImage(registry, "app", "latest", IMAGE);
  return {
    dir,
    registry,
    open: (access) => source(t, `${registry.host}/app`, access),
    count: (kind, status) => registry.log.filter((r) => r.kind === kind && (!status || r.status === status)).length,
  };
}

/** A hook that applies `fault` to the first `times` requests of one kind. */
export function firstOf(kind, times, fault) {
  let left = times;
  return (request, context) => (request.kind === kind && left-- > 0 ? fault(request, context) : undefined);
}

/** Starts `server` on a loopback port or a Unix socket, until the test ends. */
export async function listen(t, server, path) {
  const sockets = new Set();
  server.on("connection", (socket) => sockets.add(socket));
  await once(path ? server.listen(path) : server.listen(0, "127.0.0.1"), "listening");
  t.after(() => {
    server.close();
    for (const socket of sockets) socket.destroy();
  });
  return server.address().port;
}

/** A self-signed certificate for 127.0.0.1 and registry.test, which is its own authority. */
export async function certificate(dir, name) {
  const [cert, key] = [join(dir, `${name}.crt`), join(dir, `${name}.key`)];
  const flags = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2".split(" ");
  const names = ["-subj", `/CN=${name}`, "-addext", "subjectAltName=IP:127.0.0.1,DNS:registry.test"];
  await run(["openssl", ...flags, ...names, "-out", cert, "-keyout", key]);
  return { cert, key };
}

export const skopeo = (...args) => run(["skopeo", "--insecure-policy", ...args]);
