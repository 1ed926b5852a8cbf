/** What holding one more buffer costs beside its bytes. */
const OVERHEAD = 512;

/** Buffers that the images of a process hold within one limit. The oldest have to go first. */
export class MemoryBudget {
  readonly #limit: number;
  readonly #drops = new Map<Buffer, () => void>();
  #size = 0;

  constructor(limit: number) {
    this.#limit = limit;
  }

  /** `drop` is called when `bytes` have to go, and must `remove` them. Adding them again makes them the latest. */
  add(bytes: Buffer, drop: () => void): void {
    this.remove(bytes);
    this.#drops.set(bytes, drop);
    this.#size += bytes.length + OVERHEAD;
    for (const oldest of this.#drops.values()) {
      if (this.#size <= this.#limit) break;
      oldest();
    }
  }

  remove(bytes: Buffer): void {
    if (this.#drops.delete(bytes)) this.#size -= bytes.length + OVERHEAD;
  }
}
