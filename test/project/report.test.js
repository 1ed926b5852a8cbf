import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { chart } from "#tools/bench/chart.js";
import { loadResults, saveRow } from "#tools/bench/results.js";
import { SUITES } from "#tools/bench/suites/index.js";
import { markdown } from "#tools/bench/tables.js";
import { withTempDir } from "#tools/testbed/scratch.js";

/** Saves cold starts on wan, each given as [image, contender, ...seconds], and loads them again. */
function resultsOf(...cells) {
  return withTempDir(async (dir) => {
    const file = join(dir, "results.json");
    for (const [image, contender, ...times] of cells) {
      const runs = times.map((seconds) => ({ seconds, megabytes: 10 }));
      saveRow(file, { suite: "cold", link: "wan", image, contender, runs });
    }
    return loadResults(file);
  });
}

const line = (results, label) =>
  markdown(results, SUITES)
    .split("\n")
    .find((text) => text.startsWith(`| ${label} |`));

test("the benchmark compares medians with each cell's fastest peer", async () => {
  const results = await resultsOf(
    ["node", "lazuli-recorded", 99],
    ["node", "lazuli-recorded", 1, 9, 0.5],
    ["node", "nydus", 1.5],
    ["node", "v3-1m-traced", 3],
    ["jdk", "lazuli-recorded", 0.5],
    ["jdk", "nydus", 5],
    ["jdk", "v3-1m-traced", 2.25],
  );
  const label = "Fastest peer / Lazuli recorded";
  assert.equal(line(results, label), `| ${label} | 1.50 | 4.50 | 2.60 |`);
  assert.match(chart(results), /0\.500 s/);
});

test("the benchmark gives no mean of a link on which an image is missing", async () => {
  const results = await resultsOf(["node", "lazuli", 1], ["node", "nydus", 1.5], ["jdk", "nydus", 5]);
  const label = "Fastest unrecorded peer / Lazuli";
  assert.equal(line(results, label), `| ${label} | 1.50 |`);
});
