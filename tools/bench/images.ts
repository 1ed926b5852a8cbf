// Builds the benchmark's images from Debian's packages, as OCI layouts.
import { createCipheriv, createHash, type Hash } from "node:crypto";
import { createReadStream, createWriteStream, existsSync } from "node:fs";
import { link, mkdir, readFile, rename, rm, writeFile } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { pipeline } from "node:stream/promises";
import { createGzip } from "node:zlib";
import { GO_ARCH } from "../testbed/containerd.js";
import { run } from "../testbed/process.js";
import { IMAGES, type ImageRecipe, PATH } from "./catalog.js";

interface Layer {
  /** Holds `files/`, an overlayfs layer, and `layer.gz`. */
  dir: string;
  diffId: string;
  digest: string;
  size: number;
}

const OCI = "application/vnd.oci.image";
const MIRROR = "http://deb.debian.org/debian";

/** Runs in a mount namespace of its own: $1 is the layer's folder, $2 the lower layers, the rest are packages. */
const INSTALL = `
  cd "$1"; lower=$2; shift 2
  mkdir root work
  mount -t overlay -o "lowerdir=$lower,upperdir=files,workdir=work,metacopy=off,redirect_dir=off" overlay root
  mount -t proc proc root/proc
  mount --rbind /dev root/dev
  for file in etc/resolv.conf etc/hosts; do mount --bind "/$file" "root/$file"; done
  for folder in var/lib/apt/lists var/cache/apt etc/apt/sources.list.d; do mount -t tmpfs tmpfs "root/$folder"; done
  echo "deb ${MIRROR}-security bookworm-security main" >root/etc/apt/sources.list.d/security.list
  chroot root apt-get -q update
  chroot root apt-get -qy -t bookworm -o Dpkg::Options::=--force-unsafe-io --no-install-recommends install "$@"`;

const sha256 = (data: string) => createHash("sha256").update(data).digest("hex");
const hashing = (hash: Hash) =>
  async function* (source: AsyncIterable<Buffer>) {
    for await (const bytes of source) {
      hash.update(bytes);
      yield bytes;
    }
  };

/** Tars `files/`, with overlayfs's whiteouts spelled as OCI's. */
async function packLayer(dir: string): Promise<Layer> {
  const [files, tar] = [join(dir, "files"), join(dir, "layer.tar")];
  const list = async (...tests: string[]) =>
    (await run(["find", ".", "-mindepth", "1", ...tests, "-printf", "%P\\0"], { cwd: files })).split("\0").slice(0, -1);
  const isWhiteout = ["(", "-type", "c", "!", "-path", "./dev/*", ")"];
  const names = await list("!", ...isWhiteout);
  const markers = (await list(...isWhiteout)).map((path) => join(dirname(path), `.wh.${basename(path)}`));
  await Promise.all(markers.map((path) => writeFile(join(files, path), "")));
  await run(["tar", "-cf", tar, "--numeric-owner", "--no-recursion", "--null", "-T-"], {
    cwd: files,
    input: [...names, ...markers].sort().join("\0"),
  });
  await Promise.all(markers.map((path) => rm(join(files, path))));

  const [plain, packed] = [createHash("sha256"), createHash("sha256")];
  const out = createWriteStream(join(dir, "layer.gz"));
  const source = createReadStream(tar, { highWaterMark: 1 << 20 });
  await pipeline(source, hashing(plain), createGzip({ chunkSize: 1 << 20 }), hashing(packed), out);
  await rm(tar);
  return {
    dir,
    diffId: `sha256:${plain.digest("hex")}`,
    digest: `sha256:${packed.digest("hex")}`,
    size: out.bytesWritten,
  };
}

const building = new Map<string, Promise<Layer>>();

