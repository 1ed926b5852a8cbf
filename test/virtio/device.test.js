import assert from "node:assert/strict";
import { readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, afterEach, beforeEach, describe, test } from "node:test";
import { setImmediate as turn } from "node:timers/promises";
import fc from "fast-check";
import { serveDevice } from "#src/mount/virtio/server.js";
import { send } from "#src/native/sockets.js";
import { removeDir, tempDir } from "#tools/testbed/scratch.js";
import { DATA, descriptor, GiB, INDIRECT, Machine, NEXT, request, u32s, u64s, until, WRITE } from "./machine.js";

const dir = tempDir();
const socket = join(dir, "device.sock");
after(() => removeDir(dir));

/** The handler under the device answers with the request's own body: at once, or when `held` is called. */
let held;
let logged;
let server;

function echo(bytes) {
  const body = Buffer.from(bytes.subarray(40));
  return [Buffer.concat([u32s(16 + body.length, 0), bytes.subarray(8, 16)]), body];
}

function handle(bytes, reply) {
  const answer = echo(bytes);
  if (held) held.push(() => reply(answer));
  else reply(answer);
  return !held;
}

const answerTo = (bytes) => Buffer.concat(echo(bytes));
const hello = request(7, Buffer.from("hello"));

async function withMachine(use, regions) {
  const machine = new Machine(socket, regions);
  try {
    await use(machine);
  } finally {
    machine.close();
  }
}

async function assertServes(queue, address = DATA, bytes = hello) {
  const room = queue.ask(0, address, bytes, bytes.length - 24);
  assert.deepEqual(await queue.nextUsed(), { head: 0, length: room.length });
  assert.ok(room.equals(answerTo(bytes)));
}

async function settle() {
  for (let i = 0; i < 5; i++) await turn();
}

