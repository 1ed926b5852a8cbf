// An open image: the one read path, from the start-up pack or from a device.
import { describeError, LazuliError } from "../errors.js";
import type { PackedRead } from "../format/pack.js";
import { readTree } from "../format/rafs/reader.js";
import type { Inode, TreeView } from "../format/rafs/view.js";
import { PAGE } from "../format/tree.js";
import type { Log } from "../log.js";
import { openBackend, openSource } from "../oci/open.js";
import type { AccessOptions, BlobSource, Document, ImageConfig } from "../oci/types.js";
import { Blocks } from "./blocks.js";
import type { Cache } from "./cache/cache.js";
import type { Entry } from "./cache/entry.js";
import { Seals } from "./cache/seal.js";
import { Device } from "./device.js";
import type { Remote } from "./fetch/remote.js";
import { Scheduler } from "./fetch/scheduler.js";
import type { Layout } from "./layout.js";
import type { Pack } from "./pack/pack.js";
import { Replay } from "./pack/replay.js";
import { Pending, settle } from "./pending.js";
import { withAccess } from "./spec.js";
import type { Image, ImageDevice, ImageSpec, ImageStats } from "./types.js";
import { Upkeep } from "./upkeep.js";
import { Waits } from "./waits.js";

export interface ImageParts {
  /** Already pinned. */
  spec: ImageSpec;
  /** For messages and listings. */
  name: string;
  manifest: Document | undefined;
  cache: Cache;
  /** The image's own item of the cache. Its data is the bootstrap. */
  entry: Entry;
  remote: Remote;
  layout: Layout;
  pack: Pack | undefined;
  log: Log;
  readConfig(): Promise<ImageConfig | undefined>;
}

/** Opens what holds the blobs of `spec`. */
function connect({ origin }: ImageSpec): Promise<BlobSource> {
  return "reference" in origin ? openSource(origin.reference, origin.access) : openBackend(origin.backend);
}

export class LazyImage implements Image {
  pinned: ImageSpec;
  readonly manifest: Document | undefined;
  readonly devices: ImageDevice[];
  /** Set by `prepare`. */
  tree!: TreeView;
  readonly #parts: ImageParts;
  readonly #devices: Device[] = [];
  readonly #scheduler: Scheduler;
  readonly #blocks: Blocks;
  readonly #upkeep: Upkeep;
  readonly #replay: Replay | undefined;
  readonly #waits = new Waits();
  #closing: Promise<void> | undefined;
  #reads = 0;
  #readBytes = 0;

