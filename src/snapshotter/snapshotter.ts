// containerd's snapshotter contract: overlayfs for ordinary layers, and one lazy mount in place of all skipped ones.
import { describeError, LazuliError } from "../errors.js";
import { diskUsage, type Usage } from "./disk.js";
import type { LazyImage } from "./images.js";
import type { RecordedClaim } from "./inventory.js";
import type { Mount } from "./overlay.js";
import { LABEL, Pulls } from "./pulls.js";
import { RpcError, Status } from "./rpc.js";
import { CRI_NAMESPACE } from "./secrets.js";
import { chainOf, type Parts, SkippedLayers } from "./skipped.js";
import { type Labels, type NewSnapshot, type Snapshot, splitName, wallClock } from "./store.js";

/** An open image pins its files in the cache, so one that no container has needed for this long is closed. */
const IDLE_MS = 10 * 60_000;

export class Snapshotter {
  readonly #parts: Parts;
  readonly #skipped: SkippedLayers;
  readonly #pulls: Pulls;

  constructor(parts: Parts) {
    this.#parts = parts;
    this.#skipped = new SkippedLayers(parts);
    this.#pulls = new Pulls(parts, this.#skipped);
  }

  /** Prepare and View. Skipping a layer is answered with ALREADY_EXISTS. */
  async create(kind: "active" | "view", name: string, parent: string, labels: Labels): Promise<Mount[]> {
    const { store } = this.#parts;
    store.checkNew(name, parent);
    const target = kind === "active" && labels[LABEL.target];
    if (target) {
      return this.#pulls.judge(name, parent, labels, ({ skip, image, whyUnpacked }) => {
        if (!skip) return this.#create({ kind, name, parent, labels, whyUnpacked }, image);
        const layer = splitName(name).prefix + target;
        store.create({ kind: "committed", name: layer, parent, labels, skipped: true, image: image?.id });
        throw new RpcError(Status.ALREADY_EXISTS, `layer ${target} is lazy`);
      });
    }
    await this.#pulls.refuseUnlabelled(name, parent);
    const image = await this.#skipped.imageFor(parent, splitName(name).namespace);
    return this.#create({ kind, name, parent, labels }, image);
  }

  async mounts(name: string): Promise<Mount[]> {
    const { store, overlay, images } = this.#parts;
    const snapshot = store.get(name);
    if (snapshot.kind === "committed") throw new RpcError(Status.FAILED_PRECONDITION, `snapshot ${name} is committed`);
    if (this.#skipped.below(snapshot.parent).length === 0) return overlay.mounts(snapshot);
    const image =
      images.get(snapshot.image) ?? (await this.#skipped.imageFor(snapshot.parent, splitName(name).namespace));
    if (image && image.id !== snapshot.image) store.change(name, { image: image.id });
    return overlay.mounts(snapshot, await this.#lazyTree(snapshot, image));
  }

  /** Sets the labels that `paths` name: `labels.NAME` for one, and `labels` or no path for all. */
  update(name: string, given: Labels, paths: string[]): Snapshot {
    let { labels } = this.#parts.store.get(name);
    for (const path of paths.length > 0 ? paths : ["labels"]) {
      const label = /^labels\.(.*)$/s.exec(path)?.[1];
      if (path !== "labels" && label === undefined) {
        throw new RpcError(Status.INVALID_ARGUMENT, `the field ${path} of snapshot ${name} cannot change`);
      }
      labels = label === undefined ? given : { ...labels, [label]: given[label] ?? "" };
    }
    return this.#parts.store.change(name, { labels, updated: wallClock() });
  }

  /** A snapshot's own files. The top layer of a lazy image counts what the cache holds of the image. */
  async usage(name: string): Promise<Usage> {
    const { store, images } = this.#parts;
    const snapshot = store.get(name);
    if (snapshot.skipped) {
      const image = images.get(snapshot.image);
      return { size: (image && (await images.stats(image)))?.localBytes ?? 0, inodes: 0 };
    }
    const usage = snapshot.usage ?? (await diskUsage(store.path(snapshot, "fs")));
    // Measured here rather than in Commit, which containerd calls with its database locked.
    if (snapshot.kind === "committed" && !snapshot.usage) store.change(name, { usage });
    return usage;
  }

  /**
   * CRI has pulled `name`. If containerd had all its ChainIDs already, we saw no Prepare; this is the one moment at
   * which its secret is at hand, to keep for its lazy image or to download its layers with.
   */
  async pulled(name: string): Promise<void> {
    const { store, images, inventory, secrets } = this.#parts;
    if (!store.all().some(({ skipped }) => skipped)) return;
    const credentials = secrets.get(CRI_NAMESPACE, name);
    for (const claim of await inventory.claims(CRI_NAMESPACE)) {
      const top = claim.name === name && this.topOf(claim);
      if (!top || this.#skipped.below(top.name).length === 0) continue;
      const own = credentials && this.#skipped.imageOf(claim, true);
      if (own) await images.setCredentials(own, credentials, claim.manifest.layers[0]);
      if (!claim.lazy || claim.lazy.identity !== images.get(top.image)?.plan.identity) {
        await this.#skipped.imageFor(top.name, CRI_NAMESPACE);
      }
    }
  }

  /** The snapshot of an image's top layer, if we have it. */
  topOf({ namespace, chain }: RecordedClaim): Snapshot | undefined {
    const tops = this.#parts.store.all().filter((snapshot) => chainOf(snapshot) === chain.at(-1));
    return tops.find(({ name }) => splitName(name).namespace === namespace);
  }

  /** The containers and views that stand on `image`. */
  holders({ id }: LazyImage): Snapshot[] {
    return this.#parts.store.all().filter(({ kind, image }) => kind !== "committed" && image === id);
  }

  /** Frees what removed snapshots and images left, and closes idle images. */
  async cleanup(): Promise<void> {
    const { store, images, inventory, secrets, log } = this.#parts;
    const claims = new Map<string, Promise<RecordedClaim[]>>();
    const isClaimed = async ({ namespace, reference, plan }: LazyImage) => {
      if (!claims.has(namespace)) claims.set(namespace, inventory.claims(namespace));
      return (await claims.get(namespace))?.some((claim) => {
        const top = claim.lazy?.identity === plan.identity && claim.wasPulledFrom(reference) && this.topOf(claim);
        return top && this.#skipped.below(top.name).length > 0;
      });
    };
    const tidy = async (image: LazyImage) => {
      const isBusy = () =>
        image.holds > 0 || secrets.isPulling(image.namespace, image.reference) || this.holders(image).length > 0;
      // A secret goes with its image even if the layers stay for another.
      const isNeeded = () => isBusy() || (!image.credentials && store.all().some((layer) => layer.image === image.id));
      if (isBusy()) image.lastUsed = Date.now();
      else if (!isNeeded() && !(await isClaimed(image))) await images.remove(image, isNeeded);
      else if (Date.now() - image.lastUsed > IDLE_MS) await images.close(image, isBusy);
    };
    const report = ({ reference }: LazyImage, error: unknown) =>
      log("warn", "could not tidy an image", { image: reference, error: describeError(error) });
    await Promise.all([store.sweep(), ...images.all().map((image) => tidy(image).catch((e) => report(image, e)))]);
  }

  async #create(fields: NewSnapshot, image: LazyImage | undefined): Promise<Mount[]> {
    const { store, overlay } = this.#parts;
    if (image) image.holds++;
    try {
      const lazyTree = await this.#lazyTree(fields, image);
      const snapshot = store.create({ ...fields, image: image?.id }, (made) => overlay.makeFolders(made));
      return overlay.mounts(snapshot, lazyTree);
    } finally {
      if (image) image.holds--;
    }
  }

  async #lazyTree({ parent, labels }: NewSnapshot, image: LazyImage | undefined): Promise<string | undefined> {
    if (image) return this.#parts.images.mount(image);
    // A layer can be unpacked with nothing beneath it. A container cannot run so.
    if (labels[LABEL.target] || this.#skipped.below(parent).length === 0) return undefined;
    throw new LazuliError("NOT_FOUND", `the layers of ${parent} were skipped, and containerd has no image for them`, {
      remedy: "Pull the image again.",
    });
  }
}
