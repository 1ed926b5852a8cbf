// Decides what to fetch next. A demand is sent at once. Wishes share what the link has to spare: only about as many
// bytes are asked for as it carries in a round trip, so no queue builds up that a demand would have to wait behind.
import { describeError } from "../../errors.js";
import { type ExtentTable, extentAt } from "../../format/extents.js";
import type { DeviceRange } from "../../format/rafs/view.js";
import type { Log } from "../../log.js";
import type { Device, DeviceEvents } from "../device.js";
import { SLICE_MS } from "../pacer.js";
import { ATTEMPTS, type Remote } from "./remote.js";
import { Transfer } from "./transfer.js";

const T = (name: string, value: number) => Number(process.env[`T_${name}`] ?? value);
/** Bytes on their way, in units of the link's capacity. Above 1, so that the measured bandwidth can grow. */
const WINDOW = T("WINDOW", 1.5);
/** The same for bulk wishes, whose larger requests cost less. */
const BULK_WINDOW = T("BULK", 5);
const MAX_WINDOW = 32 * 2 ** 20;
/** A start needs the tree at once, and nothing is known of the link by then. */
const TREE_WINDOW = 2 ** 20;
const MAX_TRANSFERS = T("TRANSFERS", 12);
/** When nothing has been demanded for this long, every wish goes in bulk. */
const QUIET_MS = 200;
const MAX_GUESSES = 512;
const PAUSE_AFTER_FAILURE_MS = 1000;

export interface Wish {
  ranges: Iterable<DeviceRange>;
  /** The highest goes first; of equals, the oldest. */
  rank: number;
  /** A guess is fetched only while `grant` has left credit for it. Bulk goes in large requests. */
  kind?: "guess" | "bulk" | "tree";
  /** Asked before each request: whether to give the rest up. */
  stop?: () => boolean;
}

interface Queued {
  rank: number;
  kind: Wish["kind"];
  stop: Wish["stop"];
  ranges: Iterator<DeviceRange>;
  /** What is left of the current range. */
  rest: DeviceRange | undefined;
  /** The outcomes of the transfers that bring it. */
  outcomes: Set<Promise<boolean>>;
  resolve(whole: boolean | Promise<boolean>): void;
}

interface Waiter {
  arrival: Promise<void>;
  resolve(): void;
  reject(error: unknown): void;
  attempts: number;
}

export class Scheduler implements DeviceEvents {
  readonly #remote: Remote;
  readonly #devices: readonly Device[];
  readonly #log: Log;
  readonly #waiters = new Map<Device, Map<number, Waiter>>();
  readonly #transfers = new Map<Transfer, Promise<boolean>>();
  /** Best last. */
  #wishes: Queued[] = [];
  #credit = 0;
  #lastDemand = performance.now();
  #sendQueued = false;
  /** Set while the next look at the wishes is already arranged. */
  #waking = false;
  #pausedUntil = 0;
  readonly #wake = () => {
    if (this.#waking || this.#wishes.length === 0) return;
    this.#waking = true;
    const pause = this.#pausedUntil - performance.now();
    if (pause > 0) setTimeout(() => this.#serveWishes(), pause).unref();
    else setImmediate(() => this.#serveWishes());
  };

  constructor(remote: Remote, devices: readonly Device[], log: Log) {
    this.#remote = remote;
    this.#devices = devices;
    this.#log = log;
    remote.link.listeners.add(this.#wake);
  }

  get idle(): boolean {
    return this.#transfers.size === 0;
  }

  demand(device: Device, units: number[]): Promise<unknown> {
    const waiters = this.#waiters.get(device) ?? new Map<number, Waiter>();
    this.#waiters.set(device, waiters);
    this.#lastDemand = performance.now();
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
      this.#send(device, table, units, false);
      return;
    }
    // The table has been lost since the miss. Reading again brings it back.
    for (const waiter of waiters.values()) waiter.resolve();
    waiters.clear();
  }

  #carrying(device: Device, unit: number, accept?: (transfer: Transfer) => boolean): Transfer | undefined {
    for (const transfer of this.#transfers.keys()) {
      const carries = transfer.device === device && transfer.next <= unit && unit < transfer.end;
      if (carries && (!accept || accept(transfer))) return transfer;
    }
    return undefined;
  }

  /** Whether a request under way brings the unit about as soon as a new one would. */
  #arrivesSoon(device: Device, unit: number): boolean {
    const near = (transfer: Transfer) => transfer.bytesBefore(unit) <= 2 * this.#remote.link.capacity;
    return this.#carrying(device, unit, (transfer) => !transfer.background || near(transfer)) !== undefined;
  }

