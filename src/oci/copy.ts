// Copying an image, lazy or not, without changing its manifests.
import { LazuliError } from "../errors.js";
import { checkLimit } from "../format/limits.js";
import { entriesForPlatform, listManifests, makeDocument, parseIndex, parseManifest } from "./manifest.js";
import { isIndex } from "./media.js";
import { openSource, openTarget } from "./open.js";
import { keepOriginalLayers } from "./original-layers.js";
import { mapConcurrently } from "./stream.js";
import type { AccessOptions, Descriptor, Document, ImageSource, ImageTarget } from "./types.js";

export interface CopyOptions {
  source: string;
  target: string;
  sourceAccess?: AccessOptions | undefined;
  targetAccess?: AccessOptions | undefined;
  /** Which platforms of an index to copy, each `os/architecture[/variant]`. Default: this host's. */
  platforms?: string[] | undefined;
  /** Copy an index whole, attestations included, so that it keeps its digest. */
  allPlatforms?: boolean | undefined;
  /** Called as each layer or configuration is in place. */
  onBlob?: ((blob: Descriptor) => void) | undefined;
}

/** Resolves to the descriptor of what the target now names. Until then, that name is as it was. */
export async function copy(options: CopyOptions): Promise<Descriptor> {
  if (options.allPlatforms && options.platforms?.length) {
    throw new LazuliError("USAGE", "--platform and --all-platforms exclude each other");
  }
  const source = await openSource(options.source, options.sourceAccess);
  try {
    const whole = await source.readManifest();
    const top = options.allPlatforms ? whole : await narrow(source, whole, options.platforms ?? []);
    const target = await openTarget(options.target, options.targetAccess);
    try {
      await copyParts(source, target, top, options.onBlob);
      await target.commit(top);
      return top.descriptor;
    } finally {
      await target.close();
    }
  } finally {
    source.close();
  }
}

/** `top` with only these platforms. An index that is left with one entry gives way to it. */
async function narrow(source: ImageSource, top: Document, platforms: string[]): Promise<Document> {
  if (!isIndex(top.descriptor.mediaType)) return top;
  const entries = await listManifests((digest) => source.readManifest(digest), top);
  const wanted = new Set(
    (platforms.length > 0 ? platforms : [undefined]).flatMap((p) => entriesForPlatform(entries, p)),
  );
  if (wanted.size === entries.length) return top;
  const manifests = entries.filter((entry) => wanted.has(entry));
  if (manifests.length === 1) return source.readManifest(manifests[0].digest);
  return makeDocument(top.descriptor.mediaType, { ...parseIndex(top.bytes), manifests });
}

/** Copies all that `top` refers to, but not `top` itself. */
export async function copyParts(
  source: ImageSource,
  target: ImageTarget,
  top: Document,
  onBlob?: CopyOptions["onBlob"],
) {
  const seen = new Set<string>();
  const isNew = ({ digest }: Descriptor) => !seen.has(digest) && seen.add(digest);
  let indexes = 0;
  const visit = async (document: Document): Promise<void> => {
    if (isIndex(document.descriptor.mediaType)) {
      checkLimit("nestedIndexes", indexes++, "indexes nested in one");
      for (const entry of parseIndex(document.bytes).manifests) {
        if (!isNew(entry)) continue;
        const child = await source.readManifest(entry.digest);
        await visit(child);
        await target.writeManifest(child);
      }
      return;
    }
    const { config, layers } = parseManifest(document.bytes);
    // Windows base layers may not be redistributed; their descriptors say where to get them.
    const blobs = [config, ...layers].filter((blob) => !/\.(foreign|nondistributable)\./.test(blob.mediaType));
    await mapConcurrently(blobs.filter(isNew), async (blob) => {
      await target.copyBlob(source, blob);
      onBlob?.(blob);
    });
    await keepOriginalLayers(source, target, document);
  };
  await visit(top);
}
