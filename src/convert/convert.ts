// Converts an ordinary image to a lazy one: pick the images, convert each, then publish them under the target's name.
import { LazuliError } from "../errors.js";
import { copyParts } from "../oci/copy.js";
import { makeDocument } from "../oci/manifest.js";
import { MEDIA } from "../oci/media.js";
import { openSource, openTarget } from "../oci/open.js";
import { keepOriginalLayers } from "../oci/original-layers.js";
import type { Descriptor, Document, Index, Manifest } from "../oci/types.js";
import { blobSettings } from "./blob.js";
import { convertImage, type ImageDocuments } from "./image.js";
import type { Conversion } from "./layers.js";
import { ConversionMemory } from "./memory.js";
import type { ConvertOptions, ConvertResult } from "./options.js";
import { type SelectedImage, selectImages } from "./select.js";

interface Converted extends ImageDocuments {
  source: SelectedImage;
}

function checkOptions(options: ConvertOptions): void {
  const clashes = [
    [options.allPlatforms && options.platform, "--platform and --all-platforms"],
    [options.ociRef && options.fsVersion === 5, "--oci-ref and --fs-version 5"],
    [options.ociRef && (options.chunkSize ?? 0) > 2 ** 23, "--oci-ref and a chunk size over 8M"],
    [options.ociRef && options.chunkDict, "--oci-ref and --chunk-dict"],
  ];
  const clash = clashes.find(([happens]) => happens);
  if (clash) throw new LazuliError("USAGE", `${clash[1]} exclude each other`);
}

/** Stores the documents, and last the one that the target's name stands for. */
async function publish({ source, target, options }: Conversion, images: Converted[]): Promise<Descriptor> {
  const isAlone = images.length === 1 && !options.mergePlatform;
  const plain: Descriptor[] = [];
  const lazy: Descriptor[] = [];
  let top: Document | undefined;
  for (const { manifest, config, source: original } of images) {
    const document = makeDocument(manifest.mediaType as string, manifest);
    const { platform } = original;
    await Promise.all([target.writeBlob([config.bytes]), keepOriginalLayers(source, target, document)]);
    // A referrer can be found only from a subject in its own repository.
    if (options.mergePlatform || options.withReferrer) {
      await copyParts(source, target, original.document);
      await target.writeManifest(original.document);
    }
    if (options.mergePlatform) plain.push({ ...original.document.descriptor, platform });
    lazy.push({
      ...document.descriptor,
      platform,
      ...(options.mergePlatform && { artifactType: MEDIA.nydusArtifact }),
    });
    if (isAlone) top = document;
    else await target.writeManifest(document);
  }
  const isDocker = lazy.every((entry) => entry.mediaType === MEDIA.dockerManifest);
  const mediaType = isDocker ? MEDIA.dockerIndex : MEDIA.ociIndex;
  top ??= makeDocument(mediaType, { schemaVersion: 2, mediaType, manifests: [...plain, ...lazy] } satisfies Index);
  await target.commit(top);
  return top.descriptor;
}

const layerBytes = (manifests: Manifest[]) =>
  manifests.flatMap(({ layers }) => layers).reduce((sum, { size }) => sum + size, 0);

/** Until it resolves, the target's name stands for what it did before. */
export async function convert(options: ConvertOptions): Promise<ConvertResult> {
  checkOptions(options);
  const notes = new Set<string>();
  const note = (text: string) => {
    if (!notes.has(text)) options.onNote?.(text);
    notes.add(text);
  };
  const opened: { close(): unknown }[] = [];
  const closedLater = <T extends { close(): unknown }>(resource: T) => {
    opened.unshift(resource);
    return resource;
  };
  try {
    const settings = blobSettings(options);
    const memory = new ConversionMemory(options);
    const source = closedLater(await openSource(options.source, options.sourceAccess));
    const selected = await selectImages(source, options, note);
    const dictionary = options.chunkDict
      ? closedLater(await (await import("./dictionary.js")).openDictionary(options.chunkDict, options))
      : undefined;
    const target = closedLater(await openTarget(options.target, options.targetAccess));
    const conversion = {
      options,
      settings: dictionary?.settings ?? settings,
      source,
      target,
      dictionary,
      memory,
      note,
    };
    const images: Converted[] = [];
    for (const image of selected) images.push({ ...(await convertImage(conversion, image)), source: image });
    return {
      descriptor: await publish(conversion, images),
      sourceSize: layerBytes(selected.map(({ manifest }) => manifest)),
      targetSize: layerBytes(images.map(({ manifest }) => manifest)),
      notes: [...notes],
    };
  } finally {
    for (const resource of opened) await resource.close();
  }
}
