// The rare requests that the snapshotter makes of a registry itself. The serving process makes all others.
import { createHash } from "node:crypto";
import { pipeline } from "node:stream/promises";
import { createGunzip } from "node:zlib";
import { checkLimit } from "../format/limits.js";
import { bootstrapLayer, parseManifest } from "../oci/manifest.js";
import { isManifest, MEDIA } from "../oci/media.js";
import { openSource } from "../oci/open.js";
import type { AccessOptions, Descriptor, Document, ImageSource } from "../oci/types.js";

/** What a listing shows for a lazy referrer: its `artifactType` or, as it usually has none, its config's type. */
const IMAGE_TYPES = [undefined, MEDIA.ociConfig, MEDIA.dockerConfig, MEDIA.nydusConfig, MEDIA.nydusArtifact];
const MOST_REFERRERS = 32;
/** A pull waits for the trial of its secret. */
const TRIAL_MS = 10_000;

async function withSource<T>(reference: string, access: AccessOptions, work: (source: ImageSource) => Promise<T>) {
  const source = await openSource(reference, access);
  try {
    return await work(source);
  } finally {
    source.close();
  }
}

/** The first Nydus image among the referrers of `subject`, whatever signatures or SBOMs come before it. */
export function findLazyReferrer(reference: string, access: AccessOptions, subject: string) {
  return withSource(reference, access, async (source): Promise<Document | undefined> => {
    const listed = await source.referrers(subject);
    const images = listed.filter(
      ({ mediaType, artifactType }) => isManifest(mediaType) && IMAGE_TYPES.some((type) => type === artifactType),
    );
    for (const { digest } of images.slice(0, MOST_REFERRERS)) {
      const document = await source.readManifest(digest);
      const manifest = parseManifest(document.bytes);
      if (bootstrapLayer(manifest) && manifest.subject?.digest === subject) return document;
    }
    return undefined;
  });
}

/** Rejects unless `access.credentials` alone, with no provider to fall back on, get the first byte of `layer`. */
export function tryCredentials(reference: string, access: AccessOptions, layer: Descriptor): Promise<void> {
  const alone = { ...access, credentialProviders: undefined, blobProxy: undefined, deadlineMs: TRIAL_MS };
  return withSource(reference, alone, (source) => source.readRange(layer.digest, 0, 1, () => {}));
}

export async function* downloadLayer(reference: string, access: AccessOptions, layer: Descriptor) {
  const source = await openSource(reference, access);
  try {
    yield* source.openBlob(layer);
  } finally {
    source.close();
  }
}

export async function bootstrapDiffId(reference: string, access: AccessOptions, layer: Descriptor): Promise<string> {
  const hash = createHash("sha256");
  await pipeline(downloadLayer(reference, access, layer), createGunzip(), async (tar) => {
    let size = 0;
    for await (const piece of tar) {
      size += piece.length;
      checkLimit("metadataBytes", size, "bytes in the bootstrap layer");
      hash.update(piece);
    }
  });
  return `sha256:${hash.digest("hex")}`;
}
