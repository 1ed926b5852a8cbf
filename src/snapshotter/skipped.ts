// What stands for skipped layers when something is built on them.
//
// A skipped layer's ChainID is only what its image says. So each time, we ask containerd which images claim the chain.
// If they all name the same lazy layers, one lazy image serves. If not, the dispute is settled by the diff ids: plain
// layers are downloaded and unpacked after all, and among Nydus images the bootstrap layer is hashed.
import { describeError, LazuliError } from "../errors.js";
import type { Log } from "../log.js";
import { removeTrees } from "./disk.js";
import type { Images, LazyImage } from "./images.js";
import type { Claim, Inventory, RecordedClaim } from "./inventory.js";
import type { Overlay } from "./overlay.js";
import { barePlan, chainId, isNydusLayer } from "./plan.js";
import { Queues } from "./queue.js";
import type { PullSecrets } from "./secrets.js";
import { type Snapshot, type Store, splitName } from "./store.js";

export interface Parts {
  store: Store;
  overlay: Overlay;
  images: Images;
  inventory: Inventory;
  secrets: PullSecrets;
  log: Log;
}

export const chainOf = ({ name }: Snapshot) => splitName(name).rest;

export class SkippedLayers {
  readonly #parts: Parts;
  readonly #unpacking = new Queues();

  constructor(parts: Parts) {
    this.#parts = parts;
  }

  /** The topmost skipped layer at or below `name`, and all beneath it, from the bottom up. */
  below(name: string): Snapshot[] {
    const layers = this.#parts.store.lineage(name).reverse();
    return layers.slice(0, layers.findLastIndex(({ skipped }) => skipped) + 1);
  }

  /** The image that a child of `parent` stands on. There is none if no layer is skipped, or none is any longer. */
  async imageFor(parent: string, namespace: string | undefined): Promise<LazyImage | undefined> {
    const { store, images, inventory } = this.#parts;
    const depth = this.below(parent).length;
    if (depth === 0) return undefined;
    const top = store.get(parent);
    const known = images.get(top.image);
    const all = namespace
      ? (await inventory.claims(namespace)).filter(({ chain }) => chain.includes(chainOf(top)))
      : [];
    const whole = all.filter(({ chain }) => chain.at(-1) === chainOf(top));
    const claims = whole.length > 0 ? whole : all;
    if (claims.length === 0) return known;

    const [{ lazy }] = claims;
    if (lazy?.depth !== depth || claims.some((claim) => claim.lazy?.identity !== lazy.identity)) {
      return this.#settle(parent, claims);
    }
    const fits = known?.plan.identity === lazy.identity && known.namespace === namespace;
    if (fits && claims.some((claim) => claim.wasPulledFrom(known.reference))) return known;
    const pulled = claims.filter(({ reference }) => reference);
    const opened = pulled.map((claim) => this.imageOf(claim, false)).find(Boolean);
    if (opened || pulled.length === 0) return opened ?? (fits ? known : this.#settle(parent, claims));
    const image = this.imageOf(pulled[0], true) as LazyImage;
    if (lazy.kind === "nydus") return image;
    image.holds++;
    try {
      await images.open(image);
      return image;
    } catch {
      return await this.#settle(parent, claims);
    } finally {
      image.holds--;
    }
  }

  /** The lazy image of `claim`, with the secret of a pull that is under way. */
  imageOf({ namespace, reference, lazy }: Claim, create: boolean): LazyImage | undefined {
    const { images, secrets } = this.#parts;
    if (!reference || !lazy) return undefined;
    if (!create) return images.find(namespace, reference, lazy);
    return images.ensure(namespace, reference, lazy, secrets.get(namespace, reference));
  }

  /** Fills the skipped layers at or below `name` from those of `claim`. Each is kept only if its ChainID is right. */
  unpack(name: string, claim: Claim): Promise<void> {
    const { store, overlay, inventory, log } = this.#parts;
    return this.#unpacking.run(store.lineage(name).at(-1)?.name ?? name, async () => {
      const snapshots = this.below(name);
      if (snapshots.length === 0) return;
      const layers = claim.manifest.layers.slice(0, snapshots.length);
      if (layers.length < snapshots.length || layers.some(isNydusLayer)) {
        throw new LazuliError("UNSUPPORTED", "its layers cannot be unpacked");
      }
      log("info", "unpacking layers that another image had skipped", { image: claim.name });
      await inventory.containerd(claim.namespace).withLease(async (containerd) => {
        for (const [at, snapshot] of snapshots.entries()) {
          if (!snapshot.skipped) continue;
          await containerd.ensure(layers[at], async () => {
            const { downloadLayer } = await import("./registry.js");
            return downloadLayer(...this.#source(claim), layers[at]);
          });
          await removeTrees([store.path(snapshot)]);
          const writable = { ...snapshot, labels: {} };
          overlay.makeFolders(writable);
          const diffId = await containerd.apply(layers[at], overlay.mounts(writable));
          if (chainId(at > 0 ? chainOf(snapshots[at - 1]) : undefined, diffId) !== chainOf(snapshot)) {
            await removeTrees([store.path(snapshot)]);
            throw new LazuliError("DIGEST_MISMATCH", `layer ${at + 1} does not have the diff id that the image gives`);
          }
          const whyUnpacked = "it shares its layers with an image that reads them another way";
          store.change(snapshot.name, { skipped: false, image: undefined, whyUnpacked });
        }
      });
    });
  }

