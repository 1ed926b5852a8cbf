// Picks the images to convert from what a source names.
import { LazuliError } from "../errors.js";
import {
  bootstrapLayer,
  entriesForPlatform,
  isAttestation,
  isLazyEntry,
  listManifests,
  parseManifest,
  readConfig,
} from "../oci/manifest.js";
import { isIndex, isManifest, MEDIA } from "../oci/media.js";
import { formatPlatform, parsePlatform, platformDistance } from "../oci/platform.js";
import type { Descriptor, Document, ImageSource, Platform } from "../oci/types.js";
import type { SourceImage } from "./image.js";
import type { ConvertOptions } from "./options.js";

export interface SelectedImage extends SourceImage {
  platform: Platform;
}

/** The image that `document` describes, or why it cannot be converted. */
async function readImage(source: ImageSource, document: Document, entry?: Descriptor): Promise<SelectedImage | string> {
  const manifest = parseManifest(document.bytes);
  if (bootstrapLayer(manifest)) return "is already lazy";
  const { mediaType } = manifest.config;
  if (mediaType !== MEDIA.ociConfig && mediaType !== MEDIA.dockerConfig) return "is not a container image";
  if (manifest.layers.some((layer) => layer.mediaType.endsWith("+encrypted"))) return "is encrypted";
  const config = await readConfig(source, manifest);
  const { os, architecture, variant } = config;
  if (os === "windows") return "is a Windows image";
  return { document, manifest, config, platform: entry?.platform ?? { os, architecture, ...(variant && { variant }) } };
}

function chooseEntries(entries: Descriptor[], { platform, allPlatforms }: ConvertOptions): Descriptor[] {
  if (allPlatforms) return entries.filter((entry) => isManifest(entry.mediaType) && !isAttestation(entry));
  const best = (platform?.split(",") ?? [undefined]).map((each) => {
    const suitable = entriesForPlatform(entries, each);
    return suitable.find((entry) => !isLazyEntry(entry)) ?? suitable[0];
  });
  return [...new Set(best)];
}

const nameOf = ({ platform, digest }: Descriptor) => (platform ? formatPlatform(platform) : digest);

/** At least one image. `note` is told what became of the rest of an index. */
export async function selectImages(
  source: ImageSource,
  options: ConvertOptions,
  note: (text: string) => void,
): Promise<SelectedImage[]> {
  const top = await source.readManifest();
  if (!isIndex(top.descriptor.mediaType)) {
    const image = await readImage(source, top);
    if (typeof image === "string") throw new LazuliError("UNSUPPORTED", `${options.source} ${image}`);
    const suits = (wanted: string) => platformDistance(parsePlatform(wanted), image.platform) < Infinity;
    if (image.platform.architecture && options.platform?.split(",").some(suits) === false) {
      note(`${options.source} has only ${formatPlatform(image.platform)}, so that was converted`);
    }
    return [image];
  }
  const entries = await listManifests((digest) => source.readManifest(digest), top);
  const chosen = chooseEntries(entries, options);
  const images: SelectedImage[] = [];
  for (const entry of chosen) {
    const image = await readImage(source, await source.readManifest(entry.digest), entry);
    if (typeof image !== "string") images.push(image);
    else if (options.allPlatforms) note(`left out ${nameOf(entry)}, which ${image}`);
    else throw new LazuliError("UNSUPPORTED", `${nameOf(entry)} of ${options.source} ${image}`);
  }
  if (images.length === 0) throw new LazuliError("UNSUPPORTED", `${options.source} has no image that can be converted`);
  const attestations = entries.filter(isAttestation).length;
  const others = entries.filter((entry) => !chosen.includes(entry) && !isAttestation(entry)).map(nameOf);
  if (others.length > 0) note(`left out ${others.join(", ")}${options.allPlatforms ? "" : "; see --all-platforms"}`);
  if (attestations > 0) note(`left out ${attestations} attestation(s) (unknown/unknown): they describe the source`);
  return images;
}
