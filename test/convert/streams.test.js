// The bytes of layers: their compression, their damage, and their size.
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { describe, test } from "node:test";
import { gzipSync } from "node:zlib";
import fc from "fast-check";
import { TarReader } from "#src/format/tar/reader.js";
import { listFiles, readFile } from "#src/image/files.js";
import { zstdCompress } from "#src/native/zstd.js";
import { blobPath, digestOf, findTag, noise, prose } from "../support/images.js";
import { END_BLOCKS, makeTar, tarEntry } from "../support/tar.js";
import { places } from "./support.js";

const newPlace = places();
const data = prose(300_001);
const tar = makeTar([{ path: "d/" }, { path: "d/file", data }]);
const unended = tar.subarray(0, -END_BLOCKS.length);
const halves = [tar.subarray(0, 100_000), tar.subarray(100_000)];

/** A gzip member with an extra field, a name and a comment. */
function withFields(bytes) {
  const member = gzipSync(bytes);
  member[3] = 0x04 | 0x08 | 0x10;
  return Buffer.concat([member.subarray(0, 10), Buffer.from("\x04\0ab\0\0name\0comment\0"), member.subarray(10)]);
}

describe("every one of these converts, whatever the media type says", () => {
  const skippable = Buffer.from("502a4d1802000000abcd", "hex");
  const forms = {
    "a plain tar": tar,
    "a tar with no end blocks": unended,
    "a tar that stops after its last byte of data": unended.subarray(0, 1024 + data.length),
    "a tar with padding after its end": Buffer.concat([tar, Buffer.alloc(10_000), Buffer.from("trailer")]),
    "gzip members with optional fields": Buffer.concat([...halves, Buffer.alloc(0)].map(withFields)),
    "gzip padded with zeros": Buffer.concat([gzipSync(tar), Buffer.alloc(3000)]),
    "zstd frames": Buffer.concat([skippable, ...halves.map((half) => zstdCompress(half, 3)), skippable]),
  };
  for (const [name, stored] of Object.entries(forms)) {
    test(name, async () => {
      const place = newPlace().make([{ stored, tar }]);
      await place.convert();
      assert.ok(data.equals(await place.read("/d/file")));
    });
  }

  test("no layers, empty layers and only directories", async () => {
    for (const [layers, names] of [
      [[], []],
      [[[], Buffer.alloc(0), gzipSync(""), [{ path: "d/" }], []], ["d"]],
    ]) {
      for (const ociRef of [false, true]) {
        const place = newPlace().make(layers);
        await place.convert({ ociRef });
        const listed = await place.open((image) => listFiles(image, "/"));
        assert.deepEqual(
          listed.map(({ name }) => name),
          names,
        );
      }
    }
  });
});

describe("a bad layer is named, and no tag is written", () => {
  const badChecksum = gzipSync(tar);
  badChecksum[badChecksum.length - 6] ^= 1;
  const deep = `${"d/".repeat(1100)}f`;
  const cases = {
    "gzip cut short": [gzipSync(tar).subarray(0, -1), /cut short/],
    "zstd cut short": [zstdCompress(tar, 3).subarray(0, 5000), /cut short/],
    "a tar cut in a file": [halves[0], /cut short/],
    "a tar cut in a header": [tar.subarray(0, 700), /cut short/],
    "a wrong gzip checksum": [badChecksum, /incorrect data check/],
    "something else after a gzip member": [Buffer.concat([gzipSync(unended), noise(99)]), /header check/],
    "something that is no tar": [noise(5000), /no valid header/],
    "an entry under a file": [makeTar([{ path: "f" }, { path: "f/g" }]), /"f\/g" lies under/],
    "an entry under a symlink loop": [makeTar([{ path: "l", target: "l" }, { path: "l/g" }]), /lies under/],
    "a name of 256 bytes": [makeTar([{ path: "n".repeat(256) }]), /over 255 bytes/],
    "a path that is too deep": [makeTar([{ path: deep }]), /directories in a path/],
    "an xattr that is too large": [makeTar([{ path: "f", xattrs: { "user.x": noise(65536) } }]), /extended attribute/],
  };
  for (const [name, [stored, cause]] of Object.entries(cases)) {
    test(name, async () => {
      const place = newPlace().make([[{ path: "good", data: noise(3 << 20) }], { stored, tar }]);
      await assert.rejects(place.convert(), ({ message }) => message.includes(digestOf(stored)) && cause.test(message));
      assert.equal(findTag(place.layout, "lazy"), undefined);
    });
  }

  test("a wrong digest, even past the tar's end", async () => {
    const stored = Buffer.concat([tar, Buffer.alloc(2 << 20)]);
    const place = newPlace().make([stored]);
    const digest = digestOf(stored);
    writeFileSync(blobPath(place.layout, digest), stored.fill(1, stored.length - 1));
    await assert.rejects(place.convert(), { code: "DIGEST_MISMATCH", message: new RegExp(digest) });
    assert.equal(findTag(place.layout, "lazy"), undefined);
  });
});

test("the zeros of a 5 GiB file, and repeated chunks, cost almost nothing", async () => {
  const size = 5 * 2 ** 30;
  const sparse = Object.entries({ size: `${size}`, numblocks: "1", map: `${size - 3},3` });
  const huge = { path: "huge", data: "end", pax: sparse.map(([key, value]) => [`GNU.sparse.${key}`, value]) };
  const copies = ["a", "b", "c"].map((path) => ({ path, data: noise(1 << 20) }));
  const place = newPlace().make([[huge, { path: "zeros", data: Buffer.alloc(9 << 20) }, ...copies]]);
  assert.ok((await place.convert()).targetSize < (1 << 20) + 20_000);
  await place.open(async (image) => {
    assert.equal(`${await readFile(image, "/huge", { offset: size - 5 })}`, "\0\0end");
    assert.ok((await readFile(image, "/zeros")).equals(Buffer.alloc(9 << 20)));
    assert.ok((await readFile(image, "/c")).equals(copies[2].data));
  });
});

test("the tar reader gives the same entries however its input is cut", () => {
  const text = fc.stringMatching(/^[a-z\n =]{1,200}$/);
  const entry = fc.record({
    path: text,
    data: fc.string({ maxLength: 1500, size: "max" }),
    gnu: fc.boolean(),
    note: text,
  });
  const property = fc.property(fc.array(entry), fc.integer({ min: 1, max: 2000 }), (entries, step) => {
    const archive = Buffer.concat(entries.map(({ note, ...e }) => tarEntry({ ...e, xattrs: { "user.note": note } })));
    const reader = new TarReader();
    const read = [];
    const reused = Buffer.alloc(step);
    for (let at = 0; at < archive.length; at += step) {
      for (const piece of reader.push(reused.subarray(0, archive.copy(reused, 0, at)))) {
        if (Buffer.isBuffer(piece)) read.at(-1).data += piece;
        else read.push({ path: piece.path, data: "", note: `${piece.xattrs.get("user.note")}` });
      }
    }
    reader.end();
    assert.deepEqual(
      read,
      entries.map(({ path, data, note }) => ({ path, data, note })),
    );
  });
  fc.assert(property, { seed: 1, numRuns: 100 });
});
