// One image's range requests, and the reads that wait for them.
import { describeError } from "../../errors.js";
import { type ExtentTable, firstExtentOf } from "../../format/extents.js";
import type { Log } from "../../log.js";
import type { Device } from "../device.js";
import { ATTEMPTS, type Remote } from "./remote.js";
import { Shelf } from "./shelf.js";
import { Transfer } from "./transfer.js";

const MAX_BRIDGED_UNITS = 256;

export interface Purpose {
  /** Nobody waits for it. */
  background: boolean;
  /** What nobody waits for may never be read, so it goes on the shelf. */
  guessed: boolean;
  /** A run of fewer bytes is not worth a request. */
  least?: number;
}

interface Waiter {
  arrival: Promise<void>;
  resolve(): void;
  reject(error: unknown): void;
  attempts: number;
}

/** What fetching a unit costs, in bytes of the link. Decoding counts too, however few bytes it starts from. */
export function costOf({ units }: ExtentTable, unit: number): number {
  return Math.max(units.storedSize[unit], units.size[unit] / 16);
}

export class Requests {
  /** Whether a demand may bring more than was asked for. */
  generous = false;
  readonly shelf = new Shelf();
  readonly #remote: Remote;
  readonly #log: Log;
  readonly #onEnded: (failed: boolean) => void;
  readonly #waiters = new Map<Device, Map<number, Waiter>>();
  /** With the promise of whether each brings all its units. */
  readonly #transfers = new Map<Transfer, Promise<boolean>>();
  #sendQueued = false;

  constructor(remote: Remote, log: Log, onEnded: (failed: boolean) => void) {
    this.#remote = remote;
    this.#log = log;
    this.#onEnded = onEnded;
  }

  get count(): number {
    return this.#transfers.size;
  }

  /** Resolves when the units have been stored. */
  demand(device: Device, units: number[]): Promise<unknown> {
    const waiters = this.#waiters.get(device) ?? new Map<number, Waiter>();
    this.#waiters.set(device, waiters);
    const arrivals = units.map((unit) => {
      if (!waiters.has(unit)) {
        const waiter = { attempts: 0 } as Waiter;
        waiter.arrival = new Promise((resolve, reject) => Object.assign(waiter, { resolve, reject }));
        waiters.set(unit, waiter);
      }
      return waiters.get(unit)?.arrival;
    });
    this.#queueSend();
    return Promise.all(arrivals);
  }

  /** Demands of the same moment are sent together, so that neighbours merge. */
  #queueSend(): void {
    if (this.#sendQueued) return;
    this.#sendQueued = true;
    queueMicrotask(() => {
      this.#sendQueued = false;
      for (const [device, waiters] of this.#waiters) {
        const units = [...waiters.keys()].filter((unit) => !this.#arrivesSoon(device, unit));
        if (units.length > 0) this.#sendDemands(device, units, waiters);
      }
    });
  }

  #sendDemands(device: Device, units: number[], waiters: Map<number, Waiter>): void {
    const { table } = device;
    if (table) {
      const more = this.generous ? this.#following(device, table, units) : [];
      this.send(device, table, [...units, ...more], { background: false, guessed: this.generous });
      return;
    }
    // The table has been lost since the miss. Reading again brings it back.
    for (const waiter of waiters.values()) waiter.resolve();
    waiters.clear();
  }

  /** As many units after `units` as cost no more than asking for them later would. */
  #following(device: Device, table: ExtentTable, units: number[]): number[] {
    let left = this.#remote.link.requestCost;
    const more: number[] = [];
    for (let unit = units.reduce((a, b) => Math.max(a, b)) + 1; costOf(table, unit) <= left; unit++) {
      const extent = firstExtentOf(table, unit);
      const coming = this.shelf.has(device, unit) || this.carrying(device, unit);
      if (coming || device.store.seems(extent) || device.borrow(table, extent)) break;
      left -= costOf(table, unit);
      more.push(unit);
    }
    return more;
  }

  /** The outcome of a request under way that has yet to bring the unit. */
  carrying(device: Device, unit: number, accept?: (transfer: Transfer) => boolean): Promise<boolean> | undefined {
    for (const [transfer, outcome] of this.#transfers) {
      const carries = transfer.device === device && transfer.next <= unit && unit < transfer.end;
      if (carries && (!accept || accept(transfer))) return outcome;
    }
    return undefined;
  }

  /** Whether a request under way brings the unit about as soon as a new one would. */
  #arrivesSoon(device: Device, unit: number): boolean {
    const near = (transfer: Transfer) => transfer.bytesBefore(unit) <= 2 * this.#remote.link.capacity;
    return this.carrying(device, unit, (transfer) => !transfer.background || near(transfer)) !== undefined;
  }

  /** Requests `units` in runs, bridging gaps that cost less than a request does. Returns their outcomes. */
  send(device: Device, table: ExtentTable, units: number[], purpose: Purpose): Promise<boolean>[] {
    const { storedOffset, storedSize } = table.units;
    const endOf = (run: { end: number }) => storedOffset[run.end - 1] + storedSize[run.end - 1];
    const bridge = this.#remote.link.requestCost;
    const runs: { first: number; end: number }[] = [];
    for (const unit of units.sort((a, b) => a - b)) {
      const run = runs.at(-1);
      if (run && storedOffset[unit] - endOf(run) <= bridge && unit - run.end <= MAX_BRIDGED_UNITS) run.end = unit + 1;
      else runs.push({ first: unit, end: unit + 1 });
    }
    const worthwhile = runs.filter((run) => endOf(run) - storedOffset[run.first] >= (purpose.least ?? 0));
    return worthwhile.map((run) => this.#start(device, table, run, purpose));
  }

  #start(device: Device, table: ExtentTable, run: { first: number; end: number }, { background, guessed }: Purpose) {
    const transfer: Transfer = new Transfer(
      device,
      table,
      { ...run, background },
      {
        wants: (unit) => !guessed || (this.#waiters.get(device)?.has(unit) ?? false),
        setAside: (unit, stored) => {
          if (!device.store.seems(firstExtentOf(table, unit))) this.shelf.add(transfer, unit, stored);
        },
        landed: (units) => this.#landed(device, units),
      },
    );
    const outcome = transfer.run().then(
      () => this.#ended(transfer, transfer.damage),
      (error) => this.#ended(transfer, error),
    );
    this.#transfers.set(transfer, outcome);
    return outcome;
  }

  #landed(device: Device, units: number[]): void {
    const waiters = this.#waiters.get(device);
    if (!waiters?.size) return;
    for (const unit of units) {
      waiters.get(unit)?.resolve();
      waiters.delete(unit);
    }
  }

  #ended(transfer: Transfer, error: unknown): boolean {
    this.#transfers.delete(transfer);
    const closed = this.#remote.signal.aborted;
    if (error && !closed)
      this.#log(transfer.damage ? "warn" : "debug", "a fetch failed", { cause: describeError(error) });
    const waiters = this.#waiters.get(transfer.device);
    for (const [unit, waiter] of error && waiters ? waiters : []) {
      if (unit < transfer.first || unit >= transfer.end) continue;
      // The source has already retried a demand up to its deadline; what came damaged is worth fetching again.
      const wasDamaged = unit < transfer.next;
      if (!closed && (wasDamaged ? ++waiter.attempts < ATTEMPTS : transfer.background)) this.#queueSend();
      else {
        waiters?.delete(unit);
        waiter.reject(error);
      }
    }
    this.#onEnded(Boolean(error));
    return !error;
  }
}
