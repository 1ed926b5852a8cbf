// Turns a lazy image back into an ordinary one, whose one layer holds the whole tree.
import { createHash } from "node:crypto";
import { promisify } from "node:util";
import { gzip } from "node:zlib";
import { openImage } from "../image/open.js";
import type { Image, ImageSpec } from "../image/types.js";
import {
  entriesForPlatform,
  isAttestation,
  isLazyEntry,
  listManifests,
  makeDocument,
  parseManifest,
} from "../oci/manifest.js";
import { isIndex, MEDIA } from "../oci/media.js";
import { openSource, openTarget } from "../oci/open.js";
import { formatPlatform } from "../oci/platform.js";
import type { Descriptor, Document, ImageConfig, ImageTarget } from "../oci/types.js";
import type { ConvertOptions, ConvertResult } from "./options.js";
import { WORKERS } from "./pool.js";
import { tarImage } from "./unpack.js";

export type ReverseOptions = Pick<
  ConvertOptions,
  "source" | "target" | "sourceAccess" | "targetAccess" | "platform" | "allPlatforms" | "cacheDir" | "cacheLimit"
>;

/** Deflating is most of the work. Level 4 takes 43% less time than the default, for 4% more bytes. */
const GZIP = { level: 4, chunkSize: 1 << 20 };

/** Each buffer becomes a gzip member of its own, so that several threads can compress. */
async function* gzipped(buffers: AsyncIterable<Buffer>, onBuffer: (bytes: Buffer) => void): AsyncGenerator<Buffer> {
  const members: Promise<Buffer>[] = [];
  for await (const bytes of buffers) {
    onBuffer(bytes);
    if (members.push(promisify(gzip)(bytes, GZIP)) > WORKERS) yield members.shift() as Promise<Buffer>;
  }
  yield* members;
}

async function flatten(image: Image, target: ImageTarget): Promise<Document> {
  const config = (await image.config()) as ImageConfig;
  const tar = createHash("sha256");
  const layer = await target.writeBlob(gzipped(tarImage(image), (bytes) => tar.update(bytes)));
  const steps = (config.history ?? []).filter(({ created_by }) => created_by !== "Nydus Converter");
  const { descriptor, bytes } = makeDocument(MEDIA.ociConfig, {
    ...config,
    rootfs: { type: "layers", diff_ids: [`sha256:${tar.digest("hex")}`] },
    history: [...steps.map((step) => ({ ...step, empty_layer: true })), { created_by: "lazuli convert --reverse" }],
  });
  await target.writeBlob([bytes]);
  return makeDocument(MEDIA.ociManifest, {
    schemaVersion: 2,
    mediaType: MEDIA.ociManifest,
    config: descriptor,
    layers: [{ mediaType: MEDIA.ociLayerGzip, ...layer }],
  });
}

const layerBytes = (manifests: Document[]) =>
  manifests.flatMap(({ bytes }) => parseManifest(bytes).layers).reduce((sum, { size }) => sum + size, 0);

/** The manifests to turn back: of a plain and a lazy one for the same platform, the lazy one. */
async function chooseManifests(options: ReverseOptions): Promise<Descriptor[]> {
  const source = await openSource(options.source, options.sourceAccess);
  try {
    const top = await source.readManifest();
    if (!isIndex(top.descriptor.mediaType)) return [top.descriptor];
    const entries = await listManifests((digest) => source.readManifest(digest), top);
    const offered = entries
      .filter((entry) => !isAttestation(entry))
      .map(({ platform }) => platform && formatPlatform(platform));
    const platforms = options.allPlatforms ? offered : (options.platform?.split(",") ?? [undefined]);
    const choices = platforms.map((platform) => entriesForPlatform(entries, platform));
    return [...new Set(choices.map((choice) => choice.find(isLazyEntry) ?? choice[0]))];
  } finally {
    source.close();
  }
}

/** Until it resolves, the target's name is as it was. */
export async function reverse(options: ReverseOptions): Promise<ConvertResult> {
  const { source: reference, sourceAccess: access, cacheDir, cacheLimit } = options;
  const chosen = await chooseManifests(options);
  const target = await openTarget(options.target, options.targetAccess);
  try {
    const [sources, documents]: Document[][] = [[], []];
    for (const { digest: manifest } of chosen) {
      const spec: ImageSpec = { origin: { reference, access, manifest }, cacheDir, cacheLimit };
      const image = await openImage(spec);
      sources.push(image.manifest as Document);
      documents.push(await flatten(image, target).finally(() => image.close()));
    }
    let [top] = documents;
    if (documents.length > 1) {
      for (const document of documents) await target.writeManifest(document);
      const manifests = documents.map(({ descriptor }, i) => {
        const { "os.features": _, ...platform } = chosen[i].platform ?? {};
        return { ...descriptor, platform };
      });
      top = makeDocument(MEDIA.ociIndex, { schemaVersion: 2, mediaType: MEDIA.ociIndex, manifests });
    }
    await target.commit(top);
    return {
      descriptor: top.descriptor,
      sourceSize: layerBytes(sources),
      targetSize: layerBytes(documents),
      notes: [],
    };
  } finally {
    await target.close();
  }
}
