// The two-layer image from which other tools built the files in fixtures/. Change it, and they must be built again.
// It keeps to what all of those tools can store: UTF-8 names, whole seconds, and hardlinks between regular files.
import { createHash } from "node:crypto";
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { gzipSync } from "node:zlib";
import { deviceNumber } from "#src/format/tar/reader.js";
import { TAR_END, tarHeader, tarPadding } from "#src/format/tar/writer.js";
import { S_IFBLK, S_IFCHR, S_IFDIR, S_IFIFO, S_IFLNK, S_IFREG, toByteString } from "#src/format/tree.js";
import { ociDigest } from "#src/native/digest.js";
import { MEDIA } from "#src/oci/media.js";

const noise = (seed, outputLength) => createHash("shake128", { outputLength }).update(seed).digest();
const lines = (count, period) =>
  Array.from({ length: count }, (_, i) => `line ${i % period} of a long file\n`).join("");

const defaults = { uid: 0, gid: 0, mtime: 1_700_000_000, mtimeNsec: 0, size: 0, rdev: 0 };
const entry = (path, mode, more) => ({ ...defaults, path: toByteString(path), mode, ...more });
const dir = (path, mode = 0o755, more = {}) => entry(path, S_IFDIR | mode, more);
const symlink = (path, target) => entry(path, S_IFLNK | 0o777, { target });
const file = (path, data = "", mode = 0o644, more = {}) =>
  entry(path, S_IFREG | mode, { data: Buffer.from(data), size: Buffer.byteLength(data), ...more });
const xattrs = (values) => ({ xattrs: new Map(Object.entries(values).map(([k, v]) => [k, Buffer.from(v)])) });
const toolXattrs = xattrs({ "user.binary": [0, 1, 255], "security.note": "kept" });

/** File contents that tests look for. `long` takes several gzip spans, and `tool` is stored raw. */
export const SAMPLE = { long: Buffer.from(lines(110_000, 211)), tool: noise("tool", 2500), motd: "second layer\n" };

export const SAMPLE_LAYERS = [
  [
    dir("./"),
    dir("bin/"),
    file("bin/tool", SAMPLE.tool, 0o4755, toolXattrs),
    entry("bin/tool-again", 0o4755, { link: "bin/tool", ...toolXattrs }),
    symlink("bin/alias", "tool"),
    symlink("bin/far", `../${"long/../".repeat(40)}etc/motd`),
    dir("dev/"),
    entry("dev/null", S_IFCHR | 0o666, { rdev: deviceNumber(1, 3) }),
    entry("dev/disk", S_IFBLK | 0o660, { rdev: deviceNumber(8, 17), gid: 6 }),
    entry("dev/pipe", S_IFIFO | 0o600),
    dir("etc/", 0o755, xattrs({ "user.folder": "yes" })),
    file("etc/motd", "first layer\n"),
    file("etc/gone", "removed by the second layer\n"),
    file("etc/empty"),
    file("etc/-sorts-before-dot", "-\n"),
    file("etc/größe", lines(40, 7), 0o640, { uid: 3_000_000, gid: 70_000, mtime: 4_000_000_000 }),
    dir("long/"),
    file("long/text", SAMPLE.long),
    file("long/twin-a", lines(300, 13)),
    file("long/twin-b", lines(300, 13)),
    dir("many/", 0o1777),
    ...Array.from({ length: 24 }, (_, i) => file(`many/${String(i).padEnd(180, "n")}`, i % 3 ? "" : lines(i + 1, 5))),
    dir("opaque/"),
    file("opaque/hidden", "hidden\n"),
  ],
  [
    dir("./"),
    dir("etc/", 0o755, xattrs({ "user.folder": "yes" })),
    file("etc/.wh.gone"),
    file("etc/motd", SAMPLE.motd),
    symlink("etc/root", "/"),
    dir("opaque/"),
    file("opaque/.wh..wh..opq"),
    file("opaque/shown", lines(9000, 97)),
  ],
];

export function sampleTar(entries) {
  const parts = entries.flatMap((one) => [tarHeader(one), one.data ?? Buffer.alloc(0), tarPadding(one.size)]);
  return Buffer.concat([...parts, TAR_END]);
}

/** Writes the image as an OCI layout in `folder`, with the tag `latest`. */
export function writeSampleImage(folder, layers = SAMPLE_LAYERS) {
  mkdirSync(join(folder, "blobs/sha256"), { recursive: true });
  const store = (mediaType, content) => {
    const bytes = Buffer.isBuffer(content) ? content : Buffer.from(JSON.stringify(content));
    writeFileSync(join(folder, "blobs", ...ociDigest(bytes).split(":")), bytes);
    return { mediaType, digest: ociDigest(bytes), size: bytes.length };
  };
  const tars = layers.map(sampleTar);
  const manifest = store(MEDIA.ociManifest, {
    schemaVersion: 2,
    mediaType: MEDIA.ociManifest,
    config: store(MEDIA.ociConfig, {
      os: "linux",
      architecture: "amd64",
      config: { Cmd: ["/bin/tool"] },
      rootfs: { type: "layers", diff_ids: tars.map((tar) => ociDigest(tar)) },
      history: tars.map((_, i) => ({ created_by: `layer ${i}` })),
    }),
    // Little memory makes short deflate blocks, and so places to resume at in so small a layer.
    layers: tars.map((tar) => store(MEDIA.ociLayerGzip, gzipSync(tar, { memLevel: 2 }))),
  });
  const annotations = { "org.opencontainers.image.ref.name": "latest" };
  writeFileSync(
    join(folder, "index.json"),
    JSON.stringify({ schemaVersion: 2, manifests: [{ ...manifest, annotations }] }),
  );
  writeFileSync(join(folder, "oci-layout"), '{"imageLayoutVersion":"1.0.0"}');
  return `oci:${folder}:latest`;
}