  constructor(parts: ImageParts) {
    const { spec, manifest, cache, entry, remote, layout, pack, log } = parts;
    this.#parts = parts;
    this.pinned = spec;
    this.manifest = manifest;
    this.#scheduler = new Scheduler(remote, this.#devices, log);
    const seals = new Seals(entry);
    for (const origin of layout.origins) {
      this.#devices.push(new Device(origin, cache, this.#scheduler, seals.holds(origin.entry)));
    }
    this.devices = layout.origins.map(({ size }, index) => ({
      size,
      read: (offset, into) => this.#read(index, offset, into),
    }));
    this.#blocks = new Blocks(layout.treeSize, this.devices[0].read);
    if (pack?.size && !this.#devices.every(({ sealed }) => sealed)) this.#replay = new Replay(pack.size);
    this.#upkeep = new Upkeep({
      ...parts,
      devices: this.#devices,
      scheduler: this.#scheduler,
      seals,
      replay: this.#replay,
      onRest: () => this.#blocks.clear(),
    });
  }

  /** Waits for the superblock. If `serving`, it starts what a mount wants in the background. */
  async prepare(serving: boolean): Promise<void> {
    const started = serving ? this.#upkeep.start() : this.#upkeep.introduce();
    [this.tree] = await Promise.all([settle(() => readTree(this.#blocks.source)), started]);
  }

  #read(index: number, offset: number, into: Buffer): void {
    const device = this.#devices[index];
    if (this.#upkeep.failure) throw this.#upkeep.failure;
    if (!(offset >= 0 && offset + into.length <= device?.origin.size)) {
      throw new LazuliError("MALFORMED", `bootstrap: byte ${offset + into.length} of device ${index} does not exist`);
    }
    this.#upkeep.noteActivity();
    try {
      const packed = device.sealed ? this.#readDevice(index, offset, into) : this.#readPacked(index, offset, into);
      if (index > 0 && this.#replay?.active) this.#replay.note(packed);
    } catch (thrown) {
      if (thrown instanceof Pending) this.#waits.add(index, offset, thrown.ready);
      throw thrown;
    }
    this.#reads++;
    this.#readBytes += into.length;
  }

  /** Takes the pages at both ends from the pack, as far as it has them, and returns their count. */
  #readPacked(index: number, offset: number, into: Buffer): number {
    const { pack, layout } = this.#parts;
    // A translated bootstrap was validated as it is, so no pack may stand in for it.
    if (!pack || (index === 0 && layout.translated)) return this.#readDevice(index, offset, into);
    const take = (from: number, to: number) => {
      try {
        return pack.read(index, from, into.subarray(from - offset, to - offset));
      } catch (thrown) {
        // Another image, or an earlier mount, may have brought what the pack has yet to.
        if (thrown instanceof Pending && this.#devices[index].seemsLocal(from, to - from)) return false;
        throw thrown;
      }
    };
    let [start, end] = [offset, offset + into.length];
    let pages = 0;
    for (; start < end; pages++) {
      const next = Math.min(end, start - (start % PAGE) + PAGE);
      if (!take(start, next)) break;
      start = next;
    }
    for (; start < end; pages++) {
      const previous = Math.max(start, end - 1 - ((end - 1) % PAGE));
      if (!take(previous, end)) break;
      end = previous;
    }
    if (start < end) this.#readDevice(index, start, into.subarray(start - offset, end - offset));
    return pages;
  }

  #readDevice(index: number, offset: number, into: Buffer): 0 {
    const device = this.#devices[index];
    if (index > 0 && device.readSealed(offset, into)) return 0;
    try {
      device.read(offset, into);
    } finally {
      if (index > 0 && device.noteRead(offset, into.length)) this.#upkeep.noteFirstUse(index, offset, into.length);
    }
    return 0;
  }

  readFile(file: Inode, offset: number, into: Buffer): number {
    let filled = 0;
    let arrivals: Promise<unknown>[] | undefined;
    for (const range of this.tree.ranges(file, offset, into.length)) {
      try {
        this.#read(range.device, range.offset, into.subarray(filled, filled + range.length));
      } catch (thrown) {
        if (!(thrown instanceof Pending)) throw thrown;
        arrivals ??= [];
        arrivals.push(thrown.ready);
      }
      filled += range.length;
    }
    if (arrivals) throw new Pending(Promise.all(arrivals));
    return filled;
  }

  get replay(): Promise<void> | undefined {
    return this.#replay?.active ? this.#replay.ended : undefined;
  }

  get replayReads(): PackedRead[] {
    return this.#parts.pack?.reads ?? [];
  }

  straddlesPack(file: Inode, offset: number, length: number): boolean {
    const { pack } = this.#parts;
    if (!pack || !this.#replay?.active) return false;
    let packed = false;
    let remote = false;
    for (const range of this.tree.ranges(file, offset, length)) {
      for (let page = Math.floor(range.offset / PAGE); page * PAGE < range.offset + range.length; page++) {
        if (pack.lists(range.device, page)) packed = true;
        else remote ||= !this.#devices[range.device]?.seemsLocal(page * PAGE, PAGE);
      }
    }
    return packed && remote;
  }

  sealedFiles(): (string | undefined)[] {
    return this.#devices.map(({ sealed, origin }) => (sealed ? `${origin.entry.stem}.data` : undefined));
  }

  config(): Promise<ImageConfig | undefined> {
    return this.#parts.readConfig();
  }

  setAccess(access: AccessOptions): void {
    const { remote, cache, log } = this.#parts;
    this.pinned = withAccess(this.pinned, access);
    const adopt = async (source: BlobSource) => {
      if (this.pinned.scope === undefined && (await source.scope()) !== "public") {
        cache.stopStoring();
        log("warn", "mounted without credentials, so what these fetch is not cached until it is mounted again");
      }
      remote.replace(source);
    };
    connect(this.pinned)
      .then(adopt)
      .catch((error) => log("error", "the new credentials cannot be used", { cause: describeError(error) }));
  }

  async stats(): Promise<ImageStats> {
    const blobs = this.#devices.slice(1);
    const totalBytes = blobs.reduce((sum, { origin }) => sum + origin.size, 0);
    const cached = blobs.reduce((sum, device) => sum + device.localBytes, this.#parts.pack?.localBytes ?? 0);
    return {
      ...this.#parts.remote.counts,
      waitedMs: this.#waits.totalMs,
      reads: this.#reads,
      misses: this.#waits.count,
      readBytes: this.#readBytes,
      localBytes: Math.min(cached, totalBytes),
      totalBytes,
      slowest: await this.#waits.slowest(() => this.#upkeep.filesSoon()),
    };
  }

  close(): Promise<void> {
    this.#closing ??= this.#close();
    return this.#closing;
  }

  async #close(): Promise<void> {
    const { remote, pack, cache } = this.#parts;
    remote.close();
    this.#replay?.end();
    this.#scheduler.close();
    await this.#upkeep.close();
    for (const held of [...this.#devices, pack, cache]) held?.close();
  }
}
