// Makes one platform's lazy image: its layers are stored in the target, its manifest and configuration returned.
import type { HeadDevice } from "../format/head.js";
import { mergeTrees } from "../format/merge.js";
import { resolveHints } from "../format/paths.js";
import { writeBootstrap } from "../format/rafs/write.js";
import type { Blob, Tree } from "../format/tree.js";
import { makeDocument } from "../oci/manifest.js";
import { ANNOTATION, MEDIA } from "../oci/media.js";
import type { Descriptor, Document, ImageConfig, Manifest } from "../oci/types.js";
import { packageVersion } from "../package.js";
import { packBootstrap } from "./bootstrap-layer.js";
import { type Conversion, type ConvertedBlob, convertLayers } from "./layers.js";

/** An image's documents. `manifest.config` describes `config`. */
export interface ImageDocuments {
  manifest: Manifest;
  config: Document;
}

export interface SourceImage {
  document: Document;
  manifest: Manifest;
  config: ImageConfig;
}

const OCI_TYPES = { manifest: MEDIA.ociManifest, config: MEDIA.ociConfig, layer: MEDIA.ociLayerGzip };
const DOCKER_TYPES = { manifest: MEDIA.dockerManifest, config: MEDIA.dockerConfig, layer: MEDIA.dockerLayerGzip };

function mediaTypes({ options }: Conversion, { descriptor }: Document) {
  if (options.mergePlatform) return { ...OCI_TYPES, config: MEDIA.nydusConfig };
  const needsOci = options.oci || options.ociRef || options.withReferrer;
  return descriptor.mediaType === MEDIA.dockerManifest && !needsOci ? DOCKER_TYPES : OCI_TYPES;
}

/** The head's devices, unless some blob has no extent table. */
function headDevices({ dictionary }: Conversion, tree: Tree, built: ConvertedBlob[]): HeadDevice[] | undefined {
  const devices = new Map(dictionary?.devices.map((device) => [device.blob, device]));
  for (const { blob, index, stored } of built) {
    const digest = `sha256:${blob.id}`;
    if (index) devices.set(digest, { blob: digest, size: blob.deviceSize, index: { ...index, blob: stored.digest } });
  }
  const listed = tree.blobs.flatMap(({ id }) => devices.get(`sha256:${id}`) ?? []);
  return listed.length === tree.blobs.length ? listed : undefined;
}

async function packTree(conversion: Conversion, tree: Tree, built: ConvertedBlob[]) {
  if (conversion.settings.fsVersion === 6) {
    return packBootstrap(writeBootstrap(tree), headDevices(conversion, tree, built));
  }
  const { writeBootstrapV5 } = await import("../format/rafs/v5-write.js");
  return packBootstrap(writeBootstrapV5(tree));
}

function blobLayer({ digest, size }: Pick<Descriptor, "digest" | "size">, blob: Blob): Descriptor {
  const annotations = { [ANNOTATION.blob]: "true", ...(blob.metaBlob && { [ANNOTATION.ref]: `sha256:${blob.id}` }) };
  return { mediaType: MEDIA.nydusBlob, digest, size, annotations };
}

/** Keeps one history entry that is not empty for each layer, as tools expect. */
function lazyHistory(history: NonNullable<ImageConfig["history"]>, blobs: number, borrowed: number) {
  let layers = 0;
  return [
    ...history.map((entry) => (entry.empty_layer || layers++ < blobs ? entry : { ...entry, empty_layer: true })),
    ...Array.from({ length: borrowed }, () => ({ created_by: "lazuli convert", comment: "Chunk dictionary" })),
    { created_by: "lazuli convert", comment: "Nydus Bootstrap Layer" },
  ];
}

export async function convertImage(conversion: Conversion, source: SourceImage): Promise<ImageDocuments> {
  const { options, settings, target, dictionary } = conversion;
  const built = await convertLayers(conversion, source.manifest.layers);
  const trees = built.flatMap((each) => each.trees);
  const tree = mergeTrees(trees, settings);
  const hints = resolveHints(tree.root, options.prefetchPaths ?? []);
  for (const path of hints.unmatched) conversion.note(`the prefetch path ${path} matches nothing in the image`);
  tree.prefetch = hints.nodes;

  const layers = built.map(({ stored, blob }) => blobLayer(stored, blob));
  const own = new Set(built.map(({ blob }) => blob.id));
  for (const blob of tree.blobs) {
    if (dictionary && !own.has(blob.id)) layers.push(blobLayer(await dictionary.provide(blob, target), blob));
  }

  const types = mediaTypes(conversion, source.document);
  const bootstrap = await packTree(conversion, tree, built);
  const fsVersion = { [ANNOTATION.fsVersion]: String(settings.fsVersion) };
  const { history } = source.config;
  const config = makeDocument(types.config, {
    ...source.config,
    rootfs: { type: "layers", diff_ids: [...layers.map(({ digest }) => digest), bootstrap.diffId] },
    ...(history?.length && { history: lazyHistory(history, built.length, layers.length - built.length) }),
  });
  const { digest, size } = await target.writeBlob([Buffer.concat(bootstrap.content)]);
  const annotations = { [ANNOTATION.bootstrap]: "true", ...fsVersion, ...bootstrap.annotations };
  const manifest: Manifest = {
    schemaVersion: 2,
    mediaType: types.manifest,
    config: config.descriptor,
    layers: [...layers, { mediaType: types.layer, digest, size, annotations }],
    ...(options.withReferrer && { subject: source.document.descriptor }),
    annotations: {
      ...source.manifest.annotations,
      [ANNOTATION.sourceDigest]: source.document.descriptor.digest,
      [ANNOTATION.builderVersion]: `lazuli ${packageVersion()}`,
      ...fsVersion,
    },
  };
  return { manifest, config };
}
