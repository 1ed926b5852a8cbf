// One image in the serving process, from its opening to the end of its session.
import { setTimeout as sleep } from "node:timers/promises";
import { describeError } from "../errors.js";
import { readSuperblocks } from "../format/rafs/reader.js";
import { PAGE } from "../format/tree.js";
import { settle } from "../image/pending.js";
import { withAccess } from "../image/spec.js";
import type { Image, ImageDevice, ImageSpec } from "../image/types.js";
import type { Log } from "../log.js";
import type { DeviceLayout } from "../mount/erofs.js";
import { deviceFileSystem } from "../mount/fuse/devices.js";
import { fuseHandler } from "../mount/fuse/handler.js";
import { imageHandler } from "../mount/fuse/image.js";
import { restoreReadahead } from "../mount/readahead.js";
import { closeSession, type Session, serveSession } from "../mount/session.js";
import { isHungUp } from "../native/syscalls.js";
import type { AccessOptions } from "../oci/types.js";
import type { ImageRecord, MountRecord } from "./messages.js";
import type { Driver } from "./types.js";

type Reopen = (spec: ImageSpec) => Promise<Image>;

const MAX_RETRY_MS = 5000;

/** The chunk table at the end of a bootstrap is never fetched for a mount. */
async function treeBytes(bootstrap: ImageDevice): Promise<number> {
  const block = Buffer.allocUnsafe(PAGE);
  await settle(() => bootstrap.read(0, block));
  const { chunkTableOffset, chunkTableSize } = readSuperblocks(block).extended;
  return chunkTableSize > 0 ? Math.min(chunkTableOffset, bootstrap.size) : bootstrap.size;
}

export class Served {
  readonly record: ImageRecord;
  readonly ended: Promise<void>;
  session: Session | undefined;
  readonly #reopen: Reopen;
  readonly #log: Log;
  readonly #resumed: boolean;
  /** The latest attempt to open it. */
  #opening: Promise<Image>;
  #image: Image | undefined;
  #stopServing: (() => void) | undefined;
  #orphaned = false;
  #ending = false;
  #finish = () => {};

  /** Without `opening`, an earlier server had the image: it is opened again, and its reads wait until that works. */
  constructor(record: ImageRecord, opening: Promise<Image> | undefined, reopen: Reopen, log: Log) {
    this.record = record;
    this.#reopen = reopen;
    this.#log = log;
    this.#resumed = !opening;
    this.ended = new Promise((resolve) => {
      this.#finish = resolve;
    });
    this.#opening = opening ?? reopen(record.pinned);
    this.#open();
  }

  /** Fails as the latest attempt to open the image did. */
  image(): Promise<Image> {
    return this.#opening;
  }

  async layout(): Promise<DeviceLayout> {
    const image = await this.image();
    const sealed = image.sealedFiles().map((file) => file ?? null);
    return {
      sealed,
      localTreeBytes: sealed[0] ? await treeBytes(image.devices[0]) : 0,
      replay: image.replay ? image.replayReads : null,
    };
  }

  attach(driver: Driver, session: Session): undefined {
    this.#dropSession();
    this.record.driver = driver;
    this.session = session;
    if (this.#ending) this.#dropSession();
    else this.#serve();
  }

  mounted(mount: MountRecord): undefined {
    this.record.mount = mount;
    this.#restoreReadahead();
    this.#endIfOver();
  }

  async setAccess(access: AccessOptions): Promise<ImageSpec> {
    // The image may have failed to open for want of these very credentials.
    this.record.pinned = withAccess(this.record.pinned, access);
    const image = await this.image().catch(() => undefined);
    image?.setAccess(access);
    this.record.pinned = image?.pinned ?? this.record.pinned;
    return this.record.pinned;
  }

  async release(): Promise<void> {
    this.record.closed = true;
    this.#endIfOver();
    if (this.#ending) await this.ended;
  }

  /** The holder is gone, so no mount will follow. */
  orphan(): void {
    this.#orphaned = true;
    this.#endIfOver();
  }

  async #open(): Promise<void> {
    for (let delay = 100; !this.#image; delay = Math.min(2 * delay, MAX_RETRY_MS)) {
      try {
        this.#image = await this.#opening;
      } catch (error) {
        if (!this.#resumed) return this.#end();
        this.#log("warn", "cannot reopen an image yet, so its reads wait", { cause: describeError(error) });
        await sleep(delay);
        this.#endIfOver();
        if (this.#ending) return;
        this.#opening = this.#reopen(this.record.pinned);
      }
    }
    if (this.#ending) return this.#image.close().catch(() => {});
    this.record.pinned = this.#image.pinned;
    this.#serve();
    this.#restoreReadahead();
  }

  #serve(): void {
    const [image, session, log] = [this.#image, this.session, this.#log];
    if (!image || !session) return;
    const handler =
      this.record.driver === "erofs"
        ? fuseHandler(deviceFileSystem(image.devices), { log })
        : imageHandler(image, { log, resumed: this.#resumed });
    this.#stopServing = serveSession(session, handler, () => {
      this.#dropSession();
      this.#endIfOver();
    });
  }

  async #restoreReadahead(): Promise<void> {
    const readahead = this.record.mount?.readahead;
    if (!this.#image || !readahead) return;
    await this.#image.replay;
    if (!this.#ending) restoreReadahead(readahead);
  }

  #dropSession(): void {
    this.#stopServing?.();
    if (this.session) closeSession(this.session);
    this.session = this.#stopServing = undefined;
  }

  /** A session may also end because its mount failed, and the holder then tries another driver. */
  #endIfOver(): void {
    const live = this.session && !isHungUp(this.session.fuse);
    if (!live && (this.record.mount || this.record.closed || this.#orphaned)) this.#end();
  }

  async #end(): Promise<void> {
    if (this.#ending) return;
    this.#ending = true;
    this.#dropSession();
    // A loop device keeps its setting after the mount.
    if (this.record.mount?.readahead && this.#image?.replay) restoreReadahead(this.record.mount.readahead);
    await this.#image?.close().catch((error) => this.#log("warn", "closing failed", { cause: describeError(error) }));
    this.#finish();
  }
}
