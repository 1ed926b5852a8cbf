// Keeps a serving process running, and makes calls to it that survive its death.
import type { ChildProcess } from "node:child_process";
import { LazuliError } from "../errors.js";
import type { Log } from "../log.js";
import { duplicate } from "../native/syscalls.js";
import { Channel } from "./channel.js";
import { type Args, type Calls, type Notice, type Request, type Result, SERVER_FD } from "./messages.js";
import { spawnServer } from "./spawn.js";
import { MAX_CRASHES, Suspects } from "./suspects.js";

export interface Owner {
  log: Log;
  /** Brings a new server up to date, with `tell`. Its first message must carry no descriptors. */
  restore(): void;
  ended(id: number): void;
  /** Opening this image crashes servers, so the next one must not be told of it. */
  refused(id: number, error: LazuliError): void;
}

interface Waiting {
  request: Request;
  crashes: number;
  resolve(value: never): void;
  reject(error: Error): void;
}

/** A server that fails by itself sooner than this after its start is restarted ever more slowly. */
const STABLE_MS = 10_000;
const MAX_DELAY_MS = 5000;

export class Supervisor {
  readonly suspects = new Suspects();
  readonly #owner: Owner;
  readonly #waiting = new Map<number, Waiting>();
  #child: ChildProcess | undefined;
  #channel: Channel<Notice, Request> | undefined;
  #timer: NodeJS.Timeout | undefined;
  #calls = 0;
  #crashes = 0;
  #stopped = false;

  constructor(child: ChildProcess, owner: Owner) {
    this.#owner = owner;
    this.#adopt(child);
  }

  get pid(): number | undefined {
    return this.#child?.pid;
  }

  /** Sends what `restore` would send again, and ignores the answer. */
  tell<Op extends keyof Calls>(op: Op, args: Args<Op>, fds?: number[]): void {
    this.#channel?.send({ call: 0, op, args } as Request, fds);
  }

  call<Op extends keyof Calls>(op: Op, args: Args<Op>): Promise<Result<Op>> {
    return new Promise((resolve, reject) => {
      if (this.#stopped) throw closed();
      const request = { call: ++this.#calls, op, args } as Request;
      this.#waiting.set(request.call, { request, crashes: 0, resolve, reject });
      this.#channel?.send(request);
    });
  }

  /** Lets go of the server, which exits when it has no mounts. With `wait`, resolves only then. */
  async stop(wait: boolean): Promise<void> {
    const child = this.#child;
    this.#stopped = true;
    clearTimeout(this.#timer);
    this.#channel?.close();
    this.#child = this.#channel = undefined;
    this.#fail(() => true, closed());
    if (child && wait) await new Promise((resolve) => child.once("exit", resolve));
    else child?.unref();
  }

  #adopt(child: ChildProcess): void {
    const started = performance.now();
    const died = (status: number | null, signal: string | null) =>
      this.#died(signal ?? `status ${status}`, performance.now() - started);
    // Node's own socket cannot carry descriptors, and making a pair first would load native code ahead of the spawn.
    const socket = child.stdio?.[SERVER_FD] as unknown as { _handle?: { fd: number }; destroy(): void } | undefined;
    if (child.pid === undefined || child.exitCode !== null || child.signalCode !== null) {
      socket?.destroy();
      setImmediate(died, child.exitCode, child.signalCode);
      return;
    }
    this.#child = child.once("exit", died);
    if (!socket?._handle) return;
    this.#channel = new Channel(duplicate(socket._handle.fd), { message: (notice) => this.#take(notice), closed() {} });
    socket.destroy();
  }

  #take(notice: Notice): void {
    if ("log" in notice) this.#owner.log(notice.log[0], notice.log[1], notice.log[2] ?? undefined);
    else if ("opening" in notice) this.suspects.note(notice);
    else if ("ended" in notice) {
      this.suspects.clear(notice.ended);
      this.#owner.ended(notice.ended);
    } else {
      const { answer, value, error } = notice;
      const waiting = this.#waiting.get(answer);
      this.#waiting.delete(answer);
      if (error) waiting?.reject(new LazuliError(error.code, error.message, { remedy: error.remedy }));
      else waiting?.resolve(value as never);
    }
  }

  #died(cause: string, uptimeMs: number): void {
    this.#channel?.poll();
    this.#channel?.close();
    this.#child = this.#channel = undefined;
    if (this.#stopped) return;
    const crashed = cause !== "SIGKILL" && cause !== "SIGTERM";
    this.#crashes = crashed && uptimeMs < STABLE_MS ? this.#crashes + 1 : 0;
    const delayMs = this.#crashes < 2 ? 0 : Math.min(25 * 2 ** this.#crashes, MAX_DELAY_MS);
    this.#owner.log("warn", "the server ended, and is restarted", { cause, delayMs });
    if (!crashed) this.suspects.killed();
    else if (!this.suspects.crashed(cause, (id, error) => this.#refuse(id, error))) {
      const remedy = "Check the host with 'lazuli doctor'.";
      const error = new LazuliError("HOST", `the serving process keeps ending (${cause})`, { remedy });
      this.#fail((waiting) => ++waiting.crashes >= MAX_CRASHES, error);
    }
    // A timer also lets the answers that the dead server gave take effect first.
    this.#timer = setTimeout(() => this.#restart(), delayMs);
  }

  #refuse(id: number, error: LazuliError): void {
    this.#fail(({ request: { args } }) => "id" in args && args.id === id, error);
    this.#owner.refused(id, error);
  }

  #fail(isLost: (waiting: Waiting) => boolean, error: Error): void {
    for (const [call, waiting] of this.#waiting) {
      if (!isLost(waiting)) continue;
      this.#waiting.delete(call);
      waiting.reject(error);
    }
  }

  #restart(): void {
    try {
      this.#adopt(spawnServer());
    } catch (error) {
      this.#died(String(error), 0);
      return;
    }
    // Even with none: a server whose first message is `open` begins with that before it can say so.
    this.tell("suspect", { ids: this.suspects.ids });
    this.#owner.restore();
    for (const { request } of this.#waiting.values()) this.#channel?.send(request);
  }
}

const closed = () => new LazuliError("UNAVAILABLE", "the mount host is closed");
