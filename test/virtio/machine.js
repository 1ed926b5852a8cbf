// A hypervisor and its guest's driver, in enough detail to behave and to misbehave.
// The numbers come from the virtio and vhost-user specifications, not from the code under test.
import { closeSync, ftruncateSync } from "node:fs";
import { setImmediate as turn } from "node:timers/promises";
import { connectUnix, receive, send } from "#src/native/sockets.js";
import { libc, mapShared, memoryFile, O_CLOEXEC, O_NONBLOCK, tryRead, tryWrite } from "#src/native/syscalls.js";

export const [NEXT, WRITE, INDIRECT] = [1, 2, 4];
export const GiB = 2 ** 30;
/** The rings lie below this guest address, and buffers from it. */
export const DATA = 0x40000;
const RING_BYTES = 0x10000;
const USER_BASE = 0x7f0000000000;

const eventfd = libc("int eventfd(unsigned int, int)");

export function u64s(...values) {
  return Buffer.from(new BigUint64Array(values.map(BigInt)).buffer);
}

export function u32s(...values) {
  return Buffer.from(new Uint32Array(values).buffer);
}

export function descriptor({ address, length, flags = 0, next = 0 }) {
  return Buffer.concat([u64s(address), u32s(length, flags + next * 0x10000)]);
}

/** A FUSE request with no arguments but `body`. */
export function request(unique, body = Buffer.alloc(0)) {
  return Buffer.concat([u32s(40 + body.length, 15), u64s(unique), Buffer.alloc(24), body]);
}

/** Lets the device, which runs in this process, work until `condition` gives something. */
export async function until(condition) {
  for (let turns = 0; turns < 100_000; turns++) {
    const value = condition();
    if (value) return value;
    await turn();
  }
  throw new Error(`never happened: ${condition}`);
}

export class Machine {
  queues = [];

  /** `regions` are `[guest address, size]`, one after the other in one file. The first starts at 0. */
  constructor(socket, regions = [[0, 2 * DATA]]) {
    this.socket = connectUnix(socket);
    this.file = memoryFile("guest-under-test");
    this.size = 0;
    this.regions = regions.map(([address, size]) => {
      this.size += size;
      return { address, size, offset: this.size - size };
    });
    ftruncateSync(this.file, this.size);
    this.mapping = mapShared(this.file, this.size);
  }

  at(address, length) {
    const region = this.regions.findLast((candidate) => candidate.address <= address);
    return this.mapping.view(region.offset + address - region.address, length);
  }

  /** Resolves to the reply's payload, or to nothing if the device hangs up. */
  async message(type, payload = Buffer.alloc(0), fds = []) {
    send(this.socket, Buffer.concat([u32s(type, 1 | 8, payload.length), payload]), fds);
    return this.reply();
  }

  async reply() {
    const reply = Buffer.alloc(20);
    const { length } = await until(() => {
      try {
        return receive(this.socket, reply);
      } catch {
        return { length: 0 };
      }
    });
    return length > 0 ? reply.subarray(12) : undefined;
  }

  shareMemory() {
    const table = this.regions.map(({ address, size, offset }) => u64s(address, size, USER_BASE + offset, offset));
    const files = table.map(() => this.file);
    return this.message(5, Buffer.concat([u64s(table.length), ...table]), files);
  }

  async boot({ eventIndex = true, queues = 1, size = 16, base = 0 } = {}) {
    await this.message(2, u64s(2 ** 32 + 2 ** 30 + 2 ** 28 + (eventIndex ? 2 ** 29 : 0)));
    await this.shareMemory();
    for (const queue of this.queues) queue.close();
    this.queues = Array.from({ length: queues }, (_, index) => new DriverQueue(this, index, size, base));
    for (const queue of this.queues) await queue.start(base);
    return this.queues[0];
  }

  close() {
    for (const queue of this.queues) queue.close();
    closeSync(this.socket);
    closeSync(this.file);
    this.mapping.unmap();
  }
}

class DriverQueue {
  constructor(machine, index, size, base) {
    Object.assign(this, { machine, index, size, offered: base, seen: base, address: index * RING_BYTES });
    const ring = machine.at(this.address, RING_BYTES).fill(0);
    this.table = ring.subarray(0, 0x8000);
    this.available = ring.subarray(0x8000, 0xa000);
    this.used = ring.subarray(0xa000, 0xa000 + 6 + 8 * size);
    for (const half of [this.available, this.used]) half.writeUInt16LE(base, 2);
    [this.kickFd, this.callFd, this.errorFd] = [0, 0, 0].map(() => eventfd()(0, O_CLOEXEC | O_NONBLOCK));
  }

  async start(base) {
    const { machine, index } = this;
    const user = USER_BASE + this.address;
    await machine.message(8, u32s(index, this.size));
    await machine.message(10, u32s(index, base));
    await machine.message(9, Buffer.concat([u32s(index, 0), u64s(user, user + 0xa000, user + 0x8000, 0)]));
    await machine.message(13, u64s(index), [this.callFd]);
    await machine.message(14, u64s(index), [this.errorFd]);
    await machine.message(12, u64s(index), [this.kickFd]);
    await machine.message(18, u32s(index, 1));
  }

  /** Resolves to the entry that the device would have taken next. */
  async stop() {
    return (await this.machine.message(11, u32s(this.index, 0))).readUInt32LE(4);
  }

  describe(index, fields) {
    descriptor(fields).copy(this.table, 16 * index);
  }

  offer(head) {
    this.available.writeUInt16LE(head, 4 + 2 * (this.offered % this.size));
    this.publish(1);
  }

  publish(count) {
    this.offered = (this.offered + count) % 0x10000;
    this.available.writeUInt16LE(this.offered, 2);
    tryWrite(this.kickFd, u64s(1));
  }

  /** Offers `bytes` at `address` in descriptors `head` and `head + 1`. Returns the room for the answer. */
  ask(head, address, bytes, room = 64) {
    bytes.copy(this.machine.at(address, bytes.length));
    this.describe(head, { address, length: bytes.length, flags: NEXT, next: head + 1 });
    this.describe(head + 1, { address: address + bytes.length, length: room, flags: WRITE });
    this.offer(head);
    return this.machine.at(address + bytes.length, room).fill(0);
  }

  get answered() {
    return (this.used.readUInt16LE(2) - this.seen) & 0xffff;
  }

  async nextUsed() {
    await until(() => this.answered);
    const at = 4 + 8 * (this.seen % this.size);
    this.seen = (this.seen + 1) % 0x10000;
    return { head: this.used.readUInt32LE(at), length: this.used.readUInt32LE(at + 4) };
  }

  /** Whether that eventfd was raised since the last call. */
  raised(fd) {
    return tryRead(fd, Buffer.alloc(8)) > 0;
  }

  close() {
    for (const fd of [this.kickFd, this.callFd, this.errorFd]) closeSync(fd);
  }
}
