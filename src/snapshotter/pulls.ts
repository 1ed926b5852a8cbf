// A pull, as the Prepare calls for its layers show it: which layers are skipped, and when the image is opened.
import { describeError, hasCode, LazuliError } from "../errors.js";
import { ANNOTATION } from "../oci/media.js";
import { isDigest } from "../oci/reference.js";
import type { LazyImage } from "./images.js";
import { type Claim, repositoryOf } from "./inventory.js";
import { isNydusLayer } from "./plan.js";
import type { Parts, SkippedLayers } from "./skipped.js";
import { type Labels, splitName } from "./store.js";

export const LABEL = {
  /** The ChainID that this Prepare is to become. */
  target: "containerd.io/snapshot.ref",
  reference: "containerd.io/snapshot/cri.image-ref",
  manifest: "containerd.io/snapshot/cri.manifest-digest",
} as const;

export const ANNOTATIONS_REMEDY =
  "Set disable_snapshot_annotations = false for CRI, and export enable_remote_snapshot_annotations for the transfer " +
  "service; 'lazuli doctor' checks both.";

/** What to do about one layer. `image` is the one that it stands for, if skipped, or stands on, if not. */
export interface Verdict {
  skip: boolean;
  image?: LazyImage | undefined;
  whyUnpacked?: string | undefined;
}

interface Pull {
  claim: Claim | undefined;
  image?: LazyImage | undefined;
  /** Resolves to the reason if the image cannot be opened. */
  failure: Promise<unknown>;
}

/** A pull that fails or is cancelled does not tell us. */
const ABANDONED_MS = 60_000;

export class Pulls {
  readonly #parts: Parts;
  readonly #skipped: SkippedLayers;
  readonly #current = new Map<string, { pull: Promise<Pull>; timer: NodeJS.Timeout }>();

  constructor(parts: Parts, skipped: SkippedLayers) {
    this.#parts = parts;
    this.#skipped = skipped;
  }

