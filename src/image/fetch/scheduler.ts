// Decides what to fetch next. A demand is sent at once. Wishes share what the link has to spare: only about as many
// bytes are asked for as it carries in a round trip, so no queue builds up that a demand would have to wait behind.
import { extentAt } from "../../format/extents.js";
import type { DeviceRange } from "../../format/rafs/view.js";
import type { Log } from "../../log.js";
import type { Device, DeviceEvents } from "../device.js";
import { SLICE_MS } from "../pacer.js";
import type { Remote } from "./remote.js";
import { costOf, Requests } from "./requests.js";

/** Another portion is asked for while no more than this many round trips' worth of bytes are on their way. */
const WINDOW = 1;
/** The same for bulk, whose larger requests cost less. */
const BULK_WINDOW = 3;
const MAX_WINDOW = 24 * 2 ** 20;
/** A start needs the tree at once, and nothing is known of the link by then. */
const TREE_WINDOW = 2 ** 20;
const MAX_REQUESTS = 12;
/** When nothing has been demanded for this long, every wish goes in bulk. */
const QUIET_MS = 200;
/** In units of a request's cost: how far the window stretches, the least portion, and the least guess worth asking for. */
const REQUEST = { slack: 1.5, portion: 3, leastGuess: 0.05 };
/** What avoiding one wait is worth: so many round trips of the link, but no more than can be taken in during one. */
const ALLOWANCE = { roundTrips: 3, bytesPerMs: 150_000 };
const SAVED_ALLOWANCES = 8;
const HEADER_BYTES = 1024;
const MAX_GUESSES = 512;
const PAUSE_AFTER_FAILURE_MS = 1000;

export interface Wish {
  ranges: Iterable<DeviceRange>;
  /** The highest goes first; of equals, the oldest. */
  rank: number;
  /**
   * What is "likely", or a "guess", is decoded only when it is read; a guess is also fetched only while there is credit
   * for it. "bulk" and the "tree" go in large requests.
   */
  kind?: "guess" | "likely" | "bulk" | "tree";
  /** Asked before each request: whether to give the rest up. */
  stop?: () => boolean;
}

interface Queued extends Omit<Wish, "ranges"> {
  ranges: Iterator<DeviceRange>;
  /** What is left of the current range. */
  rest?: DeviceRange | undefined;
  /** The outcomes of the requests that bring it. */
  outcomes: Set<Promise<boolean>>;
  resolve(whole: boolean | Promise<boolean>): void;
}

/** The units that one portion of a wish asks for. */
interface Portion {
  units: Map<Device, Set<number>>;
  /** Bytes that may still be spent. */
  left: number;
  /** Where the latest unit of each device ends. */
  ends: Map<Device, number>;
}

const isGuessed = ({ kind }: Queued) => kind === "guess" || kind === "likely";

export class Scheduler implements DeviceEvents {
  readonly requests: Requests;
  readonly #remote: Remote;
  readonly #devices: readonly Device[];
  /** Best last. */
  #wishes: Queued[] = [];
  #credit = 0;
  #lastDemand = performance.now();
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
    this.requests = new Requests(remote, log, (failed) => {
      if (failed) this.#pausedUntil = performance.now() + PAUSE_AFTER_FAILURE_MS * (0.5 + Math.random());
      this.#wake();
    });
    remote.link.listeners.add(this.#wake);
  }

  claim(device: Device, unit: number): boolean {
    return this.requests.shelf.take(device, unit);
  }

