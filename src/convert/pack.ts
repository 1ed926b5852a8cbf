// Writes a start-up pack, and publishes an image with it.
import { LazuliError } from "../errors.js";
import { formatSection, HEAD_ANNOTATION, PACK_ANNOTATION, packSection } from "../format/head.js";
import { checkLimit } from "../format/limits.js";
import { encodePageList, PACK_WINDOW_LOG, PAGES_PER_PIECE, type PackedPage } from "../format/pack.js";
import type { Recording } from "../format/recording.js";
import { PAGE } from "../format/tree.js";
import { settle } from "../image/pending.js";
import type { Image } from "../image/types.js";
import { digest } from "../native/digest.js";
import { zstdFlushedFrame } from "../native/zstd-stream.js";
import { copyParts } from "../oci/copy.js";
import {
  bootstrapLayer,
  listManifests,
  makeDocument,
  parseIndex,
  type ResolvedManifest,
  readConfig,
} from "../oci/manifest.js";
import { ANNOTATION, isIndex, MEDIA } from "../oci/media.js";
import type { Descriptor, Document, ImageSource, ImageTarget } from "../oci/types.js";
import { type PackPlan, pagesOf } from "./pack-pages.js";

/** A pack is written once and fetched at every start. Past `LARGE`, the best level would take many minutes. */
const LEVEL = { best: 19, large: 7 };
const LARGE = 256 * 2 ** 20;

export interface PackSummary {
  /** What the target's name now stands for. */
  descriptor: Descriptor;
  pages: number;
  /** The pack's stored bytes. */
  size: number;
  /** Files that the recording read and that this image lacks. */
  gone: string[];
}

async function* piecesOf(image: Image, pages: PackedPage[]): AsyncGenerator<Buffer, void> {
  for (let first = 0; first < pages.length; first += PAGES_PER_PIECE) {
    const part = pages.slice(first, first + PAGES_PER_PIECE);
    const piece = Buffer.allocUnsafeSlow(part.length * PAGE);
    const read = ({ device, page }: PackedPage, i: number) =>
      settle(() => image.devices[device].read(page * PAGE, piece.subarray(i * PAGE, (i + 1) * PAGE)));
    await Promise.all(part.map(read));
    yield piece;
  }
}

async function writePack(target: ImageTarget, image: Image, { pages, reads }: PackPlan): Promise<Descriptor> {
  const size = pages.length * PAGE;
  checkLimit("packBytes", size, "bytes that the program read at its start");
  const digests: Buffer[] = [];
  for await (const piece of piecesOf(image, pages)) digests.push(digest("sha256", piece));
  const level = size > LARGE ? LEVEL.large : LEVEL.best;
  const list = packSection(encodePageList({ pages, digests, reads }), 0, level);
  async function* content() {
    yield list.stored;
    yield* zstdFlushedFrame(piecesOf(image, pages), { size, level, windowLog: PACK_WINDOW_LOG });
  }
  const annotations = { [ANNOTATION.blob]: "true", [PACK_ANNOTATION]: formatSection(list.section) };
  return { mediaType: MEDIA.nydusBlob, ...(await target.writeBlob(content())), annotations };
}

/** Refuses an image whose pages have no fixed places. */
export function checkPackable({ manifest }: ResolvedManifest): void {
  if (bootstrapLayer(manifest)?.annotations?.[ANNOTATION.fsVersion] !== "5") return;
  const remedy = "Give the ordinary image, or convert it with --fs-version 6.";
  throw new LazuliError("UNSUPPORTED", "a RAFS v5 image cannot carry a start-up pack", { remedy });
}

/**
 * Copies the lazy image `resolved`, which is open as `image`, to `target`, with the pack of `recording` in place of any
 * that it had. The other entries of its index are copied as they are.
 */
export async function publishWithPack(
  { source, resolved, image }: { source: ImageSource; resolved: ResolvedManifest; image: Image },
  recording: Recording,
  target: ImageTarget,
  signal?: AbortSignal,
): Promise<PackSummary> {
  const { manifest, document, top } = resolved;
  const bootstrap = bootstrapLayer(manifest);
  const found = await pagesOf(recording, image);
  // Without a head, the bootstrap is fetched whole in any case.
  const pages = found.pages.filter(({ device }) => device > 0 || bootstrap?.annotations?.[HEAD_ANNOTATION]);
  if (pages.length === 0) throw new LazuliError("USAGE", "the recording reads nothing of this image");
  const pack = await writePack(target, image, { ...found, pages });

  const config = await readConfig(source, manifest);
  const layers = manifest.layers.flatMap((layer, i) => {
    const kept = layer.annotations?.[PACK_ANNOTATION] ? [] : [{ layer, diffId: config.rootfs.diff_ids[i] }];
    return layer === bootstrap ? [{ layer: pack, diffId: pack.digest }, ...kept] : kept;
  });
  config.rootfs.diff_ids = layers.map(({ diffId }) => diffId);
  const isOurs = (step: { comment?: string }) => step.comment === HISTORY.comment;
  config.history &&= config.history.filter((step) => !isOurs(step)).toSpliced(-1, 0, HISTORY);
  const newConfig = makeDocument(manifest.config.mediaType, config);
  await target.writeBlob([newConfig.bytes]);
  const packed = makeDocument(document.descriptor.mediaType, {
    ...manifest,
    config: newConfig.descriptor,
    layers: layers.map(({ layer }) => layer),
  });
  await copyParts(source, target, packed);
  const result = isIndex(top.descriptor.mediaType) ? await replaceEntry(source, target, resolved, packed) : packed;
  signal?.throwIfAborted();
  await target.commit(result);
  return { descriptor: result.descriptor, pages: pages.length, size: pack.size, gone: found.gone };
}

const HISTORY = { created_by: "lazuli optimize", comment: "Lazuli start-up pack" };

/** The index `top` with `packed` in place of `document`, with all its entries written to the target. */
async function replaceEntry(
  source: ImageSource,
  target: ImageTarget,
  { top, document }: ResolvedManifest,
  packed: Document,
) {
  const manifests: Descriptor[] = [];
  for (const entry of await listManifests((digest) => source.readManifest(digest), top)) {
    const child = entry.digest === document.descriptor.digest ? packed : await source.readManifest(entry.digest);
    if (child !== packed) await copyParts(source, target, child);
    await target.writeManifest(child);
    manifests.push({ ...entry, ...child.descriptor });
  }
  return makeDocument(top.descriptor.mediaType, { ...parseIndex(top.bytes), manifests });
}
