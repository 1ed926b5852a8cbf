// Feeds mutated inputs to every parser. README.md says how to run it for longer.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { setImmediate } from "node:timers/promises";
import { LazuliError } from "#src/errors.js";
import { seeded } from "#tools/testbed/random.js";
import { removeDir, tempDir } from "#tools/testbed/scratch.js";
import { unpackFixtures } from "../foreign/fixtures.js";
import { servingTargets } from "./serving-targets.js";
import { fuzzTargets } from "./targets.js";

const seconds = Number(process.env.FUZZ_SECONDS ?? 0);
const seed = Number(process.env.FUZZ_SEED ?? (seconds > 0 ? Date.now() % 2 ** 31 : 1));
const SHORT_RUN_CASES = 600;
/** No input is over 50 KB, so these are far past any honest need. */
const MOST_CPU_SECONDS = 3;
const MOST_MEMORY_KIB = 600 * 1024;

const NUMBERS = [0, 1, 2, 12, 255, 256, 4095, 4096, 4097, 65535, 2 ** 24, 2 ** 31 - 1, 2 ** 31, 2 ** 32 - 1];
const WORDS = ["0", "9", "-", "7777777", "1e99", "null", "[]", "{}", '"', "..", "/", ".wh.", "\n", "\0", "1", "2", "5"];

/** Most of a bootstrap or a tar is padding, so changes go near the bytes that are in use. */
function mutate({ bytes: original, used }, isText, random) {
  let bytes = Buffer.from(original);
  const place = () => Math.max(0, Math.min(bytes.length - 8, used[random(used.length)] + random(7) - 3));
  for (let changes = 1 + random(1 + random(6)); changes > 0 && bytes.length >= 8; changes--) {
    const at = place();
    const kind = random(isText ? 16 : 9);
    if (kind < 2) bytes[at] ^= 1 << random(8);
    else if (kind < 4) bytes[at] += random(17) - 8;
    else if (kind < 6) bytes.writeUInt32LE(NUMBERS[random(NUMBERS.length)], at & ~(kind === 4 ? 3 : 0));
    else if (kind < 8) bytes.copy(bytes, at & ~3, ...[place() & ~3].flatMap((from) => [from, from + (4 << random(5))]));
    else if (kind === 8) bytes = random(4) === 0 ? bytes.subarray(0, at) : bytes.fill(random(256), at, at + 1);
    else if (kind < 14) bytes.write(WORDS[random(WORDS.length)], at, "latin1");
    else bytes = Buffer.concat([bytes.subarray(0, at), Buffer.from(WORDS[random(WORDS.length)]), bytes.subarray(at)]);
  }
  return bytes;
}

const dir = tempDir();
after(() => removeDir(dir));
const targets = Object.entries({ ...(await fuzzTargets(unpackFixtures(dir))), ...(await servingTargets(dir)) });

for (const [name, { seeds, run, text = false }] of targets) {
  if (process.env.FUZZ_ONLY && !process.env.FUZZ_ONLY.split(",").includes(name)) continue;
  test(`${name} accepts or refuses damaged input, within bounds`, async (t) => {
    for (const bytes of seeds) await run(Buffer.from(bytes));
    const starts = seeds.map((bytes) => ({ bytes, used: [...bytes.keys()].filter((at) => bytes[at] !== 0) }));
    const random = seeded(seed);
    const deadline = Date.now() + seconds * 1000;
    const start = process.cpuUsage();
    let [cases, refused] = [0, 0];
    for (; cases < SHORT_RUN_CASES || Date.now() < deadline; cases++) {
      const which = `case ${cases} of FUZZ_SEED=${seed}`;
      // The buffers that BLAKE3 returns are freed only between turns of the event loop.
      if (cases % 100 === 0) await setImmediate();
      const before = process.cpuUsage();
      try {
        await run(mutate(starts[random(starts.length)], text, random));
      } catch (error) {
        assert.ok(error instanceof LazuliError, `${which}: ${error.stack}`);
        refused++;
      }
      assert.ok(process.cpuUsage(before).user < MOST_CPU_SECONDS * 1e6, `${which} took too long`);
      assert.ok(process.resourceUsage().maxRSS < MOST_MEMORY_KIB, `${which} took too much memory`);
    }
    assert.ok(refused > 0 && refused < cases, `${refused} of ${cases} cases were refused`);
    const { user, system } = process.cpuUsage(start);
    t.diagnostic(`${cases} cases, ${refused} refused, ${((user + system) / 1e6).toFixed(1)} s of CPU, seed ${seed}`);
  });
}
