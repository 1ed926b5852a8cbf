// Trying again: back-off for one request, and a gate that keeps all requests off a server that is down.
import { LazuliError } from "../../errors.js";
import { Transient } from "./failure.js";
import type { Lifetime } from "./lifetime.js";

/** Long enough that a minute's outage fails no read. */
export const DEFAULT_DEADLINE_MS = 120_000;

const FIRST_STALL_MS = 5000;
const MAX_RETRY_AFTER_MS = 60_000;
/** Failures in a row, with no success between, that shut a server's gate. */
const OUTAGE_FAILURES = 3;

/** From about 25 ms to about a second, so that a server's return is noticed within a second. */
const backOff = (failures: number) => Math.min(1000, 12.5 * 2 ** failures) * (0.5 + Math.random() / 2);

/** A server that is failing. While its gate is shut, one request at a time is let through to try it. */
class Gate {
  readonly #waiting: (() => void)[] = [];
  #failures = 0;
  #probes = 0;
  #nextProbe = 0;
  #heldUntil = 0;
  #timer: NodeJS.Timeout | undefined;
  lastFailure: Transient;

  constructor(failure: Transient) {
    this.lastFailure = failure;
  }

  get isOpen(): boolean {
    return this.#failures < OUTAGE_FAILURES && performance.now() >= this.#heldUntil;
  }

  failed(failure: Transient): void {
    this.lastFailure = failure;
    const now = performance.now();
    if (++this.#failures === OUTAGE_FAILURES) this.#nextProbe = now + backOff(1);
    this.#heldUntil = Math.max(this.#heldUntil, now + Math.min(failure.retryAfterMs, MAX_RETRY_AFTER_MS));
  }

  succeeded(): void {
    this.#failures = this.#probes = this.#nextProbe = 0;
    this.#admit();
  }

  /** Whether a request may go now. */
  tryEnter(): boolean {
    return this.isOpen || (this.#waiting.length === 0 && this.#takeProbe());
  }

  /** Calls `enter` at its turn, unless the returned function is called first. A request's first try goes ahead. */
  queue(enter: () => void, firstTry: boolean): () => void {
    this.#waiting.splice(firstTry ? 0 : this.#waiting.length, 0, enter);
    this.#admit();
    return () => {
      if (this.#waiting.includes(enter)) this.#waiting.splice(this.#waiting.indexOf(enter), 1);
    };
  }

  #untilProbe(): number {
    return Math.max(this.#nextProbe, this.#heldUntil) - performance.now();
  }

  #takeProbe(): boolean {
    if (this.#untilProbe() > 0) return false;
    this.#nextProbe = performance.now() + backOff(++this.#probes + 1);
    return true;
  }

  #admit(): void {
    clearTimeout(this.#timer);
    if (this.isOpen) for (const enter of this.#waiting.splice(0)) enter();
    else if (this.#waiting.length > 0 && this.#takeProbe()) this.#waiting.shift()?.();
    if (this.#waiting.length > 0) this.#timer = setTimeout(() => this.#admit(), this.#untilProbe() + 1).unref();
  }
}

/** By server. Only those that have failed since their last success have one. */
const gates = new Map<string, Gate>();

export interface RetryPolicy {
  /** Requests with the same `server` share a gate. */
  server: string;
  lifetime: Lifetime;
  /** How long to go on without progress. */
  deadlineMs: number;
  /** A shorter deadline, for as long as it gives one. */
  firstContactMs?: () => number | undefined;
  signal?: AbortSignal | undefined;
  /** Give up at the first failure. */
  background?: boolean | undefined;
}

export interface Attempt {
  /** Failures since the last progress. */
  failures: number;
  /** How long to bear with a silent server. It grows with each failure, for servers that are merely slow. */
  stallMs: number;
  /** Reports that the server gave something of use, which restarts the deadline. */
  progress(): void;
}

/** Runs `work` until it ends with anything but a `Transient` failure, or the deadline passes. */
export async function retry<T>(policy: RetryPolicy, work: (attempt: Attempt) => Promise<T>): Promise<T> {
  const { server, background, deadlineMs, firstContactMs } = policy;
  let since = performance.now();
  let failures = 0;
  const remaining = () => since + Math.min(deadlineMs, firstContactMs?.() ?? Infinity) - performance.now();
  const progress = () => {
    since = performance.now();
    failures = 0;
    const gate = gates.get(server);
    gate?.succeeded();
    if (gate?.isOpen) gates.delete(server);
  };
  const giveUp = (cause: Transient) => {
    const seconds = Math.round((performance.now() - since) / 1000);
    const message = seconds > 0 ? `${cause.message} (tried for ${seconds} s)` : cause.message;
    return new LazuliError(cause.code, message, { remedy: cause.remedy, cause });
  };

  for (;;) {
    const gate = gates.get(server);
    if (gate && !gate.tryEnter()) {
      const entered = !background && (await wait(policy, remaining(), (enter) => gate.queue(enter, failures === 0)));
      if (!entered) throw giveUp(gate.lastFailure);
    }
    const stallMs = Math.min(FIRST_STALL_MS * 2 ** Math.min(failures, 2), Math.max(100, deadlineMs / 3));
    try {
      const result = await work({ failures, stallMs, progress });
      progress();
      return result;
    } catch (error) {
      if (!(error instanceof Transient)) throw error;
      // Time spent waiting for our own reader or producer is not the server's fault.
      if (failures === 0) since = Math.max(since, performance.now() - stallMs);
      if (!gates.has(server)) gates.set(server, new Gate(error));
      gates.get(server)?.failed(error);
      if (background || remaining() <= Math.min(error.retryAfterMs, MAX_RETRY_AFTER_MS)) throw giveUp(error);
      await wait(policy, Math.min(backOff(++failures), remaining()));
    }
  }
}

/** Waits for `ms`, or for the event that `subscribe` offers; tells whether it was the event. */
async function wait({ lifetime, signal }: RetryPolicy, ms: number, subscribe?: (fire: () => void) => () => void) {
  lifetime.check(signal);
  const cleanUps: ((() => void) | undefined)[] = [];
  try {
    return await new Promise<boolean>((resolve, reject) => {
      const timer = setTimeout(resolve, Math.min(Math.max(0, ms), 2 ** 31 - 1), false);
      cleanUps.push(() => clearTimeout(timer), lifetime.watch(signal, reject));
      cleanUps.push(subscribe?.(() => resolve(true)));
    });
  } finally {
    for (const cleanUp of cleanUps) cleanUp?.();
  }
}
