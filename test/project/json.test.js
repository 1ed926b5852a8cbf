import assert from "node:assert/strict";
import { test } from "node:test";
import { jsonLog } from "#src/log.js";
import { run } from "#tools/testbed/process.js";
import { removeDir, tempDir } from "#tools/testbed/scratch.js";
import { LAZULI } from "../support/cli.js";
import { makeLazyImage } from "../support/images.js";

const NAME = "a\u001b\u007f\u009b\u061c\u200f\u202e\u2066\\z";
const PLAIN = /^[ -~\n]+$/;

test("--json escapes control characters, and reads back the same", async (t) => {
  const dir = tempDir();
  t.after(() => removeDir(dir));
  const reference = await makeLazyImage(`${dir}/layout`, [[{ path: NAME, data: "x" }]]);
  const output = await run([...LAZULI, "inspect", "--json", "--cache-dir", `${dir}/cache`, reference, "/"]);
  assert.match(output, PLAIN);
  assert.equal(JSON.parse(output).entries[0].name, NAME);
});

test("so does a log in JSON", () => {
  const lines = [];
  jsonLog("info", (line) => lines.push(line))("warn", "slow", { path: NAME });
  assert.match(lines[0], PLAIN);
  assert.equal(JSON.parse(lines[0]).path, NAME);
});
