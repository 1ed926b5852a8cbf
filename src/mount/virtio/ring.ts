// One queue of the device through its life: set up, running, stopped, and running again.
import { closeSync } from "node:fs";
import { constants } from "node:os";
import { describeError } from "../../errors.js";
import type { Log } from "../../log.js";
import { tryRead, tryWrite, type Watch, watch } from "../../native/syscalls.js";
import type { GuestMemory } from "./memory.js";
import { Queue, type QueueLayout, type QueuePosition } from "./queue.js";
import type { Outlet, Requests } from "./requests.js";

/** Requests served in a row, before other queues and the network get their turn. */
const TURN = 32;

const ONE = Buffer.from([1, 0, 0, 0, 0, 0, 0, 0]);
const counter = Buffer.alloc(8);

/** The eventfds of a ring: the guest's doorbell, its interrupt, and the hypervisor's notice of a broken queue. */
export type Signal = "kick" | "call" | "error";

export class Ring {
  readonly layout: QueueLayout = { size: 0, descriptors: 0, available: 0, used: 0, eventIndex: false };
  /** The entry of the available ring that the next run starts at. */
  base = 0;
  enabled = false;
  readonly #requests: Requests;
  readonly #log: Log;
  readonly #fds: Partial<Record<Signal, number | undefined>> = {};
  #run: { queue: Queue; outlet: Outlet; kicks: Watch } | undefined;
  #stoppedAt: QueuePosition | undefined;
  #nextTurn: NodeJS.Immediate | undefined;

  constructor(requests: Requests, log: Log) {
    this.#requests = requests;
    this.#log = log;
  }

  get running(): boolean {
    return this.#run !== undefined;
  }

  /** Takes over `fd`, and closes the one that it replaces. A new "kick" stops the queue. */
  setSignal(signal: Signal, fd: number | undefined): void {
    if (signal === "kick") this.stop();
    const old = this.#fds[signal];
    if (old !== undefined) closeSync(old);
    this.#fds[signal] = fd;
    // An interrupt may have gone to the old one after the hypervisor stopped listening to it.
    if (signal === "call" && this.#run) this.#raise("call");
  }

  start(memory: GuestMemory): void {
    const { kick } = this.#fds;
    if (kick === undefined) return;
    this.#guarded(() => {
      const queue = new Queue(memory, this.layout, this.base, this.#stoppedAt);
      const outlet: Outlet = {
        memory,
        complete: (chain, written) => {
          queue.give(chain, written);
          if (queue.wantsInterrupt()) this.#raise("call");
        },
      };
      this.#run = { queue, outlet, kicks: watch(kick, () => this.#guarded(() => this.#kicked(kick))) };
      this.wake();
    });
  }

  /** Stops at once. Answers still to come are dropped, and their requests are served again if the guest resumes. */
  stop(): void {
    if (!this.#run) return;
    const { queue, outlet, kicks } = this.#run;
    this.#run = undefined;
    outlet.memory = undefined;
    kicks.close();
    this.#stoppedAt = queue.position;
    this.base = this.#stoppedAt.nextAvailable;
  }

  /** Looks for requests soon, with no kick. */
  wake(): void {
    this.#nextTurn ??= setImmediate(() => {
      this.#nextTurn = undefined;
      this.#guarded(() => this.#serve());
    });
  }

  close(): void {
    for (const signal of ["kick", "call", "error"] as const) this.setSignal(signal, undefined);
  }

  #kicked(fd: number): void {
    const count = tryRead(fd, counter);
    if (count <= 0 && count !== -constants.errno.EAGAIN) throw new Error("its doorbell cannot be read");
    this.#serve();
  }

  #serve(): void {
    for (let served = 0; served < TURN; served++) {
      const run = this.#run;
      if (!run?.outlet.memory || !this.enabled || this.#requests.full) return;
      const chain = run.queue.take();
      if (!chain) return;
      this.#requests.serve(run.outlet.memory, chain, run.outlet);
    }
    this.wake();
  }

  /** A defect stops this queue until the guest resets the device. */
  #guarded(step: () => void): void {
    try {
      step();
    } catch (error) {
      this.stop();
      this.#raise("error");
      this.#log("error", "a virtio-fs queue was stopped", { cause: describeError(error) });
    }
  }

  #raise(signal: Signal): void {
    const fd = this.#fds[signal];
    // If this fails, it is raised already or its reader is gone.
    if (fd !== undefined) tryWrite(fd, ONE);
  }
}
