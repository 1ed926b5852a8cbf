// Reading untrusted manifests, indexes and configurations, and finding one platform's image among them.
import { hash } from "node:crypto";
import { LazuliError } from "../errors.js";
import { checkLimit } from "../format/limits.js";
import { ociDigest } from "../native/digest.js";
import { ANNOTATION, isIndex, isManifest, MEDIA, NYDUS_OS_FEATURE } from "./media.js";
import { formatPlatform, parsePlatform, platformDistance } from "./platform.js";
import { isDigest } from "./reference.js";
import type { BlobSource, Descriptor, Document, ImageConfig, Index, Manifest, RangeOptions } from "./types.js";

type Check = (value: unknown) => boolean;

const isObject = (value: unknown): value is Record<string, unknown> =>
  typeof value === "object" && value !== null && !Array.isArray(value);
const isText: Check = (value) => typeof value === "string";
const isTextMap: Check = (value) => isObject(value) && Object.values(value).every(isText);
/** Go writes an absent list or map as null. */
const optional = (check: Check) => (value: unknown) => value === undefined || value === null || check(value);
const listOf = (check: Check) => (value: unknown) => Array.isArray(value) && value.every(check);
const shaped = (fields: Record<string, Check>) => (value: unknown) =>
  isObject(value) && Object.entries(fields).every(([name, check]) => check(value[name]));
const [maybeText, maybeTexts, maybeTextMap] = [isText, listOf(isText), isTextMap].map(optional);

const isDescriptor = shaped({
  mediaType: isText,
  digest: isDigest,
  size: (size) => Number.isSafeInteger(size) && (size as number) >= 0,
  annotations: maybeTextMap,
  artifactType: maybeText,
  platform: optional(shaped({ os: isText, architecture: isText, variant: maybeText, "os.features": maybeTexts })),
});

/** Parses a JSON object, and names the first of `fields` that fails its check. */
function parseObject<T>(bytes: Uint8Array, what: string, fields: Record<string, Check>): T {
  checkLimit("documentBytes", bytes.length, `bytes in ${what}`);
  let value: unknown;
  try {
    value = JSON.parse(new TextDecoder().decode(bytes));
  } catch (cause) {
    throw new LazuliError("MALFORMED", `${what} is not JSON`, { cause });
  }
  if (!isObject(value)) throw new LazuliError("MALFORMED", `${what} is not a JSON object`);
  for (const [name, check] of Object.entries(fields)) {
    if (!check(value[name])) throw new LazuliError("MALFORMED", `${what} has a missing or malformed "${name}"`);
  }
  return value as T;
}

export function parseManifest(bytes: Uint8Array): Manifest {
  const manifest = parseObject<Manifest>(bytes, "the manifest", {
    schemaVersion: (version) => version === 2,
    config: isDescriptor,
    layers: optional(listOf(isDescriptor)),
    subject: optional(isDescriptor),
    artifactType: maybeText,
    annotations: maybeTextMap,
  });
  manifest.layers ??= [];
  checkLimit("layers", manifest.layers.length, "layers in the manifest");
  return manifest;
}

export function parseIndex(bytes: Uint8Array, what = "the index"): Index {
  const index = parseObject<Index>(bytes, what, {
    schemaVersion: (version) => version === 2,
    manifests: optional(listOf(isDescriptor)),
    annotations: maybeTextMap,
  });
  index.manifests ??= [];
  return index;
}

export function parseConfig(bytes: Uint8Array): ImageConfig {
  const run = { Entrypoint: maybeTexts, Cmd: maybeTexts, Env: maybeTexts };
  const config = parseObject<ImageConfig>(bytes, "the image configuration", {
    os: maybeText,
    architecture: maybeText,
    variant: maybeText,
    config: optional(shaped({ ...run, User: maybeText, WorkingDir: maybeText, StopSignal: maybeText })),
    rootfs: shaped({ diff_ids: optional(listOf(isDigest)) }),
    history: optional(listOf(isObject)),
  });
  config.rootfs.diff_ids ??= [];
  return config;
}

/** `value` as JSON, with its descriptor. It serves for a configuration as well as for a manifest or an index. */
export function makeDocument(mediaType: string, value: object): Document {
  const bytes = Buffer.from(JSON.stringify(value));
  return { descriptor: { mediaType, digest: ociDigest(bytes), size: bytes.length }, bytes };
}

/** The document that `bytes` hold, checked against `digest` if given. Its own content decides its media type. */
export function documentOf(bytes: Buffer, digest?: string): Document {
  if (digest) checkDigest(bytes, digest, "the manifest");
  const value = parseObject<Record<string, unknown>>(bytes, "the manifest", { mediaType: maybeText });
  const mediaType = (value.mediaType as string) || ("manifests" in value ? MEDIA.ociIndex : MEDIA.ociManifest);
  if (value.schemaVersion === 1 || !(isIndex(mediaType) || isManifest(mediaType))) {
    const kind = value.schemaVersion === 1 ? "Docker's schema 1" : mediaType;
    throw new LazuliError("UNSUPPORTED", `the manifest is of a type that Lazuli does not read: ${kind}`);
  }
  return { descriptor: { mediaType, digest: digest ?? ociDigest(bytes), size: bytes.length }, bytes };
}

