// Small ordinary images in OCI layouts, and data to put in them.
import { execFileSync } from "node:child_process";
import { createCipheriv, hash } from "node:crypto";
import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { gunzipSync, gzipSync } from "node:zlib";
import { convert } from "#src/convert/convert.js";
import { makeTar } from "./tar.js";

const OCI = "application/vnd.oci.image";
export const HOST_PLATFORM = { os: "linux", architecture: process.arch === "x64" ? "amd64" : process.arch };

export const digestOf = (bytes) => `sha256:${hash("sha256", bytes)}`;
export const blobPath = (dir, digest) => join(dir, "blobs", ...digest.split(":"));
export const readJson = (dir, { digest }) => JSON.parse(readFileSync(blobPath(dir, digest), "utf8"));

/** Bytes that do not compress, the same for the same `seed`. */
export function noise(size, seed = 0) {
  return createCipheriv("aes-256-ctr", hash("sha256", String(seed), "buffer"), Buffer.alloc(16)).update(
    Buffer.alloc(size),
  );
}

/** Bytes that compress to about a third, with repeats near and far, the same for the same `seed`. */
export function prose(size, seed = 0) {
  const words = noise(3072, "words").toString("base64");
  const picks = noise(Math.ceil(size / 4), seed);
  const text = Buffer.alloc(size);
  for (let i = 0, at = 0; at < size; i++) at += text.write(words.substr(picks[i] * 16, 4 + (picks[i] % 3)), at);
  return text;
}

/** Stores bytes, or an object as JSON, and returns the descriptor. */
export function putBlob(dir, mediaType, content) {
  const bytes = Buffer.isBuffer(content) ? content : Buffer.from(JSON.stringify(content));
  const digest = digestOf(bytes);
  mkdirSync(join(dir, "blobs/sha256"), { recursive: true });
  writeFileSync(blobPath(dir, digest), bytes);
  return { mediaType, digest, size: bytes.length };
}

/**
 * Stores an image with no tag, and returns its manifest's descriptor. A layer is a list of entries for `makeTar`, a
 * tar or tar.gz in a Buffer (stored as it is), or `{ stored, tar, mediaType }`. `config` holds Cmd, Env and the like.
 */
export function putImage(dir, layers, { config = {}, platform = HOST_PLATFORM } = {}) {
  const parts = layers.map((layer) => {
    if (Array.isArray(layer)) {
      const tar = makeTar(layer);
      return { tar, stored: gzipSync(tar) };
    }
    if (!Buffer.isBuffer(layer)) return layer;
    return layer[0] === 0x1f
      ? { tar: gunzipSync(layer), stored: layer }
      : { tar: layer, stored: layer, mediaType: `${OCI}.layer.v1.tar` };
  });
  const manifest = {
    schemaVersion: 2,
    mediaType: `${OCI}.manifest.v1+json`,
    config: putBlob(dir, `${OCI}.config.v1+json`, {
      ...platform,
      config,
      rootfs: { type: "layers", diff_ids: parts.map(({ tar }) => digestOf(tar)) },
      history: parts.map((_, i) => ({ created_by: `layer ${i}` })),
    }),
    layers: parts.map(({ stored, mediaType = `${OCI}.layer.v1.tar+gzip` }) => putBlob(dir, mediaType, stored)),
  };
  return putBlob(dir, manifest.mediaType, manifest);
}

const REF_NAME = "org.opencontainers.image.ref.name";

function tagged(dir) {
  const path = join(dir, "index.json");
  return existsSync(path) ? JSON.parse(readFileSync(path, "utf8")).manifests : [];
}

/** The descriptor that `tag` names in a layout, if any. */
export const findTag = (dir, tag) => tagged(dir).find((entry) => entry.annotations?.[REF_NAME] === tag);

/** Names a manifest or an index, and returns the reference "oci:DIR:TAG". */
export function putTag(dir, tag, descriptor) {
  const others = tagged(dir).filter((entry) => entry.annotations?.[REF_NAME] !== tag);
  const manifests = [...others, { ...descriptor, annotations: { [REF_NAME]: tag } }];
  writeFileSync(join(dir, "oci-layout"), JSON.stringify({ imageLayoutVersion: "1.0.0" }));
  writeFileSync(join(dir, "index.json"), JSON.stringify({ schemaVersion: 2, manifests }));
  return `oci:${dir}:${tag}`;
}

/** `putImage` under `options.tag` ("latest"). Returns the reference. */
export function makeImage(dir, layers, { tag = "latest", ...options } = {}) {
  return putTag(dir, tag, putImage(dir, layers, options));
}

/** Makes an image in the layout `dir` and converts it, with any more of `convert`'s options. Returns `target`. */
export async function makeLazyImage(dir, layers, { config, target = `oci:${dir}:lazy`, ...options } = {}) {
  await convert({ source: makeImage(dir, layers, { config }), target, cacheDir: join(dir, "converting"), ...options });
  return target;
}

/** The entries of a root that runs: this host's static busybox, with its applets in /bin. It needs "busybox". */
export function busyboxLayer() {
  const path = execFileSync("which", ["busybox"], { encoding: "utf8" }).trim();
  const applets = execFileSync(path, ["--list"], { encoding: "utf8" }).split("\n");
  return [
    ...["bin/", "dev/", "etc/", "proc/", "root/", "sys/"].map((name) => ({ path: name })),
    { path: "tmp/", mode: 0o1777 },
    { path: "bin/busybox", mode: 0o755, data: readFileSync(path) },
    ...applets.filter((name) => name && name !== "busybox").map((name) => ({ path: `bin/${name}`, target: "busybox" })),
    { path: "etc/passwd", data: "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n" },
    { path: "etc/group", data: "root:x:0:\nnogroup:x:65534:\n" },
  ];
}

/** A runnable image: `busyboxLayer`, then `layers`. Returns the reference. */
export function makeBusyboxImage(dir, { layers = [], config, ...options } = {}) {
  const defaults = { Cmd: ["sh"], Env: ["PATH=/bin"] };
  return makeImage(dir, [busyboxLayer(), ...layers], { ...options, config: { ...defaults, ...config } });
}
