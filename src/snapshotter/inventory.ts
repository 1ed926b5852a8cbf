// What containerd knows of images. It checks no diff id of a skipped layer and shares snapshots by ChainID, so any
// number of images may claim one snapshot, and only its records tell which do.
import { hasCode } from "../errors.js";
import { documentOf, parseConfig, parseIndex, parseManifest } from "../oci/manifest.js";
import { isIndex } from "../oci/media.js";
import { parseReference } from "../oci/reference.js";
import type { Index, Manifest } from "../oci/types.js";
import { Containerd } from "./containerd.js";
import { chainId, type LazyPlan, ownPlan, referrerPlan, twinPlan } from "./plan.js";
import { hasStatus, type RpcClient, Status } from "./rpc.js";

/** One platform's image under one name. */
export interface Claim {
  namespace: string;
  name: string;
  /** The name, if the image was pulled from there rather than tagged, built or imported. */
  reference: string | undefined;
  manifest: Manifest;
  lazy: LazyPlan | undefined;
}

export interface RecordedClaim extends Claim {
  diffIds: string[];
  /** The ChainID of each layer. */
  chain: string[];
  wasPulledFrom(reference: string): boolean;
}

type Parsed = { index: Index } | { manifest: Manifest; lazy: LazyPlan | undefined };

/** The labels by which containerd ties a manifest, an index, or a committed image's manifest to its first child. */
const [OF_MANIFEST, OF_INDEX, OF_COMMIT] = ["config", "m.0", "0"].map(
  (child) => `labels."containerd.io/gc.ref.content.${child}"`,
);
const SOURCE_LABEL = "containerd.io/distribution.source.";
const REMEMBERED = 4096;

/** `registry/repository`, unless `reference` names no registry image. */
export function repositoryOf(reference: string): string | undefined {
  try {
    const parsed = parseReference(reference);
    return parsed.transport === "registry" ? `${parsed.registry}/${parsed.repository}` : undefined;
  } catch {
    return undefined;
  }
}

function isSource(labels: Record<string, string>, reference: string): boolean {
  const [, host, path] = /^(.*?)(?::\d+)?\/(.*)$/.exec(repositoryOf(reference) ?? "") ?? [];
  // containerd leaves the port out of this label.
  return host !== undefined && (labels[SOURCE_LABEL + host.replace(/[[\]]/g, "")] ?? "").split(",").includes(path);
}

/** Documents that are not images, or that containerd has just collected, claim nothing. */
function ignoreUnusable(error: unknown): [] {
  if (hasStatus(error, Status.NOT_FOUND) || hasCode(error, "MALFORMED", "UNSUPPORTED", "LIMIT")) return [];
  throw error;
}

export class Inventory {
  readonly #client: RpcClient;
  readonly #referrers: boolean;
  readonly #documents = new Map<string, Parsed>();
  readonly #configs = new Map<string, { diffIds: string[]; chain: string[] }>();

  constructor(client: RpcClient, referrers: boolean) {
    this.#client = client;
    this.#referrers = referrers;
  }

  containerd(namespace: string): Containerd {
    return new Containerd(this.#client, namespace);
  }

  /** The image of a pull that is under way. containerd has its manifest, but no record of it yet. */
  async pulling(namespace: string, reference: string, digest: string): Promise<Claim | undefined> {
    const parsed = await this.#document(namespace, digest);
    if (!("manifest" in parsed)) return undefined;
    const indexes = parsed.lazy ? [] : await this.containerd(namespace).content([OF_INDEX]);
    const holders = indexes.filter(({ labels }) => Object.values(labels).includes(digest));
    const parents = await Promise.all(holders.map((holder) => this.#document(namespace, holder.digest)));
    const lazy = this.#plan(parsed, digest, parents, reference);
    return { namespace, name: reference, reference, manifest: parsed.manifest, lazy };
  }

  /** Every image that containerd has a record of. */
  async claims(namespace: string): Promise<RecordedClaim[]> {
    const containerd = this.containerd(namespace);
    const [images, content] = await Promise.all([
      containerd.images(),
      containerd.content([OF_MANIFEST, OF_INDEX, OF_COMMIT]),
    ]);
    const present = new Map(content.map(({ digest, labels }) => [digest, labels]));
    const claims: RecordedClaim[] = [];
    for (const { name, target } of images) {
      // A map grows while it is walked, and takes each document once however often indexes name it.
      const found = new Map<string, Parsed[]>([[target, []]]);
      const visit = async (digest: string, parents: Parsed[], labels: Record<string, string>) => {
        const parsed = await this.#document(namespace, digest);
        if ("index" in parsed) {
          for (const entry of parsed.index.manifests) found.set(entry.digest, [parsed]);
          return;
        }
        const wasPulledFrom = (reference: string) => isSource(labels, reference);
        const reference = wasPulledFrom(name) ? name : undefined;
        const { manifest } = parsed;
        const lazy = this.#plan(parsed, digest, parents, reference);
        const ids = await this.#config(namespace, manifest.config.digest);
        claims.push({ namespace, name, reference, manifest, lazy, wasPulledFrom, ...ids });
      };
      for (const [digest, parents] of found) {
        const labels = present.get(digest);
        if (labels) await visit(digest, parents, labels).catch(ignoreUnusable);
      }
    }
    // Other names for a pulled image, such as the id under which CRI also records it, stand for the same referrer.
    for (const { manifest, lazy } of claims.filter((claim) => claim.lazy?.kind === "referrer")) {
      for (const alias of claims) if (alias.manifest === manifest) alias.lazy ??= lazy;
    }
    return claims;
  }

  #plan(parsed: Extract<Parsed, { manifest: Manifest }>, digest: string, parents: Parsed[], reference?: string) {
    const { manifest, lazy } = parsed;
    const twin = parents.map((parent) => "index" in parent && twinPlan(parent.index, digest, manifest)).find(Boolean);
    const repository = this.#referrers && reference && repositoryOf(reference);
    return lazy || twin || (repository ? referrerPlan(repository, digest, manifest) : undefined);
  }

  #document(namespace: string, digest: string): Promise<Parsed> {
    return this.#remembered(this.#documents, namespace, digest, (bytes) => {
      const document = documentOf(bytes, digest);
      if (isIndex(document.descriptor.mediaType)) return { index: parseIndex(bytes) };
      const manifest = parseManifest(bytes);
      return { manifest, lazy: ownPlan(document, manifest) };
    });
  }

  #config(namespace: string, digest: string) {
    return this.#remembered(this.#configs, namespace, digest, (bytes) => {
      const diffIds = parseConfig(bytes).rootfs.diff_ids;
      const chain: string[] = [];
      for (const diffId of diffIds) chain.push(chainId(chain.at(-1), diffId));
      return { diffIds, chain };
    });
  }

  async #remembered<T>(known: Map<string, T>, namespace: string, digest: string, parse: (bytes: Buffer) => T) {
    const value = known.get(digest) ?? parse(await this.containerd(namespace).read(digest));
    if (known.size >= REMEMBERED) known.clear();
    known.set(digest, value);
    return value;
  }
}
