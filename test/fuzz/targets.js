// Each parser of untrusted bytes, with valid inputs to start from. `run` may return or throw a LazuliError.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { LazuliError } from "#src/errors.js";
import { readFooter, readToc, TOC_NAME } from "#src/format/estargz.js";
import { decodeExtentTable, encodeExtentTable } from "#src/format/extents.js";
import { decodeHead, encodeHead } from "#src/format/head.js";
import { LayerBuilder } from "#src/format/layer.js";
import { mergeRoots } from "#src/format/merge.js";
import { decodePageList, encodePageList } from "#src/format/pack.js";
import { chunkExtents, readBlobMeta } from "#src/format/rafs/chunk-extents.js";
import { loadTree } from "#src/format/rafs/load.js";
import { blocksIn, readTree } from "#src/format/rafs/reader.js";
import { readBlobs, readChunks } from "#src/format/rafs/tables.js";
import { resolvePath, walkTree } from "#src/format/rafs/walk.js";
import { writeBootstrap } from "#src/format/rafs/write.js";
import { TarReader } from "#src/format/tar/reader.js";
import { S_IFMT, S_IFREG } from "#src/format/tree.js";
import { readArchive } from "#src/image/foreign/archive.js";
import { tablesId } from "#src/image/foreign/blob-meta.js";
import { readBootstrapLayer, translateBootstrap } from "#src/image/foreign/translate.js";
import { decodeUnit } from "#src/native/decode.js";
import { SAMPLE_LAYERS, sampleTar } from "../foreign/sample.js";

/** Gives each 512-byte block that looks like a header the right checksum, or no mutation would get past it. */
function withChecksums(tar, start = 0) {
  for (let at = start; at + 512 <= tar.length; at += 512) {
    if (tar.toString("latin1", at + 257, at + 262) !== "ustar") continue;
    const sum = tar
      .fill(32, at + 148, at + 156)
      .subarray(at, at + 512)
      .reduce((total, byte) => total + byte, 0);
    tar.write(`${sum.toString(8).padStart(6, "0")}\0`, at + 148);
  }
  return tar;
}

function buildLayer(entries) {
  const builder = new LayerBuilder();
  for (const entry of entries) if (entry.path !== undefined) builder.add(entry);
  const root = mergeRoots([builder.root]);
  writeBootstrap({ root, blobs: [], prefetch: [], chunkSize: 4096, compressor: "none", digester: "sha256" });
}

