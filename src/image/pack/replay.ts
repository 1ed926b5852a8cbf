// Judges whether the program is still following its recording.

/** How many of the latest reads count. */
const HORIZON = 48;
/** The rest of a pack is its margin, which a start rarely reads. */
const NEARLY_ALL = 0.8;
const QUIET_AFTER_ALL_MS = 1000;
/** A server may wait this long in the middle of its start, for a database, say. */
const QUIET_MS = 30_000;

export class Replay {
  /** Resolves when the start is over, or the program has strayed. */
  readonly ended: Promise<void>;
  active = true;
  readonly #pages: number;
  #resolve = () => {};
  #followed = 0;
  /** The share of recent reads that the pack could not answer. */
  #strays = 0;
  #timer: NodeJS.Timeout | undefined;

  /** `pages` is the size of the pack. */
  constructor(pages: number) {
    this.#pages = pages;
    this.ended = new Promise((resolve) => {
      this.#resolve = resolve;
    });
  }

  /** Notes a read of file data: of `pages` pages of the pack, or of none. */
  note(pages: number): void {
    this.#followed += pages;
    this.#strays += ((pages === 0 ? 1 : 0) - this.#strays) / HORIZON;
    if (this.#strays > 0.5) this.end();
    // A longer read is our own readahead, which does not show that a program has started.
    else if (pages <= 1 && !this.#timer) this.#watch(-1, 0);
  }

  #watch(seen: number, quietMs: number): void {
    const quiet = seen === this.#followed ? quietMs + QUIET_AFTER_ALL_MS : 0;
    const now = this.#followed;
    if (quiet >= (now >= NEARLY_ALL * this.#pages ? QUIET_AFTER_ALL_MS : QUIET_MS)) this.end();
    else this.#timer = setTimeout(() => this.#watch(now, quiet), QUIET_AFTER_ALL_MS).unref();
  }

  end(): void {
    this.active = false;
    clearTimeout(this.#timer);
    this.#resolve();
  }
}
