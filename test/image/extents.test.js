import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import { decodeExtentTable, ExtentTableBuilder, encodeExtentTable, extentAt } from "#src/format/extents.js";
import { noise } from "../support/images.js";

const unit = fc.record({
  codec: fc.nat(4),
  gap: fc.oneof(fc.constant(0), fc.nat(2 ** 30)),
  storedSize: fc.integer({ min: 1, max: 2 ** 20 }),
  sizes: fc.array(fc.integer({ min: 1, max: 2 ** 17 }), { minLength: 1, maxLength: 4 }),
});

function tableOf(units) {
  const builder = new ExtentTableBuilder();
  let [storedOffset, deviceOffset] = [0, 0];
  for (const { codec, gap, storedSize, sizes } of units) {
    storedOffset += gap;
    builder.addUnit({ codec, storedOffset, storedSize, size: sizes.reduce((sum, size) => sum + size) });
    let unitOffset = 0;
    for (const size of sizes) {
      builder.addExtent(deviceOffset, size, noise(32, deviceOffset), unitOffset);
      unitOffset += size;
      deviceOffset += size + gap;
    }
  }
  return builder.finish("sha256");
}

test("an extent table reads back as it was written, and finds its extents", () => {
  const property = fc.property(fc.array(unit, { maxLength: 80, size: "max" }), (units) => {
    const table = tableOf(units);
    assert.deepEqual(decodeExtentTable(encodeExtentTable(table)), table);
    for (const [extent, offset] of table.extents.deviceOffset.entries()) {
      assert.equal(extentAt(table, offset + table.extents.size[extent] - 1), extent);
    }
  });
  fc.assert(property, { seed: 1, numRuns: 40 });
});

test("extents that overlap, or leave their unit, are refused", () => {
  const build = (...extents) => {
    const builder = new ExtentTableBuilder();
    builder.addUnit({ codec: 0, storedOffset: 0, storedSize: 100, size: 100 });
    for (const [offset, size, unitOffset] of extents) builder.addExtent(offset, size, Buffer.alloc(32), unitOffset);
    return builder.finish("sha256");
  };
  assert.throws(() => build([0, 50, 0], [49, 50, 50]), /extent 1 is out of order/);
  assert.throws(() => build([0, 51, 50]), /does not lie in its unit/);
  assert.throws(() => build(), /a unit has no extent/);
});
