// A split virtqueue, from the device's side (virtio 1.2, section 2.7).
//
// The guest can rewrite the rings while we read them. So each value is read once and then checked, and the indexes
// that we own are kept here and only ever written to the ring.
import { LazuliError } from "../../errors.js";
import { struct, u16, u32, u64 } from "../../native/struct.js";
import type { GuestMemory } from "./memory.js";

export const MAX_QUEUE_SIZE = 32768;
/** Descriptors in one request. Linux needs one for each of at most 256 pages, and a few for headers. */
export const MAX_CHAIN = 1024;

export const Descriptor = struct({ address: u64, length: u32, flags: u16, next: u16 });
export const DESCRIPTOR = { NEXT: 1, WRITE: 2, INDIRECT: 4 } as const;

// Both rings start with these 16-bit words, and end with the other side's event index.
const FLAGS = 0;
const INDEX = 1;
const ENTRIES = 2;
const NO_INTERRUPT = 1;

export interface QueueLayout {
  size: number;
  /** The addresses, in the hypervisor's process, of the descriptor table and the two rings. */
  descriptors: number;
  available: number;
  used: number;
  /** Whether notifications are suppressed by event indexes rather than by flags. */
  eventIndex: boolean;
}

/** A range that was inside guest memory when its descriptor was read. */
export interface Segment {
  address: number;
  length: number;
}

export interface Chain {
  head: number;
  readable: Segment[];
  writable: Segment[];
}

/** Where a queue stopped. */
export interface QueuePosition {
  nextAvailable: number;
  nextUsed: number;
  /** The heads of the chains that were taken and not given back. */
  unanswered: number[];
}

function malformed(defect: string): LazuliError {
  return new LazuliError("MALFORMED", defect);
}

export class Queue {
  readonly #memory: GuestMemory;
  readonly #size: number;
  readonly #eventIndex: boolean;
  readonly #descriptors: Buffer;
  readonly #available: Uint16Array;
  readonly #used: Uint16Array;
  readonly #usedEntries: Uint32Array;
  readonly #taken = new Set<number>();
  readonly #again: number[];
  #nextAvailable: number;
  #nextUsed: number;
  /** `#nextUsed` when the guest's wish for an interrupt was last looked at. */
  #announced: number;

  /**
   * Starts at entry `base` of the available ring. If the rings stand just as `earlier` left them, the guest was only
   * paused and still waits for those answers, so their chains are taken again. After a reset they do not match.
   */
  constructor(memory: GuestMemory, layout: QueueLayout, base: number, earlier?: QueuePosition) {
    const { size } = layout;
    if (size < 1 || size > MAX_QUEUE_SIZE || size & (size - 1)) throw malformed(`a queue cannot hold ${size} entries`);
    this.#memory = memory;
    this.#size = size;
    this.#eventIndex = layout.eventIndex;
    this.#descriptors = Buffer.from(memory.ring(layout.descriptors, size * Descriptor.size, 16));
    this.#available = new Uint16Array(memory.ring(layout.available, 6 + 2 * size, 2));
    this.#used = new Uint16Array(memory.ring(layout.used, 6 + 8 * size, 4));
    this.#usedEntries = new Uint32Array(this.#used.buffer, 4, 2 * size);
    this.#nextAvailable = base & 0xffff;
    this.#nextUsed = this.#announced = Atomics.load(this.#used, INDEX);
    const resumed = earlier?.nextAvailable === this.#nextAvailable && earlier.nextUsed === this.#nextUsed;
    this.#again = resumed ? [...earlier.unanswered] : [];
  }