export function digestMismatch(what: string, expected: string, actual: string): LazuliError {
  return new LazuliError("DIGEST_MISMATCH", `${what} should have the digest ${expected}, but has ${actual}`);
}

function checkDigest(bytes: Buffer, digest: string, what: string): void {
  const [algorithm] = digest.split(":");
  const actual = `${algorithm}:${hash(algorithm, bytes)}`;
  if (actual !== digest) throw digestMismatch(what, digest, actual);
}

/** A range of a blob, unchecked. The caller bounds `length`. */
export async function readBytes(
  source: Pick<BlobSource, "readRange">,
  digest: string,
  offset: number,
  length: number,
  options?: RangeOptions,
): Promise<Buffer> {
  const bytes = Buffer.allocUnsafe(length);
  let filled = 0;
  await source.readRange(digest, offset, length, (piece) => (filled += piece.copy(bytes, filled)), options);
  return bytes.subarray(0, filled);
}

/** A whole blob of at most `LIMITS.metadataBytes`, checked against its digest. Damaged bytes are fetched once more. */
export async function readBlob(source: BlobSource, blob: Descriptor, options?: RangeOptions): Promise<Buffer> {
  checkLimit("metadataBytes", blob.size, `bytes in the blob ${blob.digest}`);
  for (let attempt = 1; ; attempt++) {
    const bytes = await readBytes(source, blob.digest, 0, blob.size, options);
    try {
      checkDigest(bytes, blob.digest, `a blob of ${source.name}`);
      return bytes;
    } catch (error) {
      if (attempt === 2) throw error;
    }
  }
}

export async function readConfig(source: BlobSource, { config }: Manifest): Promise<ImageConfig> {
  checkLimit("documentBytes", config.size, "bytes in the image configuration");
  return parseConfig(await readBlob(source, config));
}

/** The layer that holds a Nydus image's bootstrap. An image without one is not a Nydus image. */
export function bootstrapLayer({ layers }: Manifest): Descriptor | undefined {
  return layers.findLast((layer) => layer.annotations?.[ANNOTATION.bootstrap] === "true");
}

/** Whether an index's entry is one of BuildKit's attestations, which cannot run. */
export function isAttestation({ platform, annotations }: Descriptor): boolean {
  return platform?.os === "unknown" || annotations?.[ANNOTATION.referenceType] === "attestation-manifest";
}

/** Whether an index's entry is the lazy one of a `--merge-platform` pair. */
export function isLazyEntry({ artifactType, platform }: Descriptor): boolean {
  return artifactType === MEDIA.nydusArtifact || (platform?.["os.features"]?.includes(NYDUS_OS_FEATURE) ?? false);
}

/** Gives the document with this digest, or the top one. */
export type ReadDocument = (digest?: string) => Promise<Document>;

/** The entries of an index, with those of nested indexes in their place. */
export async function listManifests(read: ReadDocument, index: Document): Promise<Descriptor[]> {
  let indexes = 0;
  const expand = async ({ bytes }: Document): Promise<Descriptor[]> => {
    checkLimit("nestedIndexes", indexes++, "indexes nested in one");
    const entries: Descriptor[][] = [];
    for (const entry of parseIndex(bytes).manifests) {
      entries.push(isIndex(entry.mediaType) ? await expand(await read(entry.digest)) : [entry]);
    }
    return entries.flat();
  };
  return expand(index);
}

/** The runnable entries that suit `platform` best, in order: one, or a plain and a lazy one. Never none. */
export function entriesForPlatform(entries: Descriptor[], platform?: string): Descriptor[] {
  const wanted = parsePlatform(platform);
  const images = entries.filter((entry) => isManifest(entry.mediaType) && !isAttestation(entry));
  // An entry that names no platform is a last resort.
  const distances = images.map((entry) => (entry.platform ? platformDistance(wanted, entry.platform) : 1000));
  const least = distances.reduce((a, b) => Math.min(a, b), Infinity);
  if (least < Infinity) return images.filter((_, at) => distances[at] === least);
  const offered = new Set(images.flatMap((entry) => (entry.platform ? [formatPlatform(entry.platform)] : [])));
  throw new LazuliError("NOT_FOUND", `the image has no manifest for ${formatPlatform(wanted)}`, {
    remedy: offered.size > 0 ? `Choose with --platform from: ${[...offered].join(", ")}.` : undefined,
  });
}

export interface ResolvedManifest {
  /** What the reference names: an index, or `document` itself. */
  top: Document;
  document: Document;
  manifest: Manifest;
}

/** One platform's manifest. Of a plain and a lazy one, it takes the plain one unless `preferLazy` is set. */
export async function resolveManifest(
  read: ReadDocument,
  { platform, preferLazy = false }: { platform?: string | undefined; preferLazy?: boolean | undefined } = {},
): Promise<ResolvedManifest> {
  const top = await read();
  let document = top;
  if (isIndex(top.descriptor.mediaType)) {
    const entries = entriesForPlatform(await listManifests(read, top), platform);
    document = await read((entries.find((entry) => isLazyEntry(entry) === preferLazy) ?? entries[0]).digest);
  }
  return { top, document, manifest: parseManifest(document.bytes) };
}
