import assert from "node:assert/strict";
import { describe, test } from "node:test";
import fc from "fast-check";
import { namedNodes } from "#src/format/paths.js";
import {
  ChunkRecord,
  Dirent,
  EXTENDED_SUPERBLOCK_OFFSET,
  ExtendedInode,
  ExtendedSuperblock,
  SUPERBLOCK_OFFSET,
  Superblock,
} from "#src/format/rafs/layout.js";
import { loadTree } from "#src/format/rafs/load.js";
import { blocksIn, readTree } from "#src/format/rafs/reader.js";
import { V5Inode, V5Superblock } from "#src/format/rafs/v5-layout.js";
import { writeBootstrapV5 } from "#src/format/rafs/v5-write.js";
import { pathOf, resolvePath, walkTree } from "#src/format/rafs/walk.js";
import { writeBootstrap } from "#src/format/rafs/write.js";
import { S_IFCHR, S_IFDIR, S_IFLNK, S_IFREG } from "#src/format/tree.js";
import { translateBootstrap } from "#src/image/foreign/translate.js";
import { digest } from "#src/native/digest.js";

const CHUNK = 8192;
const settings = { chunkSize: CHUNK, compressor: "zstd", digester: "sha256" };
const blobs = ["a", "b"].map((letter) => {
  const sizes = { chunkCount: 2 ** 16, features: 1, storedSize: 2 ** 30, deviceSize: 2 ** 30 };
  return { id: letter.repeat(64), ...sizes, compressor: "zstd", digester: "sha256" };
});

const node = (mode, more) => ({ mode, uid: 0, gid: 0, mtime: 1, mtimeNsec: 0, size: 0, rdev: 0, ...more });
const dir = (children) => node(S_IFDIR | 0o755, { children: new Map(Object.entries(children)) });
const symlink = (target) => node(S_IFLNK | 0o777, { target, size: target.length });
/** A file of whole chunks, each given as `[blob, index]`. */
const file = (...places) =>
  node(S_IFREG | 0o644, {
    size: places.length * CHUNK,
    chunks: places.map(([blob, index]) => ({
      ...{ blob: blobs[blob], index, digest: digest("sha256", Buffer.from(`${blob} ${index}`)), compressed: true },
      ...{ storedOffset: index * 100, storedSize: 100, deviceOffset: index * CHUNK, size: CHUNK },
    })),
  });
const treeOf = (root, prefetch = []) => ({ root, blobs, prefetch, ...settings });

/** A bootstrap with its view, and the means to change an inode or a directory entry in it. */
function built(children) {
  const bytes = writeBootstrap(treeOf(dir(children)));
  const tree = readTree(blocksIn(bytes));
  const inode = (path) => resolvePath(tree, path, { follow: false }).inode;
  const offsetOf = (path) => Superblock.read(bytes, SUPERBLOCK_OFFSET).metaBlock * 4096 + 32 * inode(path).nid;
  const tailOf = (path) => offsetOf(path) + ExtendedInode.size;
  return {
    ...{ bytes, tree, inode, tailOf },
    setInode: (path, fields) => ExtendedInode.write(bytes, offsetOf(path), fields),
    setEntry: (path, index, fields) => Dirent.write(bytes, tailOf(path) + index * Dirent.size, fields),
    walk: () => [...walkTree(tree)].map(pathOf),
  };
}

