import { LazuliError } from "../../errors.js";

const { setMaxListeners } = process.getBuiltinModule("events");

/** The life of a source or target: its end stops whatever is under way. It costs less than `AbortSignal.any`. */
export class Lifetime {
  readonly #name: string;
  readonly #watchers = new Set<(reason: unknown) => void>();
  #reason: LazuliError | undefined;

  constructor(name: string) {
    this.#name = name;
  }

  get ended(): boolean {
    return this.#reason !== undefined;
  }

  /** Throws if this life has ended or `signal` has fired. */
  check(signal?: AbortSignal): void {
    if (this.#reason) throw this.#reason;
    signal?.throwIfAborted();
  }

  /** Calls `stop` when this life ends or `signal` fires, until the returned function is called. */
  watch(signal: AbortSignal | undefined, stop: (reason: unknown) => void): () => void {
    this.#watchers.add(stop);
    if (!signal) return () => this.#watchers.delete(stop);
    const abort = () => stop(signal.reason);
    setMaxListeners(0, signal);
    signal.addEventListener("abort", abort);
    return () => {
      this.#watchers.delete(stop);
      signal.removeEventListener("abort", abort);
    };
  }

  end(): void {
    if (this.#reason) return;
    this.#reason = new LazuliError("UNAVAILABLE", `${this.#name} was closed`);
    for (const stop of [...this.#watchers].reverse()) stop(this.#reason);
  }
}
