// The requests that a server has taken from the kernel and not yet answered, in memory that outlives the server.
//
// The kernel's `read` lands straight in the inbox, so at no instant is a request known only to a process that may be
// killed. One that has to wait moves to a slot. A request's first word is its length, and 0 there marks a free place.
// The next server answers whatever it finds: the kernel refuses a second answer, and never reuses a request's number.
import { ftruncateSync } from "node:fs";
import { type Mapping, makeResident, mapShared, memoryFile } from "../native/syscalls.js";
import { MAX_WAITING_REQUEST } from "./fuse/protocol.js";

// This layout passes from one version to the next: see `HANDOVER_VERSION`.
/** The least that the kernel accepts for a read. */
const INBOX_SIZE = 8192;
/** Here is the count of slots that were ever used. */
const USED_AT = INBOX_SIZE;
const SLOTS_AT = USED_AT + 8;
const SLOT_SIZE = 320;
const SLOTS = 8192;
const SIZE = SLOTS_AT + SLOTS * SLOT_SIZE;

/** An empty journal. It takes memory only as it is used. */
export function createJournal(): number {
  const fd = memoryFile("lazuli-journal");
  ftruncateSync(fd, SIZE);
  return fd;
}

export class Journal {
  readonly inbox: Buffer;
  readonly #mapping: Mapping;
  readonly #bytes: Buffer;
  /** Lengths and counts change in one write, which a kill cannot tear. */
  readonly #words: Uint32Array;
  readonly #free: number[] = [];

  constructor(fd: number) {
    this.#mapping = mapShared(fd, SIZE);
    this.#bytes = this.#mapping.view(0, SIZE);
    this.#words = new Uint32Array(this.#bytes.buffer);
    this.inbox = this.#bytes.subarray(0, INBOX_SIZE);
    // Once SIGKILL is pending, a copy that faults fails, and the kernel then fails the request.
    makeResident(this.inbox);
  }

  get #used(): number {
    return this.#words[USED_AT / 4];
  }

  get full(): boolean {
    return this.#free.length === 0 && this.#used === SLOTS;
  }

  /** The requests that an earlier server left in slots. Call it once, first. */
  recover(): { slot: number; request: Buffer }[] {
    const left = [];
    for (let slot = 0; slot < this.#used; slot++) {
      const at = SLOTS_AT + slot * SLOT_SIZE;
      const length = this.#words[at / 4];
      if (length === 0) this.#free.push(slot);
      else left.push({ slot, request: this.#bytes.subarray(at, at + length) });
    }
    return left;
  }

  /** The length of the request in the inbox, or 0. */
  get received(): number {
    return this.#words[0];
  }

  clearInbox(): void {
    this.#words[0] = 0;
  }

  /** Copies the inbox to a slot, and returns that. */
  park(): number {
    const slot = this.#free.pop() ?? this.#used;
    const at = SLOTS_AT + slot * SLOT_SIZE;
    const length = Math.min(this.received, MAX_WAITING_REQUEST);
    if (slot === this.#used) this.#words[USED_AT / 4]++;
    this.inbox.copy(this.#bytes, at + 4, 4, length);
    this.#words[at / 4] = length;
    return slot;
  }

  release(slot: number): void {
    this.#words[(SLOTS_AT + slot * SLOT_SIZE) / 4] = 0;
    this.#free.push(slot);
  }

  close(): void {
    this.#mapping.unmap();
  }
}