/** `fixtures` is what `unpackFixtures` returned. */
export async function fuzzTargets(fixtures) {
  const source = {
    name: "fixtures",
    async readRange(digest, offset, length, onData) {
      const bytes = known.get(digest);
      if (!(offset + length <= bytes?.length)) throw new LazuliError("NOT_FOUND", "there are no such bytes");
      onData(bytes.subarray(offset, offset + length));
    },
  };
  const inlined = ["inline-toc", "inline-v5"].map((name) => readFileSync(join(fixtures.files, name)));
  const known = new Map([["sha256:inlined", inlined[0]]]);
  const layerOf = (tag) => {
    const { layers } = fixtures.manifest(tag);
    for (const { digest } of layers) known.set(digest, fixtures.blob(digest));
    return readBootstrapLayer(source, layers.at(-1));
  };
  const [v6, batch, zran, v5] = await Promise.all(["v6-lz4", "v6-batch", "zran", "v5-zstd"].map(layerOf));
  const translate = (bytes) => translateBootstrap(bytes, source, "inlined");

  /** Mutates `blob.meta`, and decodes whatever the resulting table points at. */
  function chunkInfoTarget({ bootstrap, files }) {
    const blobs = readBlobs(bootstrap);
    const at = blobs.findIndex(({ chunkCount }) => chunkCount > 5);
    const blob = blobs[at];
    const chunks = [...readChunks(bootstrap, blobs)[at].values()].sort((a, b) => a.deviceOffset - b.deviceOffset);
    const copy = files.get(`image/${tablesId(blob)}.blob.meta`);
    const stored = fixtures.blob(`sha256:${blob.id}`);
    const tableSize = Math.min(blob.chunkInfo.size, 24 * blob.chunkCount + 200);
    return {
      seeds: [Buffer.concat([copy.subarray(-4096, -4032), copy.subarray(0, tableSize)])],
      run(bytes) {
        const table = Buffer.concat([bytes.subarray(64), copy.subarray(tableSize, blob.chunkInfo.size)]);
        const meta = readBlobMeta(blob, table, Buffer.concat([bytes.subarray(0, 64)], 4096));
        const { units, windows } = chunkExtents(blob, chunks, meta);
        for (const [i, size] of units.size.entries()) {
          const window = windows.subarray(units.windowOffset[i], units.windowOffset[i] + units.windowSize[i]);
          const input = stored.subarray(units.storedOffset[i], units.storedOffset[i] + units.storedSize[i]);
          decodeUnit(units.codec[i], input, Buffer.allocUnsafe(size), { bits: units.bits[i], window });
        }
      },
    };
  }

  const estargz = fixtures.blob(fixtures.manifest("estargz-odd").layers[0].digest);
  const footer = readFooter(estargz, estargz.length);
  const toc = (await readArchive(estargz.subarray(footer.offset, footer.end), "", () => true)).get(TOC_NAME);
  const section = { offset: 5, storedSize: 60, size: 70, sha256: "a".repeat(64) };
  const digest = `sha256:${section.sha256}`;
  const shortTar = (entries) => sampleTar(entries.filter(({ size, path }) => size < 3000 && !/^many\/\d\d/.test(path)));

  return {
    "rafs-v6": {
      seeds: [v6.bootstrap, batch.bootstrap],
      async run(bytes) {
        // As a mount reads it before it is validated, and then as it is validated.
        const tree = readTree(blocksIn(bytes));
        for (const path of ["/bin/far", "/etc/root/many/0", "/long/text"]) {
          const inode = resolvePath(tree, path)?.inode;
          if (inode && (inode.mode & S_IFMT) === S_IFREG) tree.ranges(inode, 4096, 1 << 20);
        }
        for (const { inode } of walkTree(tree)) tree.blocksOf(inode);
        await translate(bytes);
        writeBootstrap(loadTree(bytes));
      },
    },
    "rafs-v5": { seeds: [v5.bootstrap], run: translate },
    "inlined-bootstrap": { seeds: inlined, run: (bytes) => translate(withChecksums(bytes, bytes.length % 512)) },
    zran: chunkInfoTarget(zran),
    batches: chunkInfoTarget(batch),
    estargz: {
      seeds: [Buffer.concat([Buffer.from(JSON.stringify(JSON.parse(toc))), estargz.subarray(-51)])],
      text: true,
      run: (bytes) => buildLayer(readToc(bytes.subarray(0, -51), readFooter(bytes, estargz.length).offset).entries),
    },
    tar: {
      seeds: SAMPLE_LAYERS.map(shortTar),
      text: true,
      run(bytes) {
        const reader = new TarReader();
        buildLayer(reader.push(withChecksums(bytes)));
        reader.end();
      },
    },
    "extent-table": {
      seeds: (await translate(batch.bootstrap)).devices.map(({ table }) => encodeExtentTable(table)),
      run: (bytes) => encodeExtentTable(decodeExtentTable(bytes)),
    },
    head: {
      seeds: [
        encodeHead({
          version: 1,
          bootstrap: { size: 8192, treeSize: 4096, table: "AAAA" },
          devices: [{ blob: digest, size: 4096, index: { ...section, blob: digest } }],
        }),
      ],
      text: true,
      run: decodeHead,
    },
    pack: {
      seeds: [
        encodePageList({
          reads: [{ path: "/lib/a", offset: 4096, length: 32768 }],
          pages: Array.from({ length: 100 }, (_, i) => ({ device: i >> 5, page: i + (i >> 3) })),
          digests: [Buffer.alloc(32, 1), Buffer.alloc(32, 2)],
        }),
      ],
      run: decodePageList,
    },
  };
}
