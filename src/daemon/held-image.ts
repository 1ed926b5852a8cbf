// One image in the holder: mounts it, and tells each new server about it.
import { closeSync } from "node:fs";
import { describeError, LazuliError } from "../errors.js";
import type { Log } from "../log.js";
import { isRoot, mountFuse, mountPrivateFuse } from "../mount/dev-fuse.js";
import { mountErofs } from "../mount/erofs.js";
import { claimMountPoint, mountAt, unmount } from "../mount/mount-point.js";
import type { Readahead } from "../mount/readahead.js";
import { closeSession, type Session } from "../mount/session.js";
import { warm } from "../mount/warm.js";
import type { AccessOptions } from "../oci/types.js";
import type { Held } from "./handover.js";
import type { ImageRecord } from "./messages.js";
import type { Supervisor } from "./supervisor.js";
import type { Driver, MountOptions, ServedImage } from "./types.js";

/** Mount points that this process is mounting on. */
const claimed = new Set<string>();

export class HeldImage implements ServedImage {
  readonly ended: Promise<void>;
  readonly #record: ImageRecord;
  readonly #server: Supervisor;
  readonly #log: Log;
  readonly #onGone: () => void;
  #session: Session | undefined;
  #mounting: Promise<void> | undefined;
  #closing: Promise<void> | undefined;
  #gone = false;
  #finish = () => {};

  constructor({ record, session }: Held, server: Supervisor, log: Log, onGone: () => void) {
    this.#record = record;
    this.#session = session;
    this.#server = server;
    this.#log = log;
    this.#onGone = onGone;
    this.ended = new Promise((resolve) => {
      this.#finish = resolve;
    });
    // An earlier holder died while it was mounting this.
    if (session && !record.mount) record.closed = true;
  }

  get pinned() {
    return this.#record.pinned;
  }

  get isOpen(): boolean {
    return !this.#record.closed && !this.#gone;
  }

  get mounted() {
    const { mount, driver } = this.#record;
    return mount && driver && this.isOpen ? { path: mount.path, driver } : undefined;
  }

  async mount(dir: string, options: MountOptions = {}): Promise<void> {
    if (!this.isOpen || this.#closing) throw new LazuliError("USAGE", "the image is closed");
    if (this.#mounting || this.#record.mount) throw new LazuliError("BUSY", "the image is mounted already");
    this.#mounting = this.#mount(dir, options).finally(() => {
      this.#mounting = undefined;
    });
    await this.#mounting;
  }

  async config() {
    return (await this.#server.call("config", { id: this.#record.id })) ?? undefined;
  }

  stats() {
    return this.#server.call("stats", { id: this.#record.id });
  }

  async setAccess(access: AccessOptions): Promise<void> {
    this.#record.pinned = await this.#server.call("setAccess", { id: this.#record.id, access });
  }

  close(): Promise<void> {
    this.#closing ??= this.#close().catch((error) => {
      this.#closing = undefined;
      throw error;
    });
    return this.#closing;
  }

  /** Has a new server open the image. */
  reopen(): void {
    this.#server.tell("reopen", { id: this.#record.id, spec: this.#record.pinned });
  }

  /** Has a new server go on with its session. */
  resume(): void {
    const { id, driver, mount, closed } = this.#record;
    if (this.#session && driver) this.#attach(driver, this.#session);
    if (mount) this.#server.tell("mounted", { id, mount });
    if (closed) this.#server.tell("release", { id });
  }

  /** Drops the descriptors, leaving the mount to the server. */
  letGo(): void {
    this.#gone = true;
    this.#dropSession();
    this.#onGone();
  }

  /** The server is done with the image. */
  forget(): void {
    this.letGo();
    this.#finish();
  }

  /** No server will have the image again. Dropping its session fails its reads, which would otherwise wait for ever. */
  async refuse(error: LazuliError): Promise<void> {
    const { mount } = this.#record;
    const report = (what: string) => (cause: unknown) => this.#log("error", what, { cause: describeError(cause) });
    report("an image is no longer served")(error);
    this.letGo();
    if (mount) await unmount(mount.path, mount.device).catch(report("unmounting failed"));
    this.#finish();
  }

  async #mount(dir: string, options: MountOptions): Promise<void> {
    const { driver = "auto", rootfs } = options;
    const path = await claimMountPoint(dir);
    if (claimed.has(path))
      throw new LazuliError("BUSY", `${dir} is being mounted`, { remedy: "Choose another folder." });
    claimed.add(path);
    try {
      let readahead: Readahead | undefined;
      let done = false;
      if (driver === "erofs" && !isRoot()) {
        throw new LazuliError("HOST", "the EROFS driver needs root", { remedy: "Use --driver fuse, or run as root." });
      }
      if (driver !== "fuse" && isRoot()) {
        try {
          readahead = await this.#mountErofs(path, options);
          done = true;
        } catch (error) {
          this.#dropSession();
          if (driver === "erofs") throw error;
          this.#log("info", "falling back to FUSE", { cause: describeError(error) });
        }
      }
      if (!done) this.#attach("fuse", await mountFuse(path, rootfs));
      this.#record.mount = { path, device: mountAt(path)?.device ?? "", readahead };
      this.#server.tell("mounted", { id: this.#record.id, mount: this.#record.mount });
    } finally {
      claimed.delete(path);
    }
  }

  async #mountErofs(path: string, { rootfs, loop }: MountOptions): Promise<Readahead | undefined> {
    const { session, root } = await mountPrivateFuse();
    try {
      this.#attach("erofs", session);
      const layout = await this.#server.call("layout", { id: this.#record.id });
      const readahead = await mountErofs(root, layout, path, { rootfs, loop }).catch((cause) => {
        const remedy = "Use --driver fuse; dmesg may say more.";
        throw new LazuliError("HOST", `the kernel did not mount EROFS: ${describeError(cause)}`, { remedy, cause });
      });
      if (layout.replay) warm(path, layout.replay, () => this.isOpen && !this.#closing);
      return readahead;
    } finally {
      closeSync(root);
    }
  }

  #attach(driver: Driver, session: Session): void {
    this.#record.driver = driver;
    this.#session = session;
    this.#server.tell("attach", { id: this.#record.id, driver }, [session.fuse, session.journal]);
  }

  #dropSession(): void {
    if (this.#session) closeSession(this.#session);
    this.#session = undefined;
  }

  async #close(): Promise<void> {
    await this.#mounting?.catch(() => {});
    const { id, mount } = this.#record;
    if (this.isOpen) {
      if (mount) await unmount(mount.path, mount.device);
      this.#record.closed = true;
      // If no server can answer now, the next one is told by `resume`.
      await this.#server.call("release", { id }).catch(() => {});
    }
    this.#finish();
  }
}
