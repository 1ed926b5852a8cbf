// `npm test [-- WORD...]`: runs the test files, or those with one of the words in their path.
import { spawnSync } from "node:child_process";
import { readdirSync } from "node:fs";
import { availableParallelism } from "node:os";

const words = process.argv.slice(2);
const files = readdirSync("test", { recursive: true, encoding: "utf8" })
  .map((name) => `test/${name}`)
  .filter((path) => path.endsWith(".test.js") && (words.length === 0 || words.some((word) => path.includes(word))))
  .sort();
if (files.length === 0) {
  console.error(`No test file matches ${words.join(" or ")}.`);
  process.exit(2);
}

const reporters = ["spec", new URL("skips.js", import.meta.url).href].flatMap((reporter) => [
  `--test-reporter=${reporter}`,
  "--test-reporter-destination=stdout",
]);
const flags = [`--test-concurrency=${availableParallelism()}`, "--test-timeout=600000", ...reporters];
process.exitCode = spawnSync(process.execPath, ["--test", ...flags, ...files], { stdio: "inherit" }).status ?? 1;
