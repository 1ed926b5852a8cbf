// Referrers where there is no API for them: an index under a tag that is made from the subject's digest.
import { hasCode } from "../errors.js";
import { makeDocument, parseIndex, parseManifest } from "./manifest.js";
import { isIndex, MEDIA } from "./media.js";
import { digestHex } from "./reference.js";
import type { Descriptor, Document } from "./types.js";

/** Gives the document under a tag, or fails with NOT_FOUND. */
type ReadTag = (tag: string) => Promise<Document>;

export function referrersTag(subject: string): string {
  return `${subject.split(":")[0]}-${digestHex(subject).slice(0, 64)}`;
}

export async function referrersByTag(read: ReadTag, subject: string): Promise<Descriptor[]> {
  try {
    const { descriptor, bytes } = await read(referrersTag(subject));
    return isIndex(descriptor.mediaType) ? parseIndex(bytes).manifests : [];
  } catch (error) {
    if (hasCode(error, "NOT_FOUND")) return [];
    throw error;
  }
}

/** If `document` has a subject that does not list it yet: the index that does, and the tag for that. */
export async function referrersUpdate(read: ReadTag, { descriptor, bytes }: Document) {
  if (isIndex(descriptor.mediaType)) return undefined;
  const { subject, artifactType, config, annotations } = parseManifest(bytes);
  if (!subject) return undefined;
  const known = await referrersByTag(read, subject.digest);
  const { mediaType, digest, size } = descriptor;
  if (known.some((entry) => entry.digest === digest)) return undefined;
  const entry = { mediaType, digest, size, artifactType: artifactType ?? config.mediaType, annotations };
  const index = { schemaVersion: 2, mediaType: MEDIA.ociIndex, manifests: [...known, entry] };
  return { index: makeDocument(MEDIA.ociIndex, index), tag: referrersTag(subject.digest) };
}

/** Gives a function that runs tasks one after another, so that no update of such an index is lost to another. */
export function oneAtATime(): (task: () => Promise<void>) => Promise<void> {
  let last = Promise.resolve();
  return (task) => {
    last = last.then(task, task);
    return last;
  };
}