describe("the virtio-fs device", { timeout: 60_000 }, () => {
  beforeEach(() => {
    held = undefined;
    logged = [];
    server = serveDevice(
      socket,
      () => ({ handle }),
      (level, _, fields) => level === "error" && logged.push(fields.cause),
    );
  });
  afterEach(() => server.close());

  test("answers any well-formed chains, in any order", async () => {
    const cuts = fc.array(fc.nat(400), { maxLength: 3 });
    const chain = fc.record({ body: fc.uint8Array({ maxLength: 300 }), asks: cuts, room: cuts, direct: fc.nat(8) });
    const setup = fc.record({ eventIndex: fc.boolean(), base: fc.constantFrom(0, 5, 0xfffe) });
    const pieces = (address, total, points, flags) => {
      const ends = [...points.map((point) => Math.min(point, total)), total].sort((a, b) => a - b);
      return ends.map((end, i) => ({ address: address + (ends[i - 1] ?? 0), length: end - (ends[i - 1] ?? 0), flags }));
    };
    const linked = (parts, first) =>
      parts.map((part, i) => ({ ...part, next: first + i + 1, flags: part.flags | (i + 1 < parts.length ? NEXT : 0) }));
    const run = (chains, options, order) =>
      withMachine(async (machine) => {
        held = [];
        const queue = await machine.boot({ ...options, size: 64 });
        const expected = chains.map(({ body, asks, room, direct }, i) => {
          const [bytes, address] = [request(i, body), DATA + i * 0x1000];
          bytes.copy(machine.at(address, bytes.length));
          const parts = [...pieces(address, bytes.length, asks, 0), ...pieces(address + 0x400, 400, room, WRITE)];
          const table = Buffer.concat(linked(parts.splice(direct), 0).map(descriptor));
          if (table.length > 0) {
            table.copy(machine.at(address + 0x800, table.length));
            parts.push({ address: address + 0x800, length: table.length, flags: INDIRECT });
          }
          for (const [j, part] of linked(parts, 9 * i).entries()) queue.describe(9 * i + j, part);
          queue.offer(9 * i);
          return answerTo(bytes);
        });
        await until(() => held.length === chains.length);
        for (const i of order.filter((index) => index < chains.length)) {
          held[i]();
          assert.deepEqual(await queue.nextUsed(), { head: 9 * i, length: expected[i].length });
          assert.deepEqual(machine.at(DATA + i * 0x1000 + 0x400, 400), Buffer.concat([expected[i]], 400));
        }
      });
    const order = fc.shuffledSubarray([0, 1, 2, 3, 4, 5, 6], { minLength: 7 });
    await fc.assert(fc.asyncProperty(fc.array(chain, { maxLength: 7 }), setup, order, run), { seed: 7, numRuns: 150 });
    assert.deepEqual(logged, []);
  });

  test("writes only where it was told to, whatever the rings hold, and works again after a reset", async () => {
    const END = 2 * DATA;
    const TABLE = DATA + 0x8000;
    const often = (usual, rare) => fc.oneof({ arbitrary: usual, weight: 12 }, { arbitrary: rare, weight: 1 });
    const index = often(fc.nat(7), fc.nat(0xffff));
    const plain = fc.record({
      address: often(fc.integer({ min: DATA, max: DATA + 0x4000 }), fc.constantFrom(END - 8, END, 2n ** 64n - 8n)),
      length: often(fc.nat(200), fc.constantFrom(DATA, 2 ** 31, 2 ** 32 - 1)),
      flags: often(
        fc.constantFrom(NEXT, NEXT, WRITE, WRITE, WRITE | NEXT),
        fc.nat(0xffff).map((f) => f & ~INDIRECT),
      ),
      next: index,
    });
    const indirect = fc.record({
      address: often(fc.constant(TABLE), fc.constantFrom(END - 16, END + 16)),
      length: often(fc.constant(128), fc.constantFrom(0, 17, 2 ** 20, 2 ** 32 - 16)),
      flags: often(fc.constant(INDIRECT), fc.constant(INDIRECT | NEXT)),
    });
    const table = fc.array(often(plain, indirect), { minLength: 8, maxLength: 8 });
    const heads = fc.array(index, { minLength: 1, maxLength: 4 });
    const outcomes = { answered: 0, stopped: 0 };
    const run = (direct, inner, offers, jump, late) =>
      withMachine(async (machine) => {
        held = late ? [] : undefined;
        const queue = await machine.boot({ size: 8 });
        for (const [i, fields] of direct.entries()) queue.describe(i, fields);
        Buffer.concat(inner.map(descriptor)).copy(machine.at(TABLE, 128));
        for (const head of offers) queue.offer(head);
        queue.publish(jump);
        const before = Buffer.from(machine.at(0, END));
        await settle();
        for (const answer of held ?? []) answer();
        outcomes.answered += queue.answered;
        outcomes.stopped += queue.raised(queue.errorFd);
        const now = Buffer.from(machine.at(0, END));
        const writable = [...direct, ...inner].filter(({ flags, address }) => flags & WRITE && address < END);
        for (const { address, length } of [...writable, { address: 0xa000, length: queue.used.length }]) {
          before.copy(now, address, address, Math.min(END, address + length));
        }
        assert.ok(now.equals(before), "other memory was touched");
        held = undefined;
        await queue.stop();
        await assertServes(await machine.boot());
      });
    const jump = often(fc.constant(0), fc.nat(0xffff));
    await fc.assert(fc.asyncProperty(table, table, heads, jump, fc.boolean(), run), { seed: 11, numRuns: 500 });
    assert.ok(outcomes.answered > 100 && outcomes.stopped > 100, JSON.stringify(outcomes));
  });

  for (const [cause, ...chain] of [
    [/outside guest memory/, { address: 2 * DATA - 8, length: 9 }],
    [/loops/, { address: DATA, length: 0, flags: NEXT, next: 0 }],
    [/descriptor 16 lies outside its table/, { address: DATA, length: 40, flags: NEXT, next: 16 }],
    [/follows a writable/, { address: DATA, length: 8, flags: WRITE | NEXT, next: 1 }, { address: DATA, length: 8 }],
    [/names another/, { address: 0, length: 16, flags: INDIRECT }],
    [/cannot be 24 bytes/, { address: DATA, length: 24, flags: INDIRECT }],
  ]) {
    test(`stops one queue, and says why: ${cause.source}`, () =>
      withMachine(async (machine) => {
        const queue = await machine.boot({ queues: 2 });
        for (const [i, fields] of chain.entries()) queue.describe(i, fields);
        queue.offer(0);
        await until(() => queue.raised(queue.errorFd));
        assert.match(logged.join(), cause);
        await assertServes(machine.queues[1]);
      }));
  }

  test("answers a short or oversized request, or one with too little room, with an error", () =>
    withMachine(async (machine) => {
      const queue = await machine.boot();
      for (const [bytes, room, errno] of [
        [hello.subarray(0, 39), 64, 22],
        [request(7, Buffer.alloc(200_000)), 64, 7],
        [hello, 20, 22],
      ]) {
        const answer = queue.ask(0, DATA, bytes, room);
        assert.equal((await queue.nextUsed()).length, 16);
        assert.deepEqual(answer.subarray(0, 16), Buffer.concat([u32s(16, -errno), u64s(7)]));
      }
      queue.ask(0, DATA, hello, 15);
      assert.equal((await queue.nextUsed()).length, 0);
    }));

  test("interrupts only when the guest asks", () =>
    withMachine(async (machine) => {
      const interrupts = async (queue) => {
        await assertServes(queue);
        return queue.raised(queue.callFd);
      };
      let queue = await machine.boot({ eventIndex: true });
      queue.available.writeUInt16LE(1, 4 + 2 * queue.size);
      assert.deepEqual(
        [await interrupts(queue), await interrupts(queue), await interrupts(queue)],
        [false, true, false],
      );
      assert.equal(queue.used.readUInt16LE(4 + 8 * queue.size), 3, "the next request must bring a kick");
      await queue.stop();
      queue = await machine.boot({ eventIndex: false });
      assert.equal(await interrupts(queue), true);
      queue.available.writeUInt16LE(1, 0);
      assert.equal(await interrupts(queue), false);
    }));

  test("reaches all of a 12 GiB guest, across the seams between views and regions", () =>
    withMachine(
      async (machine) => {
        const queue = await machine.boot();
        const bytes = request(1, Buffer.alloc(1000, "seam"));
        for (const seam of [GiB, 5 * GiB, 8 * GiB, 13 * GiB]) {
          for (const before of [500, 1500]) await assertServes(queue, seam - before, bytes);
        }
        queue.describe(0, { address: 2 * GiB - 20, length: 40 });
        queue.offer(0);
        await until(() => queue.raised(queue.errorFd));
      },
      [
        [0, 2 * GiB],
        [4 * GiB, 9 * GiB],
        [13 * GiB, GiB],
      ],
    ));

  for (const [event, interrupt] of Object.entries({
    "a pause": async (queue) => queue.start(await queue.stop()),
    "a change of its memory": (queue) => queue.machine.shareMemory(),
  })) {
    test(`a request that waits through ${event} is answered once`, () =>
      withMachine(async (machine) => {
        held = [];
        const queue = await machine.boot();
        const room = queue.ask(2, DATA, hello, 21);
        await until(() => held.length === 1);
        await interrupt(queue);
        await until(() => held.length === 2);
        for (const answer of held) answer();
        assert.equal(queue.answered, 1);
        assert.deepEqual(room, answerTo(hello));
      }));
  }

  test("a late answer lands nowhere after a reboot or an exit, and nothing is leaked", async () => {
    const resources = () => ({
      descriptors: readdirSync("/proc/self/fd").length,
      mappings: readFileSync("/proc/self/maps", "utf8").match(/guest-under-test/g)?.length ?? 0,
    });
    await settle();
    const before = resources();
    held = [];
    await withMachine(async (machine) => {
      for (let boot = 0; boot < 20; boot++) {
        const queue = await machine.boot({ queues: 3 });
        const room = queue.ask(0, DATA, hello);
        await until(() => held.length > boot);
        if (boot > 0) held[boot - 1]();
        assert.equal(queue.answered, 0);
        assert.deepEqual(room, Buffer.alloc(64));
        if (boot < 19) for (const running of machine.queues) await running.stop();
      }
    });
    await settle();
    assert.deepEqual(resources(), before);
    assert.equal(held.length, 20);
    held[19]();
  });

  test("holds 1024 requests at most, even across resets, and then goes on", () =>
    withMachine(async (machine) => {
      held = [];
      let queue;
      for (let boot = 0; boot < 3; boot++) {
        await queue?.stop();
        queue = await machine.boot({ size: 1024 });
        for (let i = 0; i < 500; i++) queue.ask(2 * i, DATA + 128 * i, hello);
        await until(() => held.length === Math.min(1024, 500 * (boot + 1)));
      }
      await settle();
      const answers = held;
      held = undefined;
      assert.equal(answers.length, 1024);
      for (const answer of answers) answer();
      await until(() => queue.answered === 500);
    }));

  test("survives any messages, and serves the next VM", async () => {
    const word = fc.oneof(fc.nat(2), fc.constantFrom(16, 2 ** 31, 2 ** 32 - 1));
    const message = fc.tuple(fc.nat(20), fc.array(word, { maxLength: 12, size: "max" }), fc.nat(2));
    const run = (messages) =>
      withMachine(async (machine) => {
        const queue = await machine.boot();
        for (const [type, words, fds] of messages) {
          if (!(await machine.message(type, u32s(...words), [machine.file, queue.kickFd].slice(0, fds)))) break;
        }
      });
    await settle();
    const descriptors = readdirSync("/proc/self/fd").length;
    await fc.assert(fc.asyncProperty(fc.array(message, { maxLength: 6 }), run), { seed: 3, numRuns: 200 });
    await withMachine(async (machine) => {
      send(machine.socket, u32s(5, 1, 2 ** 31));
      assert.equal(await machine.reply(), undefined);
    });
    await withMachine(async (machine) => {
      machine.regions[0].size *= 2;
      assert.equal(await machine.shareMemory(), undefined);
      assert.match(logged.at(-1), /does not fit its file/);
    });
    await withMachine(async (machine) => assertServes(await machine.boot()));
    await settle();
    assert.equal(readdirSync("/proc/self/fd").length, descriptors);
  });

  test("its socket is the owner's alone, and takes the place of no file and no live server", () => {
    assert.equal(statSync(socket).mode & 0o777, 0o600);
    assert.throws(() => serveDevice(socket, () => ({ handle })), { code: "BUSY" });
    writeFileSync(join(dir, "file"), "data");
    assert.throws(() => serveDevice(join(dir, "file"), () => ({ handle })), /is not a socket/);
  });
});
