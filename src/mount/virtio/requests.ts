// Carries FUSE requests from a guest's descriptor chains to the handler, and its answers back.
import { constants } from "node:os";
import { InHeader, OutHeader } from "../fuse/protocol.js";
import type { FuseHandler } from "../types.js";
import type { GuestMemory } from "./memory.js";
import type { Chain, Segment } from "./queue.js";

/** Above the largest request that a guest has reason to send, which is a 64 KiB attribute value. */
export const MAX_REQUEST_BYTES = 128 * 1024;
/** Requests that wait for the image. It counts those of a queue since reset, or resets would lift the bound. */
export const MAX_IN_FLIGHT = 1024;

/** Where the answers of one run of a queue go. */
export interface Outlet {
  /** Absent once the queue has stopped, after which neither its rings nor the guest's buffers may be touched. */
  memory: GuestMemory | undefined;
  complete(chain: Chain, written: number): void;
}

function totalLength(segments: readonly { length: number }[]): number {
  let total = 0;
  for (const { length } of segments) total += length;
  return total;
}

/** An answer of `errno` alone to the request or the answer that starts with `header`. */
function failure(header: Buffer, errno: number): Buffer[] {
  // Both kinds of header hold the request's id in the same place.
  return [OutHeader.encode({ ...OutHeader.read(header), len: OutHeader.size, error: -errno })];
}

/** Writes an answer, or an error if the guest left too little room for it. Returns the bytes written. */
function scatter(memory: GuestMemory, segments: Segment[], answer: Buffer[]): number {
  const room = totalLength(segments);
  if (room < OutHeader.size) return 0;
  const buffers = totalLength(answer) <= room ? answer : failure(answer[0], constants.errno.EINVAL);
  let index = 0;
  let filled = 0;
  for (const buffer of buffers) {
    for (let done = 0; done < buffer.length; ) {
      const { address, length } = segments[index];
      const count = Math.min(buffer.length - done, length - filled);
      memory.write(address + filled, buffer, done, count);
      done += count;
      filled += count;
      if (filled === length) {
        index++;
        filled = 0;
      }
    }
  }
  return totalLength(buffers);
}

/** The requests of one device, over all its queues. */
export class Requests {
  readonly #handler: FuseHandler;
  readonly #onRoom: () => void;
  readonly #request = Buffer.allocUnsafeSlow(MAX_REQUEST_BYTES);
  #inFlight = 0;

  /** `onRoom` is called when `full` stops being true, and must not call `serve` before it returns. */
  constructor(handler: FuseHandler, onRoom: () => void) {
    this.#handler = handler;
    this.#onRoom = onRoom;
  }

  get full(): boolean {
    return this.#inFlight >= MAX_IN_FLIGHT;
  }

  serve(memory: GuestMemory, chain: Chain, outlet: Outlet): void {
    const answer = (buffers: Buffer[]) => {
      if (outlet.memory) outlet.complete(chain, scatter(outlet.memory, chain.writable, buffers));
    };
    const request = this.#gather(memory, chain.readable);
    if (request.length < InHeader.size) {
      answer(request.length < OutHeader.size ? [] : failure(request, constants.errno.EINVAL));
    } else if (totalLength(chain.readable) > MAX_REQUEST_BYTES) {
      answer(failure(request, constants.errno.E2BIG));
    } else {
      let waiting = false;
      waiting = !this.#handler.handle(request, (buffers) => {
        answer(buffers);
        if (waiting && this.#inFlight-- === MAX_IN_FLIGHT) this.#onRoom();
      });
      if (waiting) this.#inFlight++;
    }
  }

  /** Copies the request out, so that the guest cannot change it between a check and its use. */
  #gather(memory: GuestMemory, segments: Segment[]): Buffer {
    let size = 0;
    for (const { address, length } of segments) {
      const count = Math.min(length, MAX_REQUEST_BYTES - size);
      memory.read(address, this.#request, size, count);
      size += count;
    }
    return this.#request.subarray(0, size);
  }
}
