import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { constants, gzipSync } from "node:zlib";
import { readFile } from "#src/image/files.js";
import { translateImage } from "#src/image/foreign/translate.js";
import { decodeUnit } from "#src/native/decode.js";
import { zstdCompress } from "#src/native/zstd.js";
import { openSource } from "#src/oci/open.js";
import { digestOf, noise, prose } from "../support/images.js";
import { makeTar } from "../support/tar.js";
import { places } from "./support.js";

const newPlace = places();
const REF = "containerd.io/snapshot/nydus-ref";

const files = [
  { path: "text", data: prose(2_500_000) },
  { path: "noise", data: noise(700_000) },
  { path: "zeros", data: Buffer.alloc(3_000_000) },
  ...Array.from({ length: 150 }, (_, i) => ({ path: `small/${i}`, data: prose(i * 131, i % 140) })),
  { path: "copy", data: noise(700_000) },
];
const tar = makeTar(files);

function inMembers(size) {
  const count = Math.ceil(tar.length / size);
  return Buffer.concat(Array.from({ length: count }, (_, i) => gzipSync(tar.subarray(i * size, (i + 1) * size))));
}

/** Decodes each of Nydus's contexts, and checks each chunk in it against its digest. Returns their count. */
async function checkNydusTable(place, layer) {
  const source = await openSource(place.target);
  const [{ table }] = (await translateImage(source, place.json(), { thorough: true }).finally(() => source.close()))
    .devices;
  const { units, extents } = table;
  const outputs = Array.from(units.size, (size, i) => {
    const slice = (bytes, offsets, sizes) => bytes.subarray(offsets[i], offsets[i] + sizes[i]);
    const resume = { bits: units.bits[i], window: slice(table.windows, units.windowOffset, units.windowSize) };
    const output = Buffer.alloc(size);
    decodeUnit(units.codec[i], slice(layer, units.storedOffset, units.storedSize), output, resume);
    return output;
  });
  for (const [i, size] of extents.size.entries()) {
    const bytes = outputs[extents.unit[i]].subarray(extents.unitOffset[i]).subarray(0, size);
    assert.equal(digestOf(bytes), `sha256:${table.digests.toString("hex", 32 * i, 32 * i + 32)}`);
  }
  return outputs.length;
}

describe("both indexes lead to every byte of", () => {
  const forms = {
    "one member": () => gzipSync(tar),
    "stored blocks": () => gzipSync(tar, { level: 0 }),
    "tiny blocks with fixed codes": () => gzipSync(tar, { memLevel: 1, strategy: constants.Z_FIXED }),
    "members smaller than a window": () => inMembers(9973),
    "large members": () => inMembers(512 * 1001),
  };
  for (const [name, make] of Object.entries(forms)) {
    test(name, async () => {
      const layer = make();
      const place = newPlace().make([layer]);
      const { notes, targetSize } = await place.convert({ ociRef: true });
      assert.deepEqual(notes, []);
      assert.ok(targetSize < layer.length / 20, `${targetSize} bytes for ${layer.length}`);
      assert.equal(place.json().layers[0].annotations[REF], digestOf(layer));
      await place.open(async (image) => {
        for (const { path, data } of files.toReversed()) assert.ok(data.equals(await readFile(image, path)), path);
      });
      assert.ok((await checkNydusTable(place, layer)) > 2);
    });
  }
});

test("a small file costs a small part of its layer", async () => {
  const layer = gzipSync(makeTar([{ path: "before", data: prose(9 << 20) }, files[50], files[0]]));
  const place = newPlace().make([layer]);
  await place.convert({ ociRef: true });
  const { fetchedBytes } = await place.open((image) => readFile(image, files[50].path).then(() => image.stats()));
  assert.ok(fetchedBytes < layer.length / 4, `${fetchedBytes} of ${layer.length}`);
});

test("the original layers come along to another place, but not as the image's layers", async () => {
  const [from, to] = [newPlace().make([files.slice(0, 2)]), newPlace()];
  await from.convert({ ociRef: true, target: to.target });
  const [original] = from.json("latest").layers;
  assert.ok(to.blob(original).equals(from.blob(original)));
  assert.ok(!to.json().layers.some(({ digest }) => digest === original.digest));
  assert.ok((await to.read("/noise")).equals(files[1].data));
});

test("a layer that cannot be indexed is converted, and a note says why", async () => {
  const other = makeTar([{ path: "zstd", data: "z" }]);
  const pax = Object.entries({ size: "9", numblocks: "1", map: "8,1" }).map(([k, v]) => [`GNU.sparse.${k}`, v]);
  const layers = [{ stored: zstdCompress(other, 3), tar: other }, [{ path: "sparse", data: "s", pax }], [files[1]]];
  const place = newPlace().make(layers);
  const { notes } = await place.convert({ ociRef: true });
  assert.equal(notes.length, 2);
  for (const reason of [/not compressed with gzip/, /sparse file/]) assert.match(notes.join(), reason);
  assert.deepEqual(
    place.json().layers.map(({ annotations }) => REF in annotations),
    [false, false, true, false],
  );
  assert.equal(`${await place.read("/zstd")}${await place.read("/sparse")}`, "z\0\0\0\0\0\0\0\0s");
});
