// A vhost-user-fs device: what one hypervisor sets up, message by message.
import { readlinkSync } from "node:fs";
import { LazuliError } from "../../errors.js";
import type { Log } from "../../log.js";
import type { Struct } from "../../native/struct.js";
import type { FuseHandler } from "../types.js";
import { GuestMemory } from "./memory.js";
import {
  Bits,
  FEATURE,
  MAX_QUEUES,
  MemoryRegion,
  MemoryTable,
  PROTOCOL_FEATURE,
  REQUEST,
  RingAddresses,
  RingState,
  Value,
} from "./messages.js";
import { Requests } from "./requests.js";
import { Ring, type Signal } from "./ring.js";

function read<T>(layout: Struct<T>, payload: Buffer, at = 0): T {
  if (payload.length < at + layout.size) throw new LazuliError("MALFORMED", "a vhost-user message is too short");
  return layout.read(payload, at);
}

/** Every queue is served alike, the high-priority one too: a request that waits holds up no other. */
export class Device {
  readonly #rings = new Map<number, Ring>();
  readonly #requests: Requests;
  readonly #log: Log;
  #memory: GuestMemory | undefined;
  #features = 0;

  constructor(handler: FuseHandler, log: Log) {
    this.#log = log;
    this.#requests = new Requests(handler, () => {
      for (const ring of this.#rings.values()) ring.wake();
    });
  }

  /** Acts on a message, and returns its reply if it has one. It removes from `fds` those that it keeps. */
  receive(request: number, payload: Buffer, fds: number[]): Buffer | undefined {
    switch (request) {
      case REQUEST.GET_FEATURES:
        return Value.encode({ value: Object.values(FEATURE).reduce((all, bit) => all + bit) });
      case REQUEST.GET_PROTOCOL_FEATURES:
        return Value.encode({ value: PROTOCOL_FEATURE.MQ | PROTOCOL_FEATURE.REPLY_ACK });
      case REQUEST.GET_QUEUE_NUM:
        return Value.encode({ value: MAX_QUEUES });
      case REQUEST.GET_VRING_BASE: {
        const { index } = read(RingState, payload);
        const ring = this.#ring(index);
        ring.setSignal("kick", undefined);
        return RingState.encode({ index, value: ring.base });
      }
      default:
        this.#set(request, payload, fds);
        return undefined;
    }
  }

  /** Frees every descriptor and mapping. */
  close(): void {
    for (const ring of this.#rings.values()) ring.close();
    this.#rings.clear();
    this.#memory?.close();
    this.#memory = undefined;
  }

  #set(request: number, payload: Buffer, fds: number[]): void {
    switch (request) {
      case REQUEST.SET_OWNER:
      case REQUEST.SET_PROTOCOL_FEATURES:
        break;
      case REQUEST.RESET_OWNER:
        for (const ring of this.#rings.values()) ring.setSignal("kick", undefined);
        break;
      case REQUEST.SET_FEATURES:
        this.#features = read(Bits, payload).low;
        break;
      case REQUEST.SET_MEM_TABLE:
        this.#setMemory(payload, fds);
        break;
      case REQUEST.SET_VRING_NUM: {
        const { index, value } = read(RingState, payload);
        this.#ring(index).layout.size = value;
        break;
      }
      case REQUEST.SET_VRING_ADDR: {
        const { index, ...addresses } = read(RingAddresses, payload);
        Object.assign(this.#ring(index).layout, addresses);
        break;
      }
      case REQUEST.SET_VRING_BASE: {
        const { index, value } = read(RingState, payload);
        this.#ring(index).base = value;
        break;
      }
      case REQUEST.SET_VRING_ENABLE: {
        const { index, value } = read(RingState, payload);
        const ring = this.#ring(index);
        ring.enabled = value !== 0;
        ring.wake();
        break;
      }
      case REQUEST.SET_VRING_KICK:
        if (fds.length === 0) throw new LazuliError("UNSUPPORTED", "a queue has no doorbell, and cannot be polled");
        this.#start(this.#setSignal("kick", payload, fds));
        break;
      case REQUEST.SET_VRING_CALL:
        this.#setSignal("call", payload, fds);
        break;
      case REQUEST.SET_VRING_ERR:
        this.#setSignal("error", payload, fds);
        break;
      default:
        throw new LazuliError("UNSUPPORTED", `vhost-user request ${request} is not supported`);
    }
  }

  #ring(index: number): Ring {
    if (index >= MAX_QUEUES) throw new LazuliError("MALFORMED", `there is no queue ${index}`);
    const ring = this.#rings.get(index) ?? new Ring(this.#requests, this.#log);
    this.#rings.set(index, ring);
    return ring;
  }

  #setSignal(signal: Signal, payload: Buffer, fds: number[]): Ring {
    const ring = this.#ring(read(Bits, payload).low % MAX_QUEUES);
    // Anything else could block us, and a failure to watch a descriptor ends the process.
    if (fds.length > 0 && readlinkSync(`/proc/self/fd/${fds[0]}`) !== "anon_inode:[eventfd]") {
      throw new LazuliError("UNSUPPORTED", `a queue's ${signal} descriptor is not an eventfd`);
    }
    ring.setSignal(signal, fds.shift());
    return ring;
  }

  #start(ring: Ring): void {
    if (!this.#memory) throw new LazuliError("MALFORMED", "a queue was started before guest memory was shared");
    ring.layout.eventIndex = (this.#features & FEATURE.EVENT_IDX) !== 0;
    if (!(this.#features & FEATURE.PROTOCOL_FEATURES)) ring.enabled = true;
    ring.start(this.#memory);
  }

  /** Memory can be plugged and unplugged while the queues run. */
  #setMemory(payload: Buffer, fds: number[]): void {
    const { count } = read(MemoryTable, payload);
    if (count === 0 || count !== fds.length) {
      const remedy = "Give the VM shared memory: -object memory-backend-memfd,share=on.";
      throw new LazuliError("USAGE", `${count} regions of guest memory came with ${fds.length} files`, { remedy });
    }
    const regions = fds.map((_, index) => read(MemoryRegion, payload, MemoryTable.size + index * MemoryRegion.size));
    const memory = new GuestMemory(regions, fds);
    const running = [...this.#rings.values()].filter((ring) => ring.running);
    for (const ring of running) ring.stop();
    this.#memory?.close();
    this.#memory = memory;
    for (const ring of running) ring.start(memory);
  }
}