describe("a written tree reads back", () => {
  const bytesText = (limits) =>
    fc.uint8Array({ min: 1, ...limits }).map((bytes) => Buffer.from(bytes).toString("latin1"));
  const name = bytesText({ minLength: 1, maxLength: 255, size: "large" }).filter((text) => !/^\.\.?$|\//.test(text));
  const u32 = fc.integer({ min: 0, max: 2 ** 32 - 1 });
  const xattrs = fc
    .array(
      fc.tuple(
        fc.constantFrom("user.a", "security.capability", "system.posix_acl_access"),
        fc.uint8Array({ maxLength: 5000, size: "max" }),
      ),
    )
    .map((pairs) =>
      pairs.length > 0 ? { xattrs: new Map(pairs.map(([key, value]) => [key, Buffer.from(value)])) } : {},
    );
  const attributes = fc.record({
    uid: u32,
    gid: u32,
    mtime: fc.integer({ min: -1e10, max: 1e10 }),
    mtimeNsec: fc.nat(999_999_999),
  });
  const dressed = (bare) => fc.tuple(bare, attributes, xattrs).map((parts) => Object.assign(...parts));
  const leaf = fc.oneof(
    fc.array(fc.tuple(fc.nat(1), fc.nat(5))).map((places) => file(...places)),
    fc.integer({ min: 1, max: 4095 }).map((length) => symlink("x".repeat(length))),
    u32.map((rdev) => node(S_IFCHR | 0o600, { rdev })),
  );
  const folder = (child, maxLength) =>
    dressed(
      fc
        .array(fc.tuple(name, child), { maxLength, size: "max" })
        .map((pairs) => ({ ...dir({}), children: new Map(pairs) })),
    );
  const roots = folder(fc.oneof(dressed(leaf), folder(leaf, 80)), 5);

  const plain = (root) =>
    new Map(
      [...namedNodes(root)].map(([path, { children: _, chunks, ...rest }]) => [
        path,
        { ...rest, chunks: chunks?.map(({ blob, ...chunk }) => ({ ...chunk, blob: blob.id })) },
      ]),
    );

  for (const [version, write] of Object.entries({ v5: writeBootstrapV5, v6: writeBootstrap })) {
    test(`as ${version}, with its hardlinks and hints`, () => {
      const property = fc.property(roots, (root) => {
        const linked = file([0, 9]);
        root.children.set("first", linked).set("second", linked);
        const loaded = loadTree(write(treeOf(root, [linked, root])));
        assert.deepEqual(plain(loaded.root), plain(root));
        assert.equal(loaded.root.children.get("first"), loaded.root.children.get("second"));
        assert.deepEqual(loaded.prefetch, [loaded.root.children.get("first"), loaded.root]);
      });
      fc.assert(property, { seed: 1, numRuns: 25 });
    });
  }

  test("by name, and from any position of a listing", () => {
    const names = Array.from({ length: 700 }, (_, i) => `${"-.a\xff"[i % 4]}${String(i).repeat(1 + (i % 9))}`);
    const { tree, inode } = built(Object.fromEntries(names.map((each) => [each, file()])));
    const entries = [...tree.entries(inode("/"))];
    assert.deepEqual(
      entries.map((entry) => entry.name),
      [...names, ".", ".."].sort(),
    );
    for (const [i, { name, nid, next }] of entries.entries()) {
      assert.equal(tree.lookup(inode("/"), name), nid);
      assert.equal(tree.lookup(inode("/"), `${name}!`), undefined);
      assert.equal(tree.entries(inode("/"), next).next().value?.name, entries[i + 1]?.name);
    }
  });
});

describe("file data", () => {
  test("joins neighbouring chunks, and stops at the end of the file", () => {
    const { tree, inode } = built({ f: file([0, 3], [0, 4], [1, 5], [0, 3]) });
    assert.deepEqual(tree.ranges(inode("f"), 100, 1e9), [
      { device: 1, offset: 3 * CHUNK + 100, length: 2 * CHUNK - 100 },
      { device: 2, offset: 5 * CHUNK, length: CHUNK },
      { device: 1, offset: 3 * CHUNK, length: CHUNK },
    ]);
    assert.deepEqual(tree.ranges(inode("f"), 4 * CHUNK, 1), []);
  });

  test("lies where Linux finds it, whatever nydusd's fields say", () => {
    const { bytes, tree, inode, tailOf, setInode } = built({ f: file([0, 3], [1, 7]) });
    bytes.writeUInt32LE(0xff_05_ffff, tailOf("f"));
    setInode("f", { data: 0x20 | 2 });
    assert.deepEqual(tree.ranges(inode("f"), 0, 1e9), [{ device: 1, offset: 3 * CHUNK, length: 2 * CHUNK }]);
  });

  test("is refused on the bootstrap itself, or on a blob that does not exist", () => {
    for (const device of [0, 3]) {
      const { bytes, tree, inode, tailOf } = built({ f: file([0, 3]) });
      bytes[tailOf("f") + 2] = device;
      assert.throws(() => tree.ranges(inode("f"), 0, 1), /none of the image's blobs/);
    }
  });

  test("is refused if the chunk table has no digest for it", async () => {
    const { bytes } = built({ f: file([0, 3], [0, 4]) });
    ExtendedSuperblock.write(bytes, EXTENDED_SUPERBLOCK_OFFSET, { chunkTableSize: ChunkRecord.size });
    await assert.rejects(translateBootstrap(bytes, {}), /no digest for some of \/f/);
  });
});

describe("paths", () => {
  const { tree } = built({
    a: dir({ f: file(), up: symlink("../../../a"), absolute: symlink("/a/f") }),
    loop: symlink("loop"),
  });

  test("resolve inside the image", () => {
    for (const path of ["a/f", "/../a//./f", "a/up/up/f", "a/absolute", "a/up/../a/f"]) {
      assert.equal(resolvePath(tree, path).path, "/a/f");
    }
    assert.equal(resolvePath(tree, "a/up/absolute", { follow: false }).path, "/a/absolute");
  });

  test("lead nowhere through a loop or a file", () => {
    for (const path of ["loop", "a/f/", "a/f/..", "a/missing"]) assert.equal(resolvePath(tree, path), undefined);
  });

  test("start where a walk does", () => {
    assert.deepEqual([...walkTree(tree, resolvePath(tree, "a").inode)].map(pathOf), ["/", "/absolute", "/f", "/up"]);
  });
});

describe("a walk refuses", () => {
  // Entries 0 and 1 of each directory are "." and "..".
  const defects = {
    "a cycle": [({ setEntry, inode }) => setEntry("a", 2, { nid: inode("/").nid, fileType: 2 }), /cycle/],
    "a directory with two parents": [({ setEntry, inode }) => setEntry("/", 3, { nid: inode("a").nid }), /second name/],
    "an entry of the wrong type": [({ setEntry }) => setEntry("a", 2, { fileType: 7 }), /another type/],
    "an inode past the end": [({ setEntry }) => setEntry("a", 2, { nid: 2 ** 20 }), /past its end/],
    "a name twice": [({ bytes }) => bytes.write("x", bytes.indexOf("...xy") + 4), /twice or out of order/],
    "a slash in a name": [({ bytes }) => bytes.write("/", bytes.indexOf("...xy") + 3), /slash/],
    "chunk indexes past the end": [({ setInode }) => setInode("a/x", { size: 2 ** 39 }), /past its end/],
    "a huge file with one index": [({ setInode }) => setInode("a/x", { size: 2 ** 39, data: 0x3f }), /past its end/],
    "a file past the limit": [({ setInode }) => setInode("a/x", { size: 2 ** 50 }), { code: "LIMIT" }],
    "a compressed layout": [({ setInode }) => setInode("a/x", { format: 3 }), /unknown layout/],
  };
  for (const [what, [damage, expected]] of Object.entries(defects)) {
    test(what, () => {
      const image = built({ a: dir({ x: file([0, 0]), y: file() }), b: dir({}) });
      assert.equal(image.walk().length, 5);
      damage(image);
      assert.throws(image.walk, expected);
    });
  }

  test("files that share their chunk indexes, which would multiply the work", () => {
    const names = Array.from({ length: 200 }, (_, i) => `f${i}`);
    const image = built(Object.fromEntries(names.map((name) => [name, file([0, 0])])));
    for (const name of names) image.setInode(name, { size: 400 * CHUNK });
    assert.throws(image.walk, /shares its metadata/);
  });

  test("directories nested past the limit", () => {
    const deep = Array.from({ length: 1025 }).reduce((inner) => dir({ d: inner }), dir({}));
    assert.throws(built({ deep }).walk, { code: "LIMIT" });
  });
});

describe("v5 refuses", () => {
  const make = () => {
    const bytes = writeBootstrapV5(treeOf(dir({ d: dir({ f: file([0, 1]) }), link: symlink("somewhere") })));
    const recordOf = (index) => 8 * bytes.readUInt32LE(V5Superblock.read(bytes).inodeTableOffset + 4 * (index - 1));
    return { bytes, recordOf };
  };

  test("a changed chunk digest or target, and an inode digest changed to match", () => {
    const [chunk, target, both] = [make(), make(), make()];
    chunk.bytes[chunk.recordOf(4) + V5Inode.size + 8] ^= 1;
    for (const { bytes } of [target, both]) bytes.write("elsewhere", bytes.indexOf("somewhere"));
    V5Inode.write(both.bytes, both.recordOf(3), { digest: digest("sha256", Buffer.from("elsewhere")) });
    assert.throws(() => loadTree(chunk.bytes), { code: "DIGEST_MISMATCH", message: /"f"/ });
    assert.throws(() => loadTree(target.bytes), { code: "DIGEST_MISMATCH", message: /"link"/ });
    assert.throws(() => loadTree(both.bytes), { code: "DIGEST_MISMATCH", message: /"\/"/ });
  });

  test("a cycle", () => {
    const { bytes, recordOf } = make();
    V5Inode.write(bytes, recordOf(2), { firstChild: 2 });
    assert.throws(() => loadTree(bytes), /two parents/);
  });
});
