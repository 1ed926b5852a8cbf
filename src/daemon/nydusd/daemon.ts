// A daemon's life, in nydusd's states: INIT, then READY after a takeover, RUNNING, and STOPPED.
import { LazuliError } from "../../errors.js";
import { type Log, type LogLevel, silent } from "../../log.js";
import type { Driver } from "../types.js";
import type { Api } from "./api.js";
import type { BootstrapSpec } from "./config.js";
import { Mounts, mountPath } from "./mounts.js";
import type { Transport } from "./transport.js";

export interface DaemonOptions {
  /** Mount below this folder, or serve a virtio-fs device on this socket. */
  target: { mountpoint: string; driver?: Driver | "auto" | undefined } | { socket: string };
  /** The image to mount at the start. `path` counts from the target's root. */
  image?: { spec: BootstrapSpec; path: string } | undefined;
  apiSocket?: string | undefined;
  id?: string | undefined;
  /** The socket of a supervisor that steers handovers through the API. */
  supervisor?: string | undefined;
  /** Mount nothing until the API says to take over and start. */
  upgrade?: boolean | undefined;
  log?: Log | undefined;
  /** Called when the API asks for another level. */
  onLogLevel?: ((level: LogLevel) => void) | undefined;
}

export type DaemonState = "INIT" | "READY" | "RUNNING" | "STOPPED";

export class Daemon {
  readonly options: DaemonOptions;
  readonly log: Log;
  /** Resolves once it has stopped, whoever asked. */
  readonly stopped: Promise<void>;
  #state: DaemonState = "INIT";
  #mounts: Mounts | undefined;
  #api: Api | undefined;
  #starting: Promise<void> | undefined;
  #stopping: Promise<void> | undefined;
  #onStopped = () => {};

  /** Serves the API and, unless it has to wait for a takeover, mounts. */
  static async launch(options: DaemonOptions): Promise<Daemon> {
    const { apiSocket, upgrade, supervisor } = options;
    if (upgrade && !apiSocket) throw new LazuliError("USAGE", "--upgrade needs --apisock");
    const daemon = new Daemon(options);
    if (apiSocket) daemon.#api = (await import("./api.js")).serveApi(apiSocket, daemon);
    // After a crash a supervisor expects INIT, though it does not say --upgrade.
    const waits = upgrade || (supervisor && daemon.#api?.wasStale && "mountpoint" in options.target);
    if (waits) return daemon;
    try {
      await daemon.#start();
    } catch (error) {
      daemon.#api?.close();
      throw error;
    }
    return daemon;
  }

  private constructor(options: DaemonOptions) {
    this.options = options;
    this.log = options.log ?? silent;
    this.stopped = new Promise((resolve) => {
      this.#onStopped = resolve;
    });
  }

  get state(): DaemonState {
    return this.#state;
  }

  get mounts(): Mounts {
    if (this.#state !== "RUNNING" || !this.#mounts)
      throw new LazuliError("UNAVAILABLE", `the daemon is ${this.#state}`);
    return this.#mounts;
  }

  /** Resolves once no start is under way. */
  async settled(): Promise<void> {
    await this.#starting?.catch(() => {});
  }

  async sendState(): Promise<void> {
    const { supervisor } = this.options;
    if (!supervisor) throw new LazuliError("USAGE", "the daemon was started without --supervisor");
    (await import("./supervisor.js")).sendToSupervisor(supervisor);
  }

  /** The mounts themselves change hands at `resume`, once the old daemon has let go. Reads go on meanwhile. */
  async takeOver(): Promise<void> {
    this.#expect("INIT", "take over");
    const { supervisor } = this.options;
    if (supervisor) await (await import("./supervisor.js")).receiveFromSupervisor(supervisor);
    this.#state = "READY";
  }

  async resume(): Promise<void> {
    this.#expect("READY", "start");
    await this.#start();
  }

  /** Stops, leaving its mounts served for the next daemon. A virtio-fs device ends with it. */
  exit(): Promise<void> {
    return this.#stop((mounts) => mounts.detach());
  }

  /** Unmounts everything and stops. */
  close(): Promise<void> {
    return this.#stop((mounts) => mounts.close());
  }

  #expect(state: DaemonState, verb: string): void {
    if (this.#state === state && !this.#starting) return;
    throw new LazuliError("USAGE", `the daemon cannot ${verb}: it is ${this.#starting ? "started" : this.#state}`);
  }

  #start(): Promise<void> {
    this.#starting = this.#mount().catch((error) => {
      this.#starting = undefined;
      throw error;
    });
    return this.#starting;
  }

  async #mount(): Promise<void> {
    const { image } = this.options;
    const first = image && mountPath(image.path);
    const transport = await this.#openTransport();
    // As with nydusd, unmounting the mount point ends the daemon.
    const mounts = new Mounts(transport, this.log, (path) => path === "/" && this.close());
    try {
      if (first) await mounts.mount(first, image.spec, { replace: true });
      transport.publish?.();
    } catch (error) {
      // What was taken over still has readers, which a mistake on our command line must not cost their files.
      await (transport.inherited.size > 0 ? mounts.detach() : mounts.close());
      throw error;
    }
    this.#mounts = mounts;
    this.#state = "RUNNING";
  }

  async #openTransport(): Promise<Transport> {
    const { target } = this.options;
    return "socket" in target
      ? (await import("./virtiofs.js")).virtiofsTransport(target.socket, this.log)
      : (await import("./host.js")).hostTransport(target.mountpoint, target.driver ?? "fuse", this.log);
  }

  #stop(release: (mounts: Mounts) => Promise<void>): Promise<void> {
    this.#stopping ??= (async () => {
      await this.settled();
      this.#state = "STOPPED";
      try {
        if (this.#mounts) await release(this.#mounts);
      } finally {
        this.#api?.close();
        this.#onStopped();
      }
    })();
    return this.#stopping;
  }
}
