// What is known of the way to one server. All images that come from it share the measurements, and the room.
import type { BlobSource, RangeOptions } from "../../oci/types.js";

const REQUEST_MS = 6;
const GIGABIT = 125_000;
const MIN_BURST = 96 * 1024;
const BURSTS = 7;
const MEMORY_MS = 10_000;

/** The best of the samples of the last ten to twenty seconds in which there were any. */
class Best {
  readonly #pick: (a: number, b: number) => number;
  readonly #initial: number;
  #earlier: number | undefined;
  #latest: number | undefined;
  #since = 0;

  constructor(pick: (a: number, b: number) => number, initial: number) {
    this.#pick = pick;
    this.#initial = initial;
  }

  add(sample: number, now: number): void {
    if (now - this.#since > MEMORY_MS) [this.#earlier, this.#latest, this.#since] = [this.#latest, sample, now];
    this.#latest = this.#pick(this.#latest ?? sample, sample);
  }

  get value(): number {
    const latest = this.#latest ?? this.#initial;
    return this.#pick(this.#earlier ?? latest, latest);
  }
}

const links = new Map<string, Link>();

export class Link {
  /** Bytes that were asked for and have not arrived. */
  outstanding = 0;
  /** Called when bytes arrive or a request ends, so that there may be room for more. */
  readonly listeners = new Set<() => void>();
  readonly #bandwidth = new Best(Math.max, 2000);
  readonly #delay = new Best(Math.min, 30);
  #delivered = 0;
  /** How fast bytes came during the latest long answers. */
  #bursts: number[] = [];
  #burstRate = 0;

  static to(source: BlobSource): Link {
    const server = source.name.replace(/^\w+:\/\//, "").split("/")[0];
    const link = links.get(server) ?? new Link();
    links.set(server, link);
    return link;
  }

  /** Bytes per millisecond. */
  get bandwidth(): number {
    return Math.max(this.#bandwidth.value, this.#burstRate);
  }

  /** Milliseconds from a request to its first byte. */
  get delay(): number {
    return this.#delay.value;
  }

  /** The bytes that the link could carry while a request is on its way: what one more round trip costs. */
  get capacity(): number {
    return Math.max(32 * 1024, this.bandwidth * this.delay);
  }

  /**
   * The bytes that cost as much as one more request does. A registry spends some milliseconds on each, which count for
   * less on a slower link, where requests are too far apart to queue.
   */
  get requestCost(): number {
    const bandwidth = Math.min(this.bandwidth, GIGABIT);
    return bandwidth * REQUEST_MS * Math.sqrt(bandwidth / GIGABIT);
  }

  /** `source.readRange`, measured. */
  async read(
    source: BlobSource,
    range: { blob: string; offset: number; length: number },
    onData: (bytes: Buffer) => void,
    options: RangeOptions,
  ): Promise<void> {
    const sent = performance.now();
    const deliveredBefore = this.#delivered;
    let left = range.length;
    let firstByte = { at: sent, delivered: 0 };
    this.outstanding += left;
    const receive = (bytes: Buffer) => {
      const now = performance.now();
      if (left === range.length) {
        this.#delay.add(now - sent, now);
        firstByte = { at: now, delivered: this.#delivered + bytes.length };
      }
      left -= bytes.length;
      this.outstanding -= bytes.length;
      this.#delivered += bytes.length;
      // Counting from the request, not from its first byte, is never fooled by bytes that queued up on this side.
      this.#bandwidth.add((this.#delivered - deliveredBefore) / Math.max(1, now - sent), now);
      if (left === 0) this.#noteBurst(this.#delivered - firstByte.delivered, now - firstByte.at);
      onData(bytes);
      if (left > 0) this.#notify();
    };
    try {
      await source.readRange(range.blob, range.offset, range.length, receive, options);
    } finally {
      this.outstanding -= left;
      this.#notify();
    }
  }

  /** A burst shows the bandwidth before the link has ever been kept busy, but one alone may be bytes that had queued. */
  #noteBurst(bytes: number, ms: number): void {
    if (bytes < MIN_BURST) return;
    this.#bursts = [...this.#bursts.slice(1 - BURSTS), bytes / Math.max(1, ms)];
    this.#burstRate = this.#bursts.toSorted((a, b) => a - b)[(this.#bursts.length - 1) >> 1];
  }

  #notify(): void {
    for (const listener of this.listeners) listener();
  }
}
