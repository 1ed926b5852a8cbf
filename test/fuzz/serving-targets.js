// The parsers that run while an image is served, or a pack is made. See targets.js.
import assert from "node:assert/strict";
import { join } from "node:path";
import { after } from "node:test";
import { LazuliError } from "#src/errors.js";
import { fileOffset, readDynamic, readSegments, SEGMENT, TAG } from "#src/format/elf.js";
import { formatSection, PACK_ANNOTATION, packSection } from "#src/format/head.js";
import { encodePageList, PAGES_PER_PIECE, PIECE_BYTES } from "#src/format/pack.js";
import { formatRecording, parseRecording } from "#src/format/recording.js";
import { readFile } from "#src/image/files.js";
import { openImage } from "#src/image/open.js";
import { streamPack } from "#src/image/pack/stream.js";
import { deviceFileSystem } from "#src/mount/fuse/devices.js";
import { fuseHandler } from "#src/mount/fuse/handler.js";
import { imageHandler } from "#src/mount/fuse/image.js";
import { InHeader, InitIn, Opcode, OpenIn, OutHeader, ReadIn, XattrSize } from "#src/mount/fuse/protocol.js";
import { digest } from "#src/native/digest.js";
import { zstdFlushedFrame } from "#src/native/zstd-stream.js";
import { makeLazyImage, noise, prose } from "../support/images.js";

/** The page list is mutated before it is compressed, or its digest would refuse every change to it. */
async function packStreamTarget() {
  const pieces = [PIECE_BYTES, PIECE_BYTES, 8192].map((size, i) => Buffer.alloc(size, prose(300, i)));
  const pages = Array.from({ length: 2 * PAGES_PER_PIECE + 2 }, (_, i) => ({ device: i >> 6, page: i }));
  const list = encodePageList({ pages, reads: [], digests: pieces.map((piece) => digest("sha256", piece)) });
  const parts = [list];
  for await (const part of zstdFlushedFrame(pieces, { size: pages.length * 4096, level: 3, windowLog: 20 })) {
    parts.push(part);
  }
  return {
    seeds: [Buffer.concat(parts)],
    async run(bytes) {
      const { stored, section } = packSection(bytes.subarray(0, list.length), 0);
      const blob = Buffer.concat([stored, bytes.subarray(list.length)]);
      const step = 50 + (bytes.reduce((sum, byte) => sum + byte, 0) % 1000);
      const source = {
        async readRange(_, offset, length, onData) {
          for (let at = offset; at < offset + length; at += step) onData(blob.subarray(at, at + step));
        },
      };
      const layer = { digest: "", size: blob.length, annotations: { [PACK_ANNOTATION]: formatSection(section) } };
      const onPiece = (piece, got) => assert.ok(got.equals(pieces[piece]), `piece ${piece} is wrong`);
      await streamPack(source, layer, { onList() {}, onPiece });
    },
  };
}