  #source(claim: Claim) {
    const { images, secrets } = this.#parts;
    if (!claim.reference) throw new LazuliError("NOT_FOUND", "it was not pulled from a registry");
    const credentials = secrets.get(claim.namespace, claim.reference) ?? this.imageOf(claim, false)?.credentials;
    return [claim.reference, images.access(credentials)] as const;
  }

  async #settle(parent: string, claims: RecordedClaim[]): Promise<LazyImage | undefined> {
    const depth = this.below(parent).length;
    const isNydus = ({ lazy }: Claim) => lazy?.kind === "nydus" && lazy.depth === depth;
    const failures = new Set<string>();
    // Plain layers go first: once they are unpacked, nothing is in doubt and no registry is needed. Among Nydus images
    // the one that took the chain goes last, since the others cannot have planned to find it taken.
    const taken = this.#parts.images.get(this.#parts.store.get(parent).image)?.plan.identity;
    const rank = (claim: Claim) => (isNydus(claim) ? 1 + Number(claim.lazy?.identity === taken) : 0);
    for (const claim of claims.toSorted((a, b) => rank(a) - rank(b))) {
      try {
        if (isNydus(claim)) return await this.#verified(claim, depth);
        await this.unpack(parent, claim);
        return undefined;
      } catch (error) {
        failures.add(`${claim.name}: ${describeError(error)}`);
      }
    }
    throw new LazuliError("NOT_FOUND", `no image can supply the layers of ${parent} (${[...failures].join("; ")})`, {
      remedy: "Remove these images, and pull the one that you want again.",
    });
  }

  /** The image of `claim`, served from nothing but what its diff ids cover. */
  async #verified(claim: RecordedClaim, depth: number): Promise<LazyImage> {
    const { images, log } = this.#parts;
    const [reference, access] = this.#source(claim);
    const { bootstrapDiffId } = await import("./registry.js");
    const layers = claim.manifest.layers.slice(0, depth);
    const actual = layers.map(({ digest }) => digest);
    actual[depth - 1] = await bootstrapDiffId(reference, access, layers[depth - 1]);
    if (actual.some((diffId, at) => diffId !== claim.diffIds[at])) {
      throw new LazuliError("DIGEST_MISMATCH", "its layers do not have the diff ids that it gives");
    }
    log("warn", "images with different layers claim the same diff ids", { verified: claim.name });
    return images.ensure(claim.namespace, reference, barePlan(claim.manifest, depth), access.credentials);
  }
}
