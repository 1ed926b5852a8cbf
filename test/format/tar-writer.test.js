import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import { deviceNumber, TarReader } from "#src/format/tar/reader.js";
import { tarHeader } from "#src/format/tar/writer.js";
import { S_IFBLK, S_IFLNK, S_IFREG } from "#src/format/tree.js";

const text = (min) =>
  fc
    .uint8Array({ min, minLength: 1, maxLength: 1100, size: "max" })
    .map((bytes) => Buffer.from(bytes).toString("latin1"));
const id = fc.oneof(fc.nat(1000), fc.integer({ min: 2 ** 21 - 1, max: 2 ** 32 - 1 }));
const common = fc.record({
  path: text(1),
  uid: id,
  gid: id,
  mtime: fc.integer({ min: -(2 ** 34), max: 2 ** 34 }),
  mtimeNsec: fc.oneof(fc.constant(0), fc.nat(999_999_999)),
  xattrs: fc.option(
    text(0).map((value) => new Map([["user.x", Buffer.from(value, "latin1")]])),
    { nil: undefined },
  ),
});
const kind = fc.oneof(
  fc.integer({ min: 0, max: 2 ** 36 }).map((size) => ({ mode: S_IFREG | 0o4755, size })),
  text(1).map((target) => ({ mode: S_IFLNK | 0o777, target, size: target.length })),
  text(1).map((link) => ({ mode: 0o644, link })),
  fc.tuple(fc.nat(0xfff), fc.nat(0xfffff)).map((parts) => ({ mode: S_IFBLK, rdev: deviceNumber(...parts) })),
);

test("a tar header keeps every field of its entry", () => {
  const property = fc.property(common, kind, (...parts) => {
    const entry = Object.assign({ size: 0, rdev: 0 }, ...parts);
    const [read] = new TarReader().push(tarHeader(entry));
    for (const [field, value] of Object.entries(entry)) assert.deepEqual(read[field], value, field);
  });
  fc.assert(property, { seed: 1, numRuns: 300 });
});