/** The layer kept in `dir`, which `fill` makes the first time. */
function keptLayer(dir: string, fill: (files: string) => Promise<unknown>): Promise<Layer> {
  const build = async () => {
    const record = join(dir, "layer.json");
    if (existsSync(record)) return { ...JSON.parse(await readFile(record, "utf8")), dir };
    await rm(dir, { recursive: true, force: true });
    await mkdir(join(dir, "files"), { recursive: true });
    await fill(join(dir, "files"));
    const layer = await packLayer(dir);
    await writeFile(record, JSON.stringify(layer));
    return layer;
  };
  const layer = building.get(dir) ?? build();
  building.set(dir, layer);
  return layer;
}

function* noise(bytes: number) {
  const cipher = createCipheriv("aes-128-ctr", Buffer.alloc(16), Buffer.alloc(16));
  for (let left = bytes; left > 0; left -= 1 << 20) yield cipher.update(Buffer.alloc(Math.min(left, 1 << 20)));
}

async function buildLayers(store: string, { layers: cells, weights, rebuilt }: ImageRecipe): Promise<Layer[]> {
  const env = { PATH, DEBIAN_FRONTEND: "noninteractive" };
  const base = await keptLayer(join(store, "base"), async (files) => {
    const options = ["--variant=minbase", "--dpkgopt=force-unsafe-io"];
    await run(["mmdebstrap", ...options, "bookworm", files, MIRROR], { env });
    await writeFile(join(files, "etc/hosts"), "");
  });
  const layers = [base];
  const next = (what: unknown) =>
    join(store, sha256(JSON.stringify([layers.at(-1)?.digest, what, rebuilt])).slice(0, 12));
  for (const cell of cells) {
    const dir = next(cell);
    const lower = layers.map((layer) => join(layer.dir, "files")).reverse();
    const install = ["unshare", "--mount", "sh", "-ec", INSTALL, "sh", dir, lower.join(":"), ...cell.split(" ")];
    layers.push(await keptLayer(dir, () => run(install, { env })));
  }
  if (weights) {
    layers.push(await keptLayer(next(weights), (files) => writeFile(join(files, weights.path), noise(weights.bytes))));
  }
  return layers;
}

/** Returns `dir/NAME`, an OCI layout with the tag `latest`, building it if it is not there. Needs root. */
export async function buildImage(dir: string, name: string): Promise<string> {
  const layout = join(dir, name);
  if (existsSync(layout)) return layout;
  const layers = await buildLayers(join(dir, "layers"), IMAGES[name]);

  const partial = `${layout}.partial`;
  const blob = (digest: string) => join(partial, "blobs", ...digest.split(":"));
  await rm(partial, { recursive: true, force: true });
  await mkdir(join(partial, "blobs/sha256"), { recursive: true });
  const store = async (kind: string, document: object) => {
    const text = JSON.stringify(document);
    const digest = `sha256:${sha256(text)}`;
    await writeFile(blob(digest), text);
    return { mediaType: `${OCI}.${kind}.v1+json`, digest, size: Buffer.byteLength(text) };
  };
  for (const layer of layers) await link(join(layer.dir, "layer.gz"), blob(layer.digest));
  const manifest = await store("manifest", {
    schemaVersion: 2,
    mediaType: `${OCI}.manifest.v1+json`,
    config: await store("config", {
      architecture: GO_ARCH,
      os: "linux",
      config: { Env: [`PATH=${PATH}`], Cmd: IMAGES[name].command },
      rootfs: { type: "layers", diff_ids: layers.map((layer) => layer.diffId) },
    }),
    layers: layers.map(({ digest, size }) => ({ mediaType: `${OCI}.layer.v1.tar+gzip`, digest, size })),
  });
  const manifests = [{ ...manifest, annotations: { "org.opencontainers.image.ref.name": "latest" } }];
  await writeFile(join(partial, "index.json"), JSON.stringify({ schemaVersion: 2, manifests }));
  await writeFile(join(partial, "oci-layout"), JSON.stringify({ imageLayoutVersion: "1.0.0" }));
  await rename(partial, layout);
  return layout;
}
