// The lazy images of this node. Each has a file that says how to open it, and is open and mounted only while in use.
import { mkdirSync, readdirSync, readFileSync, rmdirSync, rmSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import type { MountHost, MountOptions, ServedImage } from "../daemon/types.js";
import { describeError, LazuliError } from "../errors.js";
import type { CacheOptions, ImageSpec, ImageStats } from "../image/types.js";
import type { Log } from "../log.js";
import { mountAt, unmount } from "../mount/mount-point.js";
import { sha256Hex } from "../native/digest.js";
import type { AccessOptions, Credentials, Descriptor } from "../oci/types.js";
import { repositoryOf } from "./inventory.js";
import { writeDurably } from "./journal.js";
import type { LazyPlan } from "./plan.js";
import { Queues } from "./queue.js";

export interface ImagesOptions extends CacheOptions, Pick<MountOptions, "driver">, Pick<ImageSpec, "fill"> {
  access?: AccessOptions | undefined;
}

interface Stored {
  namespace: string;
  reference: string;
  plan: LazyPlan;
  /** The pull secret. */
  credentials?: Credentials | undefined;
  /** Once it has been opened: what opens it again with the registry down. */
  pinned?: ImageSpec | undefined;
  /** As of its last closing. */
  stats?: ImageStats | undefined;
}

export interface LazyImage extends Stored {
  readonly id: string;
  served?: ServedImage | undefined;
  /** Calls in progress that rely on it. */
  holds: number;
  lastUsed: number;
}

/** Images share a mount only within a namespace and a repository, so that a secret opens nothing but its own. */
function imageId(namespace: string, reference: string, { identity }: LazyPlan): string {
  return sha256Hex(JSON.stringify([namespace, repositoryOf(reference), identity])).slice(0, 24);
}

export class Images {
  readonly #byId = new Map<string, LazyImage>();
  readonly #queues = new Queues();
  readonly #records: string;
  readonly #mounts: string;
  readonly #host: MountHost;
  readonly #options: ImagesOptions;
  readonly #log: Log;

  constructor(root: string, host: MountHost, options: ImagesOptions, log: Log) {
    [this.#records, this.#mounts] = ["images", "mounts"].map((name) => join(root, name));
    for (const folder of [this.#records, this.#mounts]) mkdirSync(folder, { recursive: true, mode: 0o700 });
    this.#host = host;
    this.#options = options;
    this.#log = log;
    for (const file of readdirSync(this.#records)) this.#load(file);
  }

  /** Takes over what the last snapshotter left mounted, and closes the rest. */
  async recover(): Promise<void> {
    for (const served of [...this.#host.images]) {
      const path = served.mounted?.path ?? "";
      const image = dirname(path) === this.#mounts && this.#byId.get(basename(path));
      if (image) this.#attach(image, served);
      else await served.close();
    }
    // If the serving process died with it, as when all of a unit's processes are killed, its mounts are dead.
    for (const id of readdirSync(this.#mounts).filter((name) => !this.get(name)?.served)) {
      const path = join(this.#mounts, id);
      const dead = mountAt(path);
      if (dead) await unmount(path, dead.device);
      rmdirSync(path);
    }
  }

  all(): LazyImage[] {
    return [...this.#byId.values()];
  }

  get(id: string | undefined): LazyImage | undefined {
    return this.#byId.get(id ?? "");
  }

  find(namespace: string, reference: string, plan: LazyPlan): LazyImage | undefined {
    return this.get(imageId(namespace, reference, plan));
  }

  /** The image that serves `plan` from the repository of `reference`. It is stored when first opened. */
  ensure(namespace: string, reference: string, plan: LazyPlan, credentials?: Credentials): LazyImage {
    const id = imageId(namespace, reference, plan);
    const image = this.get(id) ?? { id, namespace, reference, plan, credentials, holds: 0, lastUsed: Date.now() };
    this.#byId.set(id, image);
    return image;
  }

  access(credentials: Credentials | undefined): AccessOptions {
    return { ...this.#options.access, credentials };
  }

  /**
   * Replaces its pull secret, for the running containers too, if the new one can read its `layer`. That containerd
   * got the manifest proves nothing: it has logins and mirrors of its own, and a registry may guard only blobs.
   */
  async setCredentials(image: LazyImage, credentials: Credentials, layer: Descriptor): Promise<void> {
    const isCurrent = () => JSON.stringify(image.credentials) === JSON.stringify(credentials);
    try {
      const access = this.access(credentials);
      if (!isCurrent()) await (await import("./registry.js")).tryCredentials(image.reference, access, layer);
    } catch (error) {
      this.#log("warn", "ignored a pull secret", { image: image.reference, error: describeError(error) });
      return;
    }
    await this.#queues.run(image.id, async () => {
      if ((image.pinned && isCurrent()) || this.get(image.id) !== image) return;
      this.#save(image, { credentials });
      await image.served?.setAccess(this.access(credentials));
    });
  }

  /** Starts its start-up pack streaming. Rejects if it cannot be served. */
  open(image: LazyImage): Promise<unknown> {
    return this.#queues.run(image.id, () => this.#open(image));
  }

  /** Resolves to the folder that holds its tree. */
  mount(image: LazyImage): Promise<string> {
    return this.#queues.run(image.id, async () => {
      const path = join(this.#mounts, image.id);
      // An overlay keeps an image served after someone has unmounted it, but the next one would get an empty folder.
      if (image.served?.mounted && !mountAt(path)) await this.#close(image);
      const served = await this.#open(image);
      if (served.mounted) return path;
      mkdirSync(path, { recursive: true });
      await served.mount(path, { rootfs: true, driver: this.#options.driver });
      this.#log("info", "mounted", { image: image.reference, path });
      return path;
    });
  }

  async stats(image: LazyImage): Promise<ImageStats | undefined> {
    return (await image.served?.stats().catch(() => undefined)) ?? image.stats;
  }

  /** Lets the cache evict its files, unless `isNeeded` by the time that its turn comes. */
  close(image: LazyImage, isNeeded: () => boolean): Promise<void> {
    return this.#queues.run(image.id, async () => {
      if (isNeeded() || !image.served) return;
      image.stats = await this.stats(image);
      await this.#close(image);
      this.#save(image);
    });
  }

  /** Deletes it with its secret, unless `isNeeded` by the time that its turn comes. */
  remove(image: LazyImage, isNeeded: () => boolean): Promise<void> {
    return this.#queues.run(image.id, async () => {
      if (isNeeded() || this.get(image.id) !== image) return;
      this.#byId.delete(image.id);
      rmSync(this.#file(image), { force: true });
      await this.#close(image);
      this.#log("info", "removed", { image: image.reference });
    });
  }

  #file({ id }: LazyImage): string {
    return join(this.#records, `${id}.json`);
  }

  #load(file: string): void {
    const path = join(this.#records, file);
    try {
      if (!file.endsWith(".json")) throw new Error("it was not written to its end");
      const id = basename(file, ".json");
      this.#byId.set(id, { ...JSON.parse(readFileSync(path, "utf8")), id, holds: 0, lastUsed: Date.now() });
    } catch {
      // containerd's records give all but the secret again. The error is not logged, as it may quote the file.
      this.#log("warn", "dropped an unreadable image record", { path });
      rmSync(path, { force: true });
    }
  }

  /** `changes` take effect only once they are on disk, so that a failed call can be made again. */
  #save(image: LazyImage, changes: Partial<Stored> = {}): void {
    const { namespace, reference, plan, credentials, pinned, stats } = { ...image, ...changes };
    const stored: Stored = { namespace, reference, plan, credentials, pinned, stats };
    writeDurably(this.#file(image), JSON.stringify(stored));
    Object.assign(image, changes);
  }

  #attach(image: LazyImage, served: ServedImage): void {
    image.served = served;
    served.ended.then(() => {
      if (image.served === served) image.served = undefined;
    });
  }

  async #open(image: LazyImage): Promise<ServedImage> {
    if (this.get(image.id) !== image) {
      throw new LazuliError("NOT_FOUND", `${image.reference} was removed meanwhile`, { remedy: "Pull it again." });
    }
    image.lastUsed = Date.now();
    const served = image.served ?? (await this.#serve(image));
    if (!image.pinned) {
      // The secret is stored once, in `credentials`, where a rotation replaces it.
      this.#save(image, { pinned: { ...served.pinned, origin: { ...served.pinned.origin, access: undefined } } });
    }
    return served;
  }

  async #serve(image: LazyImage): Promise<ServedImage> {
    const { cacheDir, cacheLimit, fill } = this.#options;
    const access = this.access(image.credentials);
    const origin = image.pinned?.origin ?? (await this.#origin(image, access));
    const served = await this.#host.open({
      ...image.pinned,
      origin: { ...origin, access },
      cacheDir,
      cacheLimit,
      fill,
    });
    this.#attach(image, served);
    return served;
  }

  async #origin({ reference, plan }: LazyImage, access: AccessOptions): Promise<ImageSpec["origin"]> {
    if (plan.kind !== "referrer") return { reference, manifest: plan.manifest, manifestText: plan.manifestText };
    const { findLazyReferrer } = await import("./registry.js");
    const found = await findLazyReferrer(reference, access, plan.manifest);
    if (!found) throw new LazuliError("NOT_LAZY", "its layers are plain, and it has no lazy referrer");
    return { reference, manifest: found.descriptor.digest, manifestText: found.bytes.toString() };
  }

  async #close(image: LazyImage): Promise<void> {
    const { served } = image;
    image.served = undefined;
    await served?.close();
    try {
      rmdirSync(join(this.#mounts, image.id));
    } catch (error) {
      this.#log("debug", "kept a mount point", { image: image.reference, error: describeError(error) });
    }
  }
}