  /** Requests `units` in runs, bridging gaps that take less time to carry than a request takes to make. */
  #send(device: Device, table: ExtentTable, units: number[], background: boolean): Promise<boolean>[] {
    const { storedOffset, storedSize } = table.units;
    const bridge = Math.min(2 ** 18, this.#remote.link.bandwidth * T("BRIDGE", 1));
    const runs: { first: number; end: number; background: boolean }[] = [];
    for (const unit of units.sort((a, b) => a - b)) {
      const run = runs.at(-1);
      const gap = run ? storedOffset[unit] - storedOffset[run.end - 1] - storedSize[run.end - 1] : 0;
      if (run && gap <= bridge && unit - run.end <= 256) run.end = unit + 1;
      else runs.push({ first: unit, end: unit + 1, background });
    }
    return runs.map((run) => {
      const transfer = new Transfer(device, table, run, (landed) => this.#landed(device, landed));
      const outcome = transfer.run().then(
        () => this.#ended(transfer, transfer.damage),
        (error) => this.#ended(transfer, error),
      );
      this.#transfers.set(transfer, outcome);
      return outcome;
    });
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
    if (error && !closed) {
      this.#log(transfer.damage ? "warn" : "debug", "a fetch failed", { cause: describeError(error) });
      this.#pausedUntil = performance.now() + PAUSE_AFTER_FAILURE_MS * (0.5 + Math.random());
      this.#credit = 0;
    }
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
    this.#wake();
    return !error;
  }

  /** Fetches the ranges when the link has room. Resolves to whether all of them arrived; never rejects. */
  wish({ ranges, rank, kind, stop }: Wish): Promise<boolean> {
    return new Promise((resolve) => {
      this.#enqueue({
        rank,
        kind,
        stop,
        ranges: ranges[Symbol.iterator](),
        rest: undefined,
        outcomes: new Set(),
        resolve,
      });
    });
  }

  #enqueue(wish: Queued): void {
    this.#wishes.splice(this.#wishes.findLastIndex((other) => other.rank < wish.rank) + 1, 0, wish);
    const worst = this.#wishes.length > MAX_GUESSES && this.#wishes.find((other) => other.kind === "guess");
    if (worst) this.#finish(worst, false);
    if (this.#remote.signal.aborted) this.close();
    this.#wake();
  }

  /** Lets guesses use this many round trips' worth of the link, up to `most` in all. */
  grant(roundTrips: number, most: number): void {
    const { capacity } = this.#remote.link;
    this.#credit = Math.min(this.#credit + roundTrips * capacity, most * capacity);
    this.#wake();
  }

  #finish(wish: Queued, whole: boolean): void {
    this.#wishes = this.#wishes.filter((other) => other !== wish);
    // Its last requests are sent by the end of this turn.
    const outcome = async () => (await Promise.all(wish.outcomes)).every(Boolean);
    wish.resolve(whole && Promise.resolve().then(outcome));
  }

  #serveWishes(): void {
    this.#waking = false;
    const { link } = this.#remote;
    const deadline = performance.now() + SLICE_MS;
    while (this.#transfers.size < MAX_TRANSFERS) {
      if (performance.now() < this.#pausedUntil || performance.now() > deadline) {
        this.#wake();
        return;
      }
      const wish = this.#wishes.findLast(({ kind }) => kind !== "guess" || this.#credit > 0);
      const bulk = wish?.kind === "bulk" || performance.now() - this.#lastDemand > QUIET_MS + 10 * link.delay;
      const paced = link.capacity * (bulk ? BULK_WINDOW : WINDOW);
      const window = Math.min(MAX_WINDOW, wish?.kind === "tree" ? Math.max(paced, TREE_WINDOW) : paced);
      const portion = window / T("PORTIONS", 3);
      if (!wish || link.outstanding > window - portion) return;
      if (wish.stop?.()) this.#finish(wish, false);
      else this.#serve(wish, portion, deadline);
    }
  }

  /** Requests about `budget` bytes of what `wish` lacks. */
  #serve(wish: Queued, budget: number, deadline: number): void {
    const chosen = new Map<Device, Set<number>>();
    let left = budget;
    let runs = 0;
    let previous = -1;
    try {
      while (left > 0 && this.#transfers.size + runs < 2 * MAX_TRANSFERS && performance.now() < deadline) {
        wish.rest ??= wish.ranges.next().value;
        if (!wish.rest) {
          this.#finish(wish, true);
          break;
        }
        const { offset, length } = wish.rest;
        const device = this.#devices[wish.rest.device];
        const { table } = device;
        if (!table) {
          this.#afterTable(device, wish);
          break;
        }
        const { deviceOffset, size, unit: unitOf } = table.extents;
        const units = chosen.get(device) ?? new Set<number>();
        chosen.set(device, units);
        let extent = extentAt(table, offset);
        const inRange = () => extent < size.length && deviceOffset[extent] < offset + length;
        for (let steps = 0; inRange() && left > 0 && steps < 64; extent++, steps++) {
          const unit = unitOf[extent];
          if (device.store.seems(extent) || units.has(unit)) continue;
          const carrier = this.#carrying(device, unit);
          if (carrier) wish.outcomes.add(this.#transfers.get(carrier) as Promise<boolean>);
          else if (!device.store.has(table, extent) && !device.borrow(table, extent)) {
            units.add(unit);
            if (Math.abs(unit - previous) > 16) runs++;
            previous = unit;
            // Decoding costs too, however few bytes it starts from.
            left -= Math.max(table.units.storedSize[unit], table.units.size[unit] / 16);
          }
        }
        const from = deviceOffset[extent];
        wish.rest = inRange() ? { device: wish.rest.device, offset: from, length: offset + length - from } : undefined;
      }
    } catch {
      // Its ranges could not be listed: the tree is damaged or has left the cache. A demand will say so.
      this.#finish(wish, false);
    }
    if (wish.kind === "guess") this.#credit -= budget - left;
    for (const [device, units] of chosen) {
      const { table } = device;
      for (const outcome of table ? this.#send(device, table, [...units], true) : []) wish.outcomes.add(outcome);
    }
  }

  /** Sets `wish` aside until the table of `device` is there. */
  #afterTable(device: Device, wish: Queued): void {
    this.#wishes = this.#wishes.filter((other) => other !== wish);
    device.loadTable().then(
      () => this.#enqueue(wish),
      () => wish.resolve(false),
    );
  }

  /** Forgets the guesses that were not fetched. */
  rest(): void {
    for (const wish of this.#wishes) if (wish.kind === "guess") this.#finish(wish, false);
  }

  close(): void {
    this.#remote.link.listeners.delete(this.#wake);
    for (const wish of this.#wishes) this.#finish(wish, false);
  }
}
