// From a spec to an open image, in as few round trips as can be: the manifest, then the head and the pack together.
import { readFileSync } from "node:fs";
import { basename } from "node:path";
import { describeError, hasCode, LazuliError } from "../errors.js";
import { HEAD_ANNOTATION } from "../format/head.js";
import { checkLimit } from "../format/limits.js";
import { type Log, silent } from "../log.js";
import { sha256Hex } from "../native/digest.js";
import { self } from "../native/library.js";
import { bootstrapLayer, documentOf, parseConfig, readBlob, resolveManifest } from "../oci/manifest.js";
import { openBackend, openSource } from "../oci/open.js";
import { digestHex, parseReference } from "../oci/reference.js";
import type { BlobSource, ImageConfig, ImageSource, Manifest } from "../oci/types.js";
import { Cache } from "./cache/cache.js";
import type { Entry } from "./cache/entry.js";
import { Remote } from "./fetch/remote.js";
import { isEstargz } from "./foreign/detect.js";
import { type ImageParts, LazyImage } from "./image.js";
import { layoutFromHead, layoutFromTranslation } from "./layout.js";
import { Pack } from "./pack/pack.js";
import { packLayer } from "./pack/stream.js";
import { specOf } from "./spec.js";
import type { Image, ImageSpec } from "./types.js";

type ReferenceOrigin = Extract<ImageSpec["origin"], { reference: string }>;
type BootstrapOrigin = Exclude<ImageSpec["origin"], ReferenceOrigin>;
type Described = Omit<ImageParts, "spec" | "cache" | "remote" | "log"> & { origin: ImageSpec["origin"] };
type Context<Source extends BlobSource> = { cache: Cache; remote: Remote<Source>; log: Log; serving: boolean };

/** Opens an image to read from. It fetches what is read, and nothing else. */
export function openImage(image: ImageSpec | string, log: Log = silent): Promise<Image> {
  return open(specOf(image), log, false);
}

/**
 * Opens an image to mount, with the work that a mount wants in the background: the start-up pack, hints, guesses,
 * validation and sealing.
 */
export function serveImage(spec: ImageSpec, log: Log = silent): Promise<Image> {
  return open(spec, log, true);
}

async function open(spec: ImageSpec, log: Log, serving: boolean): Promise<Image> {
  const { origin } = spec;
  if ("reference" in origin) {
    const source = await openSource(origin.reference, origin.access);
    return assemble(spec, source, log, serving, (context) => describeReference(origin, context));
  }
  const source = await openBackend(origin.backend);
  return assemble(spec, source, log, serving, (context) => describeBootstrap(origin, context));
}

async function assemble<Source extends BlobSource>(
  spec: ImageSpec,
  source: Source,
  log: Log,
  serving: boolean,
  describe: (context: Context<Source>) => Promise<Described>,
): Promise<Image> {
  const remote = new Remote(source);
  let opened: { close(): unknown } | undefined;
  try {
    const scope = spec.scope ?? (await source.scope());
    const cache = new Cache(spec, scope);
    opened = cache;
    const { origin, ...parts } = await describe({ cache, remote, log, serving });
    // A reference that opens without credentials is public. A bootstrap file shows no such thing of its blobs.
    const settled = scope !== "public" || "reference" in origin;
    const pinned = { ...spec, origin, scope: settled ? scope : undefined };
    const image = new LazyImage({ ...parts, spec: pinned, cache, remote, log });
    opened = image;
    await image.prepare(serving);
    remote.inService = serving;
    return image;
  } catch (error) {
    remote.close();
    await opened?.close();
    throw error;
  }
}

const translator = () => import("./foreign/translate.js");