  get position(): QueuePosition {
    const unanswered = [...this.#taken, ...this.#again];
    return { nextAvailable: this.#nextAvailable, nextUsed: this.#nextUsed, unanswered };
  }

  /** The next request. When there is none, the guest will send a kick for the next. Throws if the ring is malformed. */
  take(): Chain | undefined {
    const head = this.#again.pop() ?? this.#nextHead();
    if (head === undefined) return undefined;
    if (this.#taken.has(head)) throw malformed(`descriptor ${head} was offered again before its answer`);
    const chain = this.#readChain(head);
    this.#taken.add(head);
    return chain;
  }

  /** Gives a chain back, in any order, with the count of bytes written to it. */
  give({ head }: Chain, written: number): void {
    const slot = 2 * (this.#nextUsed & (this.#size - 1));
    this.#usedEntries[slot] = head;
    this.#usedEntries[slot + 1] = written;
    this.#taken.delete(head);
    this.#nextUsed = (this.#nextUsed + 1) & 0xffff;
    // Atomics order this after the answer's bytes, and before the load in `wantsInterrupt`.
    Atomics.store(this.#used, INDEX, this.#nextUsed);
  }

  /** Whether the guest asked to be told of a chain that was given back since the last call. */
  wantsInterrupt(): boolean {
    const given = (this.#nextUsed - this.#announced) & 0xffff;
    this.#announced = this.#nextUsed;
    if (given === 0) return false;
    if (!this.#eventIndex) return (Atomics.load(this.#available, FLAGS) & NO_INTERRUPT) === 0;
    const event = Atomics.load(this.#available, ENTRIES + this.#size);
    return ((this.#nextUsed - event - 1) & 0xffff) < given;
  }

  #nextHead(): number | undefined {
    let offered = this.#offered();
    if (offered === 0 && this.#eventIndex) {
      Atomics.store(this.#used, ENTRIES + 4 * this.#size, this.#nextAvailable);
      // A request that came just before that store brought no kick.
      offered = this.#offered();
    }
    if (offered === 0) return undefined;
    if (offered > this.#size) throw malformed(`${offered} requests were offered to a queue of ${this.#size}`);
    const head = Atomics.load(this.#available, ENTRIES + (this.#nextAvailable & (this.#size - 1)));
    this.#nextAvailable = (this.#nextAvailable + 1) & 0xffff;
    return head;
  }

  #offered(): number {
    return (Atomics.load(this.#available, INDEX) - this.#nextAvailable) & 0xffff;
  }

  #readChain(head: number): Chain {
    const chain: Chain = { head, readable: [], writable: [] };
    const { offsets } = Descriptor;
    let table = this.#descriptors;
    for (let index = head, count = 0; ; count++) {
      const at = index * Descriptor.size;
      if (at >= table.length) throw malformed(`descriptor ${index} lies outside its table`);
      if (count > MAX_CHAIN) throw malformed(`a chain loops, or has more than ${MAX_CHAIN} descriptors`);
      const address = u64.read(table, at + offsets.address);
      const length = u32.read(table, at + offsets.length);
      const flags = u16.read(table, at + offsets.flags);
      if (flags & DESCRIPTOR.INDIRECT) {
        if (table !== this.#descriptors) throw malformed("an indirect table names another");
        if (flags & DESCRIPTOR.NEXT) throw malformed("a chain goes on after its indirect table");
        table = this.#readTable(address, length);
        index = 0;
        continue;
      }
      this.#memory.check(address, length);
      if (flags & DESCRIPTOR.WRITE) chain.writable.push({ address, length });
      else if (chain.writable.length > 0) throw malformed("a readable descriptor follows a writable one");
      else chain.readable.push({ address, length });
      if (!(flags & DESCRIPTOR.NEXT)) return chain;
      index = u16.read(table, at + offsets.next);
    }
  }

  #readTable(address: number, length: number): Buffer {
    if (length % Descriptor.size !== 0 || length > MAX_CHAIN * Descriptor.size) {
      throw malformed(`an indirect table cannot be ${length} bytes long`);
    }
    const table = Buffer.allocUnsafe(length);
    this.#memory.read(address, table, 0, length);
    return table;
  }
}