  demand(device: Device, units: number[]): Promise<unknown> {
    this.#lastDemand = performance.now();
    this.grant(this.#allowance);
    return this.requests.demand(device, units);
  }

  /** Fetches the ranges when the link has room. Resolves to whether all of them arrived; never rejects. */
  wish(wish: Wish): Promise<boolean> {
    return new Promise((resolve) => {
      this.#enqueue({ ...wish, ranges: wish.ranges[Symbol.iterator](), outcomes: new Set(), resolve });
    });
  }

  #enqueue(wish: Queued): void {
    this.#wishes.splice(this.#wishes.findLastIndex((other) => other.rank < wish.rank) + 1, 0, wish);
    const worst = this.#wishes.length > MAX_GUESSES && this.#wishes.find((other) => other.kind === "guess");
    if (worst) this.#finish(worst, false);
    if (this.#remote.signal.aborted) this.close();
    this.#wake();
  }

  /** Lets guesses fetch more. Each miss does, and each guess that comes true. */
  grant(bytes: number): void {
    this.#credit = Math.min(this.#credit + bytes, SAVED_ALLOWANCES * this.#allowance);
    this.#wake();
  }

  get #allowance(): number {
    const { capacity, delay } = this.#remote.link;
    return Math.min(ALLOWANCE.roundTrips * capacity, delay * ALLOWANCE.bytesPerMs);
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
    while (this.requests.count < MAX_REQUESTS) {
      if (performance.now() < this.#pausedUntil || performance.now() > deadline) {
        this.#wake();
        return;
      }
      const wish = this.#wishes.findLast(({ kind }) => kind !== "guess" || this.#credit > 0);
      if (!wish) return;
      const quiet = wish.kind !== "guess" && performance.now() - this.#lastDemand > QUIET_MS + 10 * link.delay;
      const paced = link.capacity * (wish.kind === "bulk" || quiet ? BULK_WINDOW : WINDOW);
      const window = Math.min(MAX_WINDOW, Math.max(paced, wish.kind === "tree" ? TREE_WINDOW : 0));
      if (link.outstanding > window + REQUEST.slack * link.requestCost) return;
      if (wish.stop?.()) this.#finish(wish, false);
      else this.#serve(wish, Math.max(window / 2, REQUEST.portion * link.requestCost), deadline);
    }
  }

  /** Requests about `budget` bytes of what `wish` lacks. */
  #serve(wish: Queued, budget: number, deadline: number): void {
    const portion: Portion = { units: new Map(), ends: new Map(), left: budget };
    try {
      while (portion.left > 0 && performance.now() < deadline) {
        wish.rest ??= wish.ranges.next().value;
        if (!wish.rest) this.#finish(wish, true);
        if (!wish.rest || !this.#choose(wish, wish.rest, portion)) break;
      }
    } catch {
      // Its ranges could not be listed: the tree is damaged or has left the cache. A demand will say so.
      this.#finish(wish, false);
    }
    if (wish.kind === "guess") this.#credit -= budget - portion.left;
    const least = wish.kind === "guess" ? this.#remote.link.requestCost * REQUEST.leastGuess : 0;
    const purpose = { background: true, guessed: isGuessed(wish), least };
    for (const [device, units] of portion.units) {
      const { table } = device;
      for (const outcome of table ? this.requests.send(device, table, [...units], purpose) : [])
        wish.outcomes.add(outcome);
    }
  }

  /** Adds some of `range` to `portion`, and leaves the rest in `wish`. Returns false if the wish has to wait. */
  #choose(wish: Queued, range: DeviceRange, portion: Portion): boolean {
    const device = this.#devices[range.device];
    const { table } = device;
    if (!table) {
      this.#afterTable(device, wish);
      return false;
    }
    const { deviceOffset, unit: unitOf } = table.extents;
    const { shelf } = this.requests;
    const units = portion.units.get(device) ?? new Set<number>();
    portion.units.set(device, units);
    const end = range.offset + range.length;
    let extent = extentAt(table, range.offset);
    for (let steps = 0; deviceOffset[extent] < end && portion.left > 0 && steps < 32; extent++, steps++) {
      const unit = unitOf[extent];
      if (device.store.seems(extent) || units.has(unit)) continue;
      if (isGuessed(wish) ? shelf.has(device, unit) : shelf.take(device, unit)) continue;
      const coming = this.requests.carrying(device, unit);
      if (coming) wish.outcomes.add(coming);
      if (coming || device.store.has(table, extent) || device.borrow(table, extent)) continue;
      units.add(unit);
      // The way to it is paid for with the bytes between, or with another request.
      const start = table.units.storedOffset[unit];
      const gap = Math.abs(start - (portion.ends.get(device) ?? Infinity));
      portion.left -= Math.min(gap, this.#remote.link.requestCost + HEADER_BYTES) + costOf(table, unit);
      portion.ends.set(device, start + table.units.storedSize[unit]);
    }
    const offset = deviceOffset[extent];
    wish.rest = offset < end ? { device: range.device, offset, length: end - offset } : undefined;
    return true;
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
    this.requests.shelf.clear();
  }
}