async function describeReference(origin: ReferenceOrigin, context: Context<ImageSource>): Promise<Described> {
  const { cache, remote, log, serving } = context;
  const { document, manifest } = await findManifest(origin, context);
  const { digest } = document.descriptor;
  const entry = cache.entry(`image-${digestHex(digest)}`);
  const bootstrap = bootstrapLayer(manifest);
  if (!bootstrap && !isEstargz(manifest)) {
    const remedy = `Convert it first: lazuli convert --source ${origin.reference} --target REF`;
    throw new LazuliError("NOT_LAZY", `${origin.reference} is an ordinary image, not a lazy one`, { remedy });
  }
  if (bootstrap && bootstrap !== manifest.layers.at(-1)) {
    throw new LazuliError("UNSUPPORTED", `${origin.reference} has plain layers on top of its lazy ones`, {
      remedy: "Run it through the snapshotter, or build it on the ordinary image and convert that.",
    });
  }
  const head = bootstrap?.annotations?.[HEAD_ANNOTATION];
  const packed = serving && bootstrap ? packLayer(manifest) : undefined;
  const laying =
    bootstrap && head !== undefined
      ? layoutFromHead(bootstrap, head, { entry, ...context })
      : layoutFromTranslation(async () => (await translator()).translateImage(remote, manifest), { entry, ...context });
  const pack = packed && new Pack(packed, cache.entry(`pack-${digestHex(digest)}`), remote, cache, log);
  const readConfig = configReader(manifest, entry, remote);
  // A container needs it next, and guesses start from it.
  if (serving) readConfig().catch(() => {});
  const [layout] = await Promise.all([laying, pack?.listed]);
  return {
    origin: { ...origin, manifest: digest, manifestText: origin.manifest === digest ? origin.manifestText : undefined },
    name: origin.reference,
    manifest: document,
    entry,
    layout,
    pack,
    readConfig,
  };
}

function configReader({ config }: Manifest, entry: Entry, remote: Remote): () => Promise<ImageConfig> {
  let reading: Promise<ImageConfig> | undefined;
  const read = async () => {
    checkLimit("documentBytes", config.size, "bytes in the image configuration");
    const cached = entry.read("config");
    const bytes = cached ?? (await readBlob(remote, config));
    if (!cached) entry.write("config", bytes);
    return parseConfig(bytes);
  };
  return () => {
    reading ??= read().finally(() => {
      reading = undefined;
    });
    return reading;
  };
}

/** A manifest named by its digest comes from the cache if it can. A tag does only while the registry is down. */
async function findManifest(origin: ReferenceOrigin, { cache, remote, log, serving }: Context<ImageSource>) {
  const byDigest = async (digest?: string, brief = false) => {
    const given = digest && digest === origin.manifest && origin.manifestText;
    const cached = digest && cache.read(`image-${digestHex(digest)}.manifest`);
    if (cached) return documentOf(cached, digest);
    const asked = given ? documentOf(Buffer.from(given), digest) : remote.readManifest(digest, { brief });
    // The head, the pack and the configuration will be asked for together.
    if (serving) remote.warmUp(3);
    // Native code loads while the request is on its way.
    setImmediate(self);
    const document = await asked;
    cache.writeSoon(`image-${digestHex(document.descriptor.digest)}.manifest`, document.bytes);
    return document;
  };
  const byTag = async () => {
    const record = `tag-${sha256Hex(origin.reference)}.digest`;
    const known = cache.read(record)?.toString();
    try {
      const document = await byDigest(undefined, known !== undefined);
      const { digest } = document.descriptor;
      if (digest !== known) cache.writeSoon(record, Buffer.from(digest));
      return document;
    } catch (error) {
      if (!known || !hasCode(error, "UNAVAILABLE")) throw error;
      log("warn", "using the image that the tag last named", { image: origin.reference, cause: describeError(error) });
      return byDigest(known);
    }
  };
  const reference = parseReference(origin.reference);
  const top = origin.manifest ?? ("digest" in reference ? reference.digest : undefined);
  const read = (digest = top) => (digest ? byDigest(digest) : byTag());
  return resolveManifest(read, { platform: origin.platform, preferLazy: true });
}

function readBootstrapFile({ bootstrap, sha256 }: BootstrapOrigin): Buffer {
  let bytes: Buffer;
  try {
    bytes = readFileSync(bootstrap);
  } catch (cause) {
    throw new LazuliError("NOT_FOUND", `the bootstrap cannot be read: ${(cause as Error).message}`, { cause });
  }
  if (sha256 === undefined || sha256Hex(bytes) === sha256) return bytes;
  throw new LazuliError("DIGEST_MISMATCH", `${bootstrap} has changed since it was mounted`);
}

async function describeBootstrap(given: BootstrapOrigin, context: Context<BlobSource>): Promise<Described> {
  const origin = { ...given, sha256: given.sha256 ?? sha256Hex(readBootstrapFile(given)) };
  // The file's name counts too: a bootstrap that was inlined in its blob takes the blob's id from it.
  const entry = context.cache.entry(`image-${sha256Hex(`${origin.sha256} ${basename(origin.bootstrap)}`)}`);
  const translate = async () =>
    (await translator()).translateBootstrap(readBootstrapFile(origin), context.remote, origin.bootstrap);
  return {
    origin,
    name: origin.bootstrap,
    manifest: undefined,
    entry,
    layout: await layoutFromTranslation(translate, { entry, ...context }),
    pack: undefined,
    readConfig: async () => undefined,
  };
}