/** A guest writes its own requests. An errno counts as a refusal. */
async function fuseTarget(dir) {
  const entries = [
    { path: "data", data: noise(200_000), xattrs: { "user.a": "b", "trusted.c": "d" } },
    { path: "link", target: "data" },
    ...Array.from({ length: 200 }, (_, i) => ({ path: `folder/file-${i}`, data: `${i}` })),
  ];
  const reference = await makeLazyImage(join(dir, "fuse"), [entries]);
  const image = await openImage({ origin: { reference }, cacheDir: join(dir, "cache") });
  after(() => image.close());
  await readFile(image, "data");
  const { tree } = image;
  const [data, link, folder] = ["data", "link", "folder"].map(
    (name) => tree.lookup(tree.inode(tree.rootNid), name) + 2,
  );
  const handlers = [imageHandler(image), fuseHandler(deviceFileSystem(image.devices))];
  const request = (handler, opcode, nodeid, ...args) => {
    const rest = Buffer.concat(args.map((arg) => Buffer.from(arg)));
    const header = InHeader.encode({ len: InHeader.size + rest.length, opcode, nodeid, uniqueLow: 2, uid: 1 });
    return Buffer.concat([header, rest, Buffer.of(handler)]);
  };
  const range = ReadIn.encode({ offset: 1, size: 8192 });
  const room = XattrSize.encode({ size: 100 });
  return {
    seeds: [
      request(0, Opcode.INIT, 0, InitIn.encode({ major: 7, minor: 38, maxReadahead: 65536, flags: 2 ** 31 - 1 })),
      request(0, Opcode.LOOKUP, folder, "file-7\0"),
      request(0, Opcode.GETATTR, data),
      request(0, Opcode.READLINK, link),
      request(0, Opcode.READ, data, range),
      request(0, Opcode.READDIR, folder, range),
      request(0, Opcode.READDIRPLUS, folder, range),
      request(0, Opcode.GETXATTR, data, room, "user.a\0"),
      request(0, Opcode.LISTXATTR, data, room),
      request(0, Opcode.STATFS, 1),
      request(1, Opcode.LOOKUP, 1, "1\0"),
      request(1, Opcode.OPEN, 3, OpenIn.encode({ flags: 0 })),
      request(1, Opcode.READ, 3, range),
      request(1, Opcode.READDIRPLUS, 1, range),
    ],
    async run(bytes) {
      const answer = await new Promise((resolve) => {
        handlers[bytes.at(-1) & 1].handle(bytes.subarray(0, -1), (buffers) => resolve(Buffer.concat(buffers)));
      });
      if (answer.length === 0) return;
      const { len, error } = OutHeader.read(answer);
      assert.equal(len, answer.length);
      assert.ok(answer.subarray(8, 16).equals(bytes.subarray(8, 16)), "the answer is to another request");
      assert.ok(error === 0 || (error < 0 && len === OutHeader.size));
      if (error !== 0) throw new LazuliError("MALFORMED", `errno ${-error}`);
      const sized = [Opcode.READ, Opcode.READDIR, Opcode.READDIRPLUS].includes(InHeader.read(bytes).opcode);
      if (sized) assert.ok(len - OutHeader.size <= ReadIn.read(bytes, InHeader.size).size, "the answer is too long");
    },
  };
}

/** A header, a loaded segment that holds the whole file, and a dynamic one. */
function sampleElf() {
  const elf = Buffer.alloc(512);
  elf.write("\x7fELF\x02\x01", "latin1");
  const words = { 32: 64, 64: SEGMENT.load, 96: 512, 120: SEGMENT.dynamic, 128: 256, 136: 256, 152: 64 };
  Object.assign(words, { 256: TAG.needed, 264: 1, 272: TAG.strings, 280: 400, 288: TAG.needed, 296: 9 });
  for (const [at, value] of Object.entries(words)) elf.writeUInt32LE(value, Number(at));
  elf.writeUInt16LE(56, 54);
  elf.writeUInt16LE(2, 56);
  return elf;
}

function runElf(bytes) {
  const segments = readSegments(bytes);
  const dynamic = segments.find(({ type }) => type === SEGMENT.dynamic);
  if (!dynamic) throw new LazuliError("UNSUPPORTED", "it is no dynamic program");
  const tags = readDynamic(bytes.subarray(dynamic.offset, dynamic.offset + dynamic.size));
  for (const address of [...tags.values()].flat()) fileOffset(segments, address);
}

export async function servingTargets(dir) {
  const uses = [{ path: "/bin", listed: true }, { path: "/a%\xff" }, { path: "/bin/sh", read: [0, 4096, 90_000] }];
  return {
    "pack-stream": await packStreamTarget(),
    fuse: await fuseTarget(dir),
    elf: { seeds: [sampleElf()], run: runElf },
    recording: {
      seeds: [Buffer.from(formatRecording(uses))],
      text: true,
      run(bytes) {
        const text = formatRecording(parseRecording(bytes, "it"));
        assert.equal(formatRecording(parseRecording(Buffer.from(text), "its copy")), text);
      },
    },
  };
}
