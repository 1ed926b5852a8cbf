// Finds the image whose opening crashes the server. Each one that was being opened at a crash is a suspect, and later
// servers open suspects one at a time, so that an image which was merely opened beside the culprit is cleared.
import { LazuliError } from "../errors.js";
import type { ImageSpec } from "../image/types.js";
import type { OpeningNotice } from "./messages.js";

/** An image is refused, and a call fails, when so many servers have crashed on it. */
export const MAX_CRASHES = 3;
/** Clients try again, and must not cost other images more crashes each time. */
const REFUSED_MINUTES = 10;

export function nameOf({ origin }: ImageSpec): string {
  if (!("reference" in origin)) return origin.bootstrap;
  return origin.manifest ? `${origin.reference} (${origin.manifest})` : origin.reference;
}

export class Suspects {
  /** The names of what the present server is opening, by id. */
  readonly #opening = new Map<number, string>();
  readonly #crashes = new Map<number, number>();
  readonly #refusals = new Map<string, LazuliError>();

  get ids(): number[] {
    return [...this.#crashes.keys()];
  }

  note({ opening: id, name, state }: OpeningNotice): void {
    if (state === "begun") this.#opening.set(id, name);
    else if (state === "failed") this.#opening.delete(id);
    else this.clear(id);
  }

  clear(id: number): void {
    this.#opening.delete(id);
    this.#crashes.delete(id);
  }

  /** The server was killed from outside, which says nothing of its images. */
  killed(): void {
    this.#opening.clear();
  }

  /** The server ended by itself. Returns whether an image may be the cause. */
  crashed(cause: string, refuse: (id: number, error: LazuliError) => void): boolean {
    const blamed = [...this.#opening];
    this.#opening.clear();
    for (const [id, name] of blamed) {
      const crashes = (this.#crashes.get(id) ?? 0) + 1;
      this.#crashes.set(id, crashes);
      if (crashes < MAX_CRASHES) continue;
      const problem = `${name} is refused, as the serving process crashed ${crashes} times while opening it (${cause})`;
      const error = new LazuliError("LIMIT", problem, {
        remedy: `Its metadata may not fit in memory: see 'lazuli check'. It is tried again after ${REFUSED_MINUTES} minutes.`,
      });
      this.clear(id);
      this.#refusals.set(name, error);
      setTimeout(() => this.#refusals.delete(name), REFUSED_MINUTES * 60_000).unref();
      refuse(id, error);
    }
    return blamed.length > 0;
  }

  throwIfRefused(spec: ImageSpec): void {
    const refusal = this.#refusals.get(nameOf(spec));
    if (refusal) throw refusal;
  }
}
