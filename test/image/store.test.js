// The parts of the cache on their own, for moments that a whole image reaches only by chance.
import assert from "node:assert/strict";
import { hash } from "node:crypto";
import { describe, test } from "node:test";
import { Codec, ExtentTableBuilder, encodeExtentTable } from "#src/format/extents.js";
import { Cache } from "#src/image/cache/cache.js";
import { OVERFLOW_BYTES } from "#src/image/cache/store.js";
import { Device } from "#src/image/device.js";
import { Pending } from "#src/image/pending.js";
import { removeDir, tempDir } from "#tools/testbed/scratch.js";
import { noise } from "../support/images.js";
import { KiB, MiB } from "./bed.js";

/** Makes devices whose extents hold `parts`, and which fetch nothing. */
function deviceMaker(t) {
  const cacheDir = tempDir();
  const closing = [];
  t.after(() => {
    for (const part of closing) part.close();
    return removeDir(cacheDir);
  });
  return (parts, cacheLimit) => {
    const builder = new ExtentTableBuilder();
    let size = 0;
    for (const part of parts) {
      builder.addUnit({ codec: Codec.none, storedOffset: size, storedSize: part.length, size: part.length });
      builder.addExtent(size, part.length, hash("sha256", part, "buffer"));
      size += part.length;
    }
    const table = encodeExtentTable(builder.finish("sha256"));
    const cache = new Cache({ cacheDir, cacheLimit }, "public");
    const origin = { size, entry: cache.entry(`blob-${hash("sha256", table)}`), table: () => table };
    const device = new Device(origin, cache, { claim: () => false, demand: () => new Promise(() => {}) }, false);
    closing.push(device, cache);
    return { device, land: (extent) => device.land(device.table, extent, extent + 1, parts[extent]) };
  };
}

describe("while the cache is full", () => {
  const [first, second] = [noise(64 * KiB, 1), noise(64 * KiB, 2)];
  const NO_ROOM = 1;

  /** A device whose first extent is the next to leave memory, and whose second can be borrowed. */
  function nearlyForgotten(t) {
    const make = deviceMaker(t);
    const lender = make([second], 64 * MiB);
    lender.land(0);
    lender.device.share(1);
    const reader = make([first, second], NO_ROOM);
    const thirds = Array(3).fill(Buffer.alloc(OVERFLOW_BYTES / 3 - 32 * KiB));
    const filler = make(thirds, NO_ROOM);
    assert.ok(reader.device.table && filler.device.table);
    reader.land(0);
    for (const extent of thirds.keys()) filler.land(extent);
    return { device: reader.device, make };
  }

  test("borrowing one part of a read does not cost it another", (t) => {
    const into = Buffer.alloc(128 * KiB);
    nearlyForgotten(t).device.read(0, into);
    assert.ok(into.equals(Buffer.concat([first, second])));
  });

  test("what has left memory is not read from the empty file", (t) => {
    const { device, make } = nearlyForgotten(t);
    make([noise(MiB)], NO_ROOM).land(0);
    const into = Buffer.alloc(64 * KiB);
    assert.equal(device.store.copy(device.table, 0, 1, 0, into), false);
    assert.throws(() => device.read(0, into), Pending);
  });
});
