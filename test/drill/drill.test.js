import assert from "node:assert/strict";
import { test } from "node:test";
import { runDrill } from "#tools/drill/drill.js";
import { withTempDir } from "#tools/testbed/scratch.js";
import { needs } from "../support/needs.js";

const options = { ...needs("root", "erofs", "fuse"), timeout: 180_000 };

test("a short drill finds no wrong byte, failed read, hang or crash", options, async (t) => {
  const schedule = { seed: 1, kills: 30, readers: 12, drivers: ["erofs", "fuse"], outageMs: 300, signal: t.signal };
  const { wrong, failed, hangs, crashes, ...report } = await withTempDir((dir) => runDrill(dir, schedule));
  assert.deepEqual({ wrong, failed, hangs, crashes }, { wrong: [], failed: [], hangs: [], crashes: [] });
  assert.ok(report.kills >= 30 && report.comparisons > 100);
  assert.ok(report.serverBytes > report.comparedBytes / 2, "the page cache answered most reads");
  for (const [fault, hits] of Object.entries(report.hits)) assert.ok(hits > 0, `no request met the fault "${fault}"`);
});
