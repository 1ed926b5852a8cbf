// What a layer's tree keeps in memory, where a few compressed bytes stand for large headers.
import assert from "node:assert/strict";
import { test } from "node:test";
import { LayerBuilder } from "#src/format/layer.js";
import { parsePax } from "#src/format/tar/pax.js";
import { S_IFREG } from "#src/format/tree.js";
import { run } from "#tools/testbed/process.js";
import { paxHeader } from "../support/tar.js";

test("a layer is refused as soon as its attributes pass the limit of a bootstrap", () => {
  const builder = new LayerBuilder();
  const xattrs = new Map([["user.a", Buffer.alloc(60_000)]]);
  const file = { mode: S_IFREG, uid: 0, gid: 0, mtime: 0, mtimeNsec: 0, size: 0, rdev: 0, xattrs };
  const fill = () => {
    for (let i = 0; i < 40_000; i++) builder.add({ ...file, path: String(i) });
  };
  assert.throws(fill, { code: "LIMIT", message: /extended attributes in a layer/ });
});

test("a path does not keep the rest of its PAX header", async () => {
  const path = "a-name-that-is-long-enough-to-be-a-slice";
  const padded = paxHeader([
    ["path", path],
    ["comment", "x".repeat(90_000)],
  ]).subarray(512);
  const body = padded.subarray(0, padded.indexOf(0));
  assert.equal(parsePax(body).get("path"), path);
  const script = `
    import { readFileSync } from "node:fs";
    import { parsePax } from ${JSON.stringify(import.meta.resolve("#src/format/tar/pax.js"))};
    const body = readFileSync(0);
    console.log(Array.from({ length: 1000 }, () => parsePax(body).get("path")).length);`;
  const node = [process.execPath, "--max-old-space-size=32", "--input-type=module", "-e", script];
  assert.equal((await run(node, { input: String(body) })).trim(), "1000");
});
