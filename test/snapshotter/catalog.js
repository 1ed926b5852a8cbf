// Runnable images of each kind, honest and not, in one layout and an embedded registry.
import { join } from "node:path";
import { gunzipSync, gzipSync } from "node:zlib";
import { convert, copy } from "#src/index.js";
import { busyboxLayer, digestOf, findTag, putBlob, putImage, putTag, readJson } from "../support/images.js";
import { END_BLOCKS, makeTar, padded, tarEntry } from "../support/tar.js";

const SLEEPER = { Cmd: ["sleep", "3600"], Env: ["PATH=/bin"] };
const TOC_ANNOTATION = "containerd.io/snapshot/stargz/toc.digest";

/** An eStargz layer of files, folders and symlinks: each file's data starts a gzip member. */
export function estargzLayer(entries) {
  const members = [];
  let offset = 0;
  let pending = [];
  const endMember = () => {
    members.push(gzipSync(Buffer.concat(pending), { level: 1 }));
    offset += members.at(-1).length;
    pending = [];
  };
  const listed = entries.map((entry) => {
    const { path: name, target, mode = name.endsWith("/") ? 0o755 : 0o644 } = entry;
    pending.push(tarEntry(entry).subarray(0, 512));
    if (entry.data === undefined) return { name, mode, type: target ? "symlink" : "dir", linkName: target };
    const data = Buffer.from(entry.data);
    endMember();
    pending.push(padded(data));
    return { name, mode, type: "reg", size: data.length, offset, digest: digestOf(data), chunkDigest: digestOf(data) };
  });
  endMember();
  const toc = JSON.stringify({ version: 1, entries: listed });
  const footer = Buffer.concat([
    Buffer.from("1f8b08040000000000ff1a0053471600", "hex"),
    Buffer.from(`${offset.toString(16).padStart(16, "0")}STARGZ`),
    Buffer.from("010000ffff0000000000000000", "hex"),
  ]);
  const last = gzipSync(Buffer.concat([tarEntry({ path: "stargz.index.json", data: toc }), END_BLOCKS]));
  const stored = Buffer.concat([...members, last, footer]);
  return { stored, tar: gunzipSync(stored), annotations: { [TOC_ANNOTATION]: digestOf(toc) } };
}

/** The same blob, as a builder that knows nothing of eStargz lists it. */
export const unmarked = ({ stored, tar }) => ({ stored, tar });

export class Catalog {
  #base;

  constructor(dir, registry, credentials) {
    this.layout = join(dir, "layout");
    this.cacheDir = join(dir, "converting");
    this.registry = registry;
    this.access = { credentials, hostsDirs: [] };
  }

  /** Busybox and a file that tells images apart. */
  layers(name, ...more) {
    this.#base ??= gzipSync(makeTar(busyboxLayer()), { level: 1 });
    return [this.#base, [{ path: "name", data: name }, ...more]];
  }

  async #push(name, descriptor) {
    const target = `${this.registry.host}/${name}:1`;
    await copy({ source: putTag(this.layout, name, descriptor), target, targetAccess: this.access });
    return target;
  }

  #put(layers) {
    const descriptor = putImage(this.layout, layers, { config: SLEEPER });
    const manifest = readJson(this.layout, descriptor);
    for (const [at, { annotations }] of layers.entries()) manifest.layers[at].annotations = annotations;
    return putBlob(this.layout, descriptor.mediaType, manifest);
  }

  /** Pushes the layers as they are, and returns the reference. */
  plain(name, layers = this.layers(name)) {
    return this.#push(name, this.#put(layers));
  }

  async lazy(name, layers = this.layers(name), options = {}) {
    const source = putTag(this.layout, `${name}-source`, this.#put(layers));
    const target = `oci:${this.layout}:${name}`;
    const { descriptor } = await convert({ source, target, cacheDir: this.cacheDir, ...options });
    return this.#push(name, descriptor);
  }

  /** A plain image whose lazy form is a referrer of it. */
  async withReferrer(name) {
    const source = await this.plain(name);
    const access = { sourceAccess: this.access, targetAccess: this.access };
    await convert({ source, target: `${source}-lazy`, cacheDir: this.cacheDir, withReferrer: true, ...access });
    return source;
  }

  manifest(name) {
    return readJson(this.layout, findTag(this.layout, name));
  }

  /** Pushes the image `name` again as `as`, with whatever `edit` does to its manifest and configuration. */
  edited(name, as, edit) {
    const manifest = this.manifest(name);
    const config = readJson(this.layout, manifest.config);
    edit(manifest, config);
    manifest.config = putBlob(this.layout, manifest.config.mediaType, config);
    return this.#push(as, putBlob(this.layout, manifest.mediaType, manifest));
  }

  /** The top layers of `name`, under the diff ids of `victim`. */
  impostor(name, victim) {
    const { diff_ids } = readJson(this.layout, this.manifest(victim).config).rootfs;
    return this.edited(name, `${name}-as-${victim}`, (manifest, config) => {
      manifest.layers = manifest.layers.slice(-diff_ids.length);
      Object.assign(config, { author: name, rootfs: { ...config.rootfs, diff_ids } });
    });
  }
}
