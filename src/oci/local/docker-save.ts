// The older form of `docker save` has no manifest and no digests of its files. This gives it both.
import { createHash } from "node:crypto";
import { LazuliError } from "../../errors.js";
import { checkLimit } from "../../format/limits.js";
import { ociDigest } from "../../native/digest.js";
import { makeDocument, parseConfig } from "../manifest.js";
import { MEDIA } from "../media.js";
import type { LocalReference } from "../reference.js";
import type { Descriptor } from "../types.js";
import { type Files, isGzip, type Region, readAll, readHead, readRegion } from "./files.js";
import { blobPath, type Named, pickImage } from "./layout.js";

const ZSTD_MAGIC = "28b52ffd";

interface SavedImage {
  Config: string;
  RepoTags?: string[] | null;
  Layers: string[] | null;
}

export async function savedImages(list: Region): Promise<Named<SavedImage>[]> {
  const text = new TextDecoder().decode(await readAll(list));
  const areTexts = (value: unknown) => Array.isArray(value) && value.every((item) => typeof item === "string");
  try {
    const images = JSON.parse(text) as SavedImage[];
    if (images.every(({ Config, RepoTags, Layers }) => [[Config], RepoTags ?? [], Layers ?? []].every(areTexts))) {
      return images.map((image) => ({ image, names: image.RepoTags ?? [] }));
    }
  } catch {
    // Not JSON, or not a list of objects.
  }
  throw new LazuliError("MALFORMED", `${list.name} is not a list of images`);
}

/** A plain layer's digest is its diff id, which is checked when it is read. A compressed one must be hashed. */
async function describeLayer(layer: Region, diffId: string): Promise<Descriptor> {
  const head = await readHead(layer, 4);
  if (!isGzip(head) && head.toString("hex") !== ZSTD_MAGIC) {
    return { mediaType: MEDIA.ociLayer, digest: diffId, size: layer.size };
  }
  const hash = createHash("sha256");
  for await (const piece of readRegion(layer)) hash.update(piece);
  const mediaType = isGzip(head) ? MEDIA.ociLayerGzip : MEDIA.ociLayerZstd;
  return { mediaType, digest: `sha256:${hash.digest("hex")}`, size: layer.size };
}

/** The files of a layout that holds only the image that `reference` picks from `list`, the archive's manifest.json. */
export async function dockerSaveAsLayout(files: Files, list: Region, reference: LocalReference): Promise<Files> {
  const member = async (name: string) => {
    const region = await files.find(name);
    if (!region) throw new LazuliError("MALFORMED", `${reference.path} lacks ${name}, which its manifest.json names`);
    return region;
  };
  const { Config, Layers } = pickImage(await savedImages(list), reference);
  const configBytes = await readAll(await member(Config));
  const config = { mediaType: MEDIA.ociConfig, digest: ociDigest(configBytes), size: configBytes.length };
  const diffIds = parseConfig(configBytes).rootfs.diff_ids;
  checkLimit("layers", diffIds.length, "layers in the image");
  if (diffIds.length !== (Layers?.length ?? 0)) {
    throw new LazuliError("MALFORMED", `${list.name} lists other layers than the image's configuration`);
  }

  const layout = new Map([[blobPath(config.digest), await member(Config)]]);
  const layers: Descriptor[] = [];
  for (const [at, name] of (Layers ?? []).entries()) {
    const region = await member(name);
    layers.push(await describeLayer(region, diffIds[at]));
    layout.set(blobPath(layers[at].digest), region);
  }
  const manifest = makeDocument(MEDIA.ociManifest, { schemaVersion: 2, mediaType: MEDIA.ociManifest, config, layers });
  const index = makeDocument(MEDIA.ociIndex, { schemaVersion: 2, manifests: [manifest.descriptor] });
  layout.set(blobPath(manifest.descriptor.digest), regionOf(manifest.bytes, list.name));
  layout.set("index.json", regionOf(index.bytes, list.name));
  return { find: async (name) => layout.get(name), close: () => files.close() };
}

function regionOf(bytes: Buffer, name: string): Region {
  const file: Region["file"] = {
    read: async (into, offset, length, position) => ({
      bytesRead: bytes.copy(into, offset, position, position + length),
    }),
    close: async () => {},
  };
  return { file, name, start: 0, size: bytes.length };
}