  /** For a Prepare that has a target. `use` runs while the verdict's image is safe from removal. */
  async judge<T>(key: string, parent: string, labels: Labels, use: (verdict: Verdict) => Promise<T>): Promise<T> {
    const { namespace } = splitName(key);
    const [reference, digest] = [labels[LABEL.reference], labels[LABEL.manifest]];
    if (!namespace || !reference || !repositoryOf(reference) || !isDigest(digest)) {
      return use(await this.#unnamed(namespace, parent, labels));
    }
    const id = `${namespace} ${reference} ${digest}`;
    let entry = this.#current.get(id);
    if (!entry) {
      const timer = setTimeout(() => this.#end(id), ABANDONED_MS).unref();
      entry = { pull: this.#begin(namespace, reference, digest, labels), timer };
      this.#current.set(id, entry);
    }
    entry.timer.refresh();
    let isLast = true;
    try {
      const pull = await entry.pull;
      const depth = this.#parts.store.lineage(parent).length + 1;
      const verdict = await this.#layer(pull, namespace, parent, depth);
      isLast = depth >= (pull.claim?.manifest.layers.length ?? 0);
      return await use(verdict);
    } finally {
      if (isLast) this.#end(id);
    }
  }

  /** Without labels containerd cannot skip layers, and would fail on a Nydus blob with no word of why. */
  async refuseUnlabelled(key: string, parent: string): Promise<void> {
    const { namespace, rest } = splitName(key);
    const chain = /^extract-\S+ (\S+)$/.exec(rest)?.[1];
    // A Nydus layer is the first, or lies on a skipped one.
    if (!namespace || !chain || (parent && !this.#parts.store.get(parent).skipped)) return;
    const at = this.#parts.store.lineage(parent).length;
    const claims = await this.#parts.inventory.claims(namespace).catch(() => []);
    const unpacking = claims.filter((claim) => claim.chain[at] === chain);
    if (unpacking.length === 0 || !unpacking.every(({ manifest }) => isNydusLayer(manifest.layers[at] ?? {}))) return;
    throw new LazuliError(
      "UNSUPPORTED",
      `${unpacking[0].name} is a Nydus image, which this client cannot pull lazily`,
      {
        remedy:
          "Pull with CRI, nerdctl or ctr 2.x without --local, and give the transfer service an unpack_config for this " +
          "snapshotter; 'lazuli doctor' checks it.",
      },
    );
  }

  async #begin(namespace: string, reference: string, digest: string, labels: Labels): Promise<Pull> {
    const { inventory, images, secrets } = this.#parts;
    let claim: Claim | undefined;
    try {
      claim = await inventory.pulling(namespace, reference, digest);
    } catch (error) {
      // Tar layers can do without us.
      if (isNydusLayer({ annotations: labels })) throw error;
      return { claim, failure: Promise.resolve(error) };
    }
    const image = claim && this.#skipped.imageOf(claim, true);
    if (!claim || !image) return { claim, failure: Promise.resolve() };
    image.holds++;
    const credentials = secrets.get(namespace, reference);
    const [layer] = claim.manifest.layers;
    const opening = async () => {
      if (credentials) await images.setCredentials(image, credentials, layer);
      await images.open(image);
      // A failure here comes again, with someone to tell, when a container needs the mount.
      images.mount(image).catch(() => {});
    };
    return { claim, image, failure: opening().catch((error) => error) };
  }

  #end(id: string): void {
    const entry = this.#current.get(id);
    if (!entry) return;
    this.#current.delete(id);
    clearTimeout(entry.timer);
    const release = async ({ image, failure }: Pull) => {
      if (!image) return;
      image.holds--;
      if (await failure) await this.#parts.images.remove(image, () => image.holds > 0 || image.pinned !== undefined);
    };
    entry.pull.then(release).catch(() => {});
  }

  async #layer({ claim, image, failure }: Pull, namespace: string, parent: string, depth: number): Promise<Verdict> {
    const lazy = claim?.lazy;
    // Nydus layers have no other way, so the network is waited for only at the last of them.
    if (lazy?.kind === "nydus" && depth < lazy.depth) return { skip: true };
    const error = await failure;
    if (error && lazy?.kind === "nydus") throw error;
    if (lazy && !error) {
      if (depth <= lazy.depth) return { skip: true, image: depth === lazy.depth ? image : undefined };
      if (this.#skipped.below(parent).length === lazy.depth) return { skip: false, image };
    }
    const whyUnpacked = error ? describeError(error) : undefined;
    if (whyUnpacked && depth === 1 && !hasCode(error, "NOT_LAZY")) {
      this.#parts.log("warn", "unpacking an image that cannot be served lazily", {
        image: claim?.name ?? "",
        error: whyUnpacked,
      });
    }
    if (!claim) return { skip: false, whyUnpacked, image: await this.#skipped.imageFor(parent, namespace) };
    await this.#skipped.unpack(parent, claim);
    return { skip: false, whyUnpacked };
  }

  /** The client sent no reference. containerd's record of the image will give it when a container is made. */
  async #unnamed(namespace: string | undefined, parent: string, labels: Labels): Promise<Verdict> {
    if (!isNydusLayer({ annotations: labels })) {
      const whyUnpacked = labels[ANNOTATION.stargzToc] && `the client sent no image reference. ${ANNOTATIONS_REMEDY}`;
      return { skip: false, whyUnpacked, image: await this.#skipped.imageFor(parent, namespace) };
    }
    const problem = "the client sent no image reference";
    try {
      if (!namespace) throw new Error("the key has no namespace");
      await this.#parts.inventory.containerd(namespace).images();
    } catch (error) {
      throw new LazuliError("USAGE", `${problem}, and containerd cannot be asked for it: ${describeError(error)}`, {
        remedy: ANNOTATIONS_REMEDY,
      });
    }
    if (labels[ANNOTATION.bootstrap]) {
      this.#parts.log("warn", `${problem}, so the image is opened only when it is run`, { remedy: ANNOTATIONS_REMEDY });
    }
    return { skip: true };
  }
}
