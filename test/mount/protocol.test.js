import assert from "node:assert/strict";
import { closeSync, readFileSync } from "node:fs";
import { open, readdir, readFile, readlink, stat } from "node:fs/promises";
import { join } from "node:path";
import { after, before, describe, test } from "node:test";
import fc from "fast-check";
import { openImage } from "#src/image/open.js";
import { mountPrivateFuse } from "#src/mount/dev-fuse.js";
import { mountErofs } from "#src/mount/erofs.js";
import { deviceFileSystem } from "#src/mount/fuse/devices.js";
import { fuseHandler } from "#src/mount/fuse/handler.js";
import { imageHandler } from "#src/mount/fuse/image.js";
import { InHeader, Opcode, OutHeader, ReadIn } from "#src/mount/fuse/protocol.js";
import { mountHandler } from "#src/mount/in-process.js";
import { restoreReadahead } from "#src/mount/readahead.js";
import { closeSession, serveSession } from "#src/mount/session.js";
import { createMount, detach } from "#src/native/mounts.js";
import { noise } from "../support/images.js";
import { needs } from "../support/needs.js";
import { useImage } from "./sample.js";

const PAGE = 4096;
const DATA = noise(300 * PAGE + 5, "data");
const LAYER = [
  { path: "data", data: DATA, xattrs: { "user.a": "b" } },
  { path: "link", target: "data" },
  { path: "folder/file", data: "x" },
];

async function readPage(path, page) {
  const file = await open(path);
  const { buffer } = await file.read(Buffer.alloc(PAGE), 0, PAGE, page * PAGE).finally(() => file.close());
  assert.ok(buffer.equals(DATA.subarray(page * PAGE, (page + 1) * PAGE)));
}

describe("the FUSE protocol", { timeout: 60_000 }, () => {
  const sample = useImage(() => [LAYER]);
  let image;
  before(async () => {
    image = await openImage(sample.spec());
  });
  after(() => image.close());

  test("answers any request once, within the room that it gave", async () => {
    const handlers = [imageHandler(image), fuseHandler(deviceFileSystem(image.devices))];
    const number = fc.oneof(fc.nat(8), fc.nat(400), fc.nat(), fc.maxSafeNat());
    const size = fc.oneof(fc.nat(9000), fc.nat(2 ** 32 - 1));
    const args = fc.oneof(
      fc.uint8Array({ maxLength: 400 }).map(Buffer.from),
      fc.constantFrom("data\0", "0\0", "..\0", "\0", "\0\0\0\0\0\0\0\0user.a\0").map(Buffer.from),
      fc.record({ offset: number, size }).map(ReadIn.encode),
    );
    const opcodes = fc.oneof(fc.constantFrom(...Object.values(Opcode)), fc.nat(60));
    const property = fc.asyncProperty(fc.nat(1), opcodes, number, args, async (which, opcode, nodeid, rest) => {
      const header = InHeader.encode({
        len: InHeader.size + rest.length,
        opcode,
        nodeid,
        uniqueLow: -2,
        uniqueHigh: 7,
      });
      const answer = await new Promise((resolve) => {
        let replies = 0;
        const done = handlers[which].handle(Buffer.concat([header, rest]), (buffers) => {
          replies++;
          resolve(Buffer.concat(buffers));
        });
        assert.equal(replies, done ? 1 : 0);
      });
      if ([Opcode.FORGET, Opcode.BATCH_FORGET, Opcode.INTERRUPT].includes(opcode)) return answer.length === 0;
      const { len, error, uniqueLow, uniqueHigh } = OutHeader.read(answer);
      assert.deepEqual([len, uniqueLow, uniqueHigh], [answer.length, -2, 7]);
      if (error !== 0) return error < 0 && len === OutHeader.size;
      const sized = [Opcode.READ, Opcode.READDIR, Opcode.READDIRPLUS].includes(opcode);
      return !sized || len - OutHeader.size <= ReadIn.read(rest).size;
    });
    await fc.assert(property, { seed: 1, numRuns: 5000 });
  });

  async function mountObserved(t, served, options) {
    const seen = [];
    const observer = {
      lookup: (_, name, nid) => seen.push(`${nid === undefined ? "miss" : "lookup"} ${name}`),
      readdir: () => seen.push("readdir"),
      readlink: () => seen.push("readlink"),
      read: (_, offset, length) => seen.push(`read ${offset / PAGE}+${length / PAGE}`),
    };
    const mounted = await mountHandler(imageHandler(served, { observer, ...options }), sample.folder());
    t.after(mounted.close);
    return { seen, at: (name) => join(mounted.path, name) };
  }

  test("shows a recording each name and page that is used, once", needs("fuse"), async (t) => {
    const { seen, at } = await mountObserved(t, image, { readahead: 0, readdirPlus: false });
    for (let round = 0; round < 2; round++) {
      await readdir(at("folder"));
      await stat(at("folder/file"));
      await assert.rejects(stat(at("missing")));
      await readlink(at("link"));
      await readPage(at("data"), 0);
    }
    assert.deepEqual(
      seen.filter((event, i) => event !== "readdir" || seen[i - 1] !== event),
      ["lookup folder", "readdir", "lookup file", "miss missing", "lookup link", "readlink", "lookup data", "read 0+1"],
    );
  });

  for (const resumed of [false, true]) {
    test(
      `${resumed ? "serves readahead after a restart" : "declines readahead past a pack"}`,
      needs("fuse"),
      async (t) => {
        const { tree, devices } = image;
        const readFromImage = image.readFile.bind(image);
        const replaying = {
          tree,
          devices,
          readFile: readFromImage,
          replay: new Promise(() => {}),
          straddlesPack: () => true,
        };
        const { seen, at } = await mountObserved(t, replaying, { resumed });
        await readPage(at("data"), 0);
        assert.equal(seen[1] === "read 0+1", !resumed);
        assert.ok(DATA.equals(await readFile(at("data"))));
      },
    );
  }

  test("knows the refusal by which an older kernel asks for loop devices", needs("erofs"), async () => {
    await assert.rejects(createMount("erofs", 0, [["source", "/dev/null"]]), { code: "ENOTBLK" });
  });

  for (const loop of [false, true]) {
    test(`starts EROFS ${loop ? "on loop devices " : ""}with readahead off for a replay`, needs("erofs"), async (t) => {
      const lengths = [];
      const [bootstrap, blob] = image.devices;
      const read = (offset, into) => blob.read(offset, into) ?? lengths.push(into.length);
      const { session, root } = await mountPrivateFuse();
      const stop = serveSession(session, fuseHandler(deviceFileSystem([bootstrap, { ...blob, read }])), () => {});
      const path = sample.folder();
      t.after(async () => {
        await detach(path).finally(stop);
        closeSession(session);
        closeSync(root);
      });
      const layout = { sealed: [null, null], localTreeBytes: 0, replay: [] };
      const readahead = await mountErofs(root, layout, path, { loop });
      // What probes a new block device is no concern here.
      lengths.length = 0;
      await readPage(join(path, "data"), 0);
      assert.deepEqual(lengths, [PAGE]);
      restoreReadahead(readahead);
      assert.ok(Number(readFileSync(readahead.file, "utf8")) > 0);
      assert.ok(DATA.equals(await readFile(join(path, "data"))));
      assert.ok(Math.max(...lengths) > PAGE);
    });
  }
});
