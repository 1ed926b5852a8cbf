// `npm run bench`. See docs/benchmarks.md.
import { copyFileSync, existsSync, mkdirSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { defineCommand } from "#src/cli/command.js";
import { describeError, LazuliError } from "#src/errors.js";
import { builtFile } from "#src/package.js";
import { startDockerRegistry } from "../testbed/docker-registry.js";
import { run } from "../testbed/process.js";
import { removeDir, removeOnInterrupt, tempDir } from "../testbed/scratch.js";
import { IMAGES, LINKS } from "./catalog.js";
import { chart } from "./chart.js";
import { loadResults, saveRow } from "./results.js";
import { type Heat, prepareHeats, runHeat } from "./runner.js";
import { SUITES } from "./suites/index.js";
import { markdown } from "./tables.js";
import { type Bench, Unavailable } from "./types.js";

const CONTENDERS = [...new Set(SUITES.flatMap(({ contenders }) => contenders.map(({ id }) => id)))];
const SUITE_IDS = SUITES.map(({ id }) => id);

/** The names that a comma-separated list picks. A trailing `*` stands for any ending. */
function pick(flag: string, list: string | undefined, known: string[]): string[] | undefined {
  return list?.split(",").flatMap((text) => {
    const word = text.trim().toLowerCase();
    const names = known.filter((name) => (word.endsWith("*") ? name.startsWith(word.slice(0, -1)) : name === word));
    if (names.length === 0) throw new LazuliError("USAGE", `--${flag} takes ${known.join(", ")}; not "${text}"`);
    return names;
  });
}

function positive(flag: string, text: string): number {
  if (!(Number(text) > 0)) throw new LazuliError("USAGE", `--${flag} takes a positive number, not "${text}"`);
  return Number(text);
}

async function openBench(
  work: string,
  peers: string | undefined,
  switches: Pick<Bench, "redo" | "trace">,
): Promise<Bench> {
  if (process.getuid?.() !== 0)
    throw new LazuliError("HOST", "the benchmark mounts and runs containers", { remedy: "Run it as root." });
  mkdirSync(work, { recursive: true });
  const registry = await startDockerRegistry(join(work, "registry"));
  const scratch = tempDir(work);
  removeOnInterrupt(scratch);
  // Pages of one binary are split among all who map it: sharing the harness's would flatter Lazuli's PSS.
  const node = join(scratch, "node");
  copyFileSync(process.execPath, node);
  const inPeers = (name: string) => (peers && existsSync(join(peers, name)) ? resolve(peers, name) : undefined);
  const peer = (name: string) => {
    const path = inPeers(name);
    if (!path) throw new Unavailable(`--peers has no ${name}`);
    return path;
  };
  return {
    work,
    scratch,
    registry,
    lazuli: [node, builtFile("lazuli.cjs")],
    peer,
    containerdDir: inPeers("containerd2"),
    ...switches,
  };
}

const command = defineCommand({
  flags: {
    peers: { value: "DIR", env: "LAZULI_BENCH_PEERS", help: "The peers' programs (or LAZULI_BENCH_PEERS)" },
    work: { value: "DIR", help: "Where images are kept between runs (default: /var/tmp/lazuli-bench)" },
    out: {
      value: "NAME",
      help: "Write NAME.json, .md and .svg, keeping cells that are not run (default: WORK/results)",
    },
    suite: { value: "LIST", help: SUITE_IDS.join(", ") },
    images: { value: "LIST", help: Object.keys(IMAGES).join(", ") },
    links: { value: "LIST", help: "slow, wan, lan" },
    contenders: { value: "LIST", help: `${CONTENDERS.join(", ")}; or a prefix and *` },
    runs: { value: "N", help: "The most runs of a cell (default: 3)" },
    patience: { value: "SECONDS", help: "Do not repeat a cell that has taken this long (default: 8)" },
    redo: { help: "Convert and record Lazuli's images again" },
    trace: { help: "Print each request: ms when sent and when answered, size, path and range" },
    only: { value: "STEP", choices: ["prepare", "report"], help: "Measure nothing" },
  },
  async run(flags) {
    const work = resolve(flags.work ?? "/var/tmp/lazuli-bench");
    const out = flags.out ?? join(work, "results");
    const suiteIds = pick("suite", flags.suite, SUITE_IDS) ?? SUITE_IDS;
    const selection = {
      images: pick("images", flags.images, Object.keys(IMAGES)),
      links: pick("links", flags.links, Object.keys(LINKS)),
      contenders: pick("contenders", flags.contenders, CONTENDERS),
    };
    const repeats = {
      runs: positive("runs", flags.runs ?? "3"),
      patienceSeconds: positive("patience", flags.patience ?? "8"),
    };

    if (flags.only !== "report") {
      const bench = await openBench(work, flags.peers, { redo: flags.redo, trace: flags.trace });
      try {
        const heats: Heat[] = [];
        for (const suite of SUITES.filter(({ id }) => suiteIds.includes(id)))
          heats.push(...(await prepareHeats(bench, suite, selection)));
        if (flags.only === "prepare") return;
        await run(["sync", "--file-system", work]);
        for (const heat of heats) await runHeat(bench, heat, repeats, (row) => saveRow(`${out}.json`, row));
      } finally {
        await bench.registry.stop();
        await removeDir(bench.scratch);
      }
    }
    const results = loadResults(`${out}.json`);
    writeFileSync(`${out}.md`, markdown(results, SUITES));
    writeFileSync(`${out}.svg`, chart(results));
    console.log(`Wrote ${out}.json, .md and .svg`);
  },
});

// It adds 50 ms to each start of Node.
delete process.env.NODE_EXTRA_CA_CERTS;
try {
  await command("npm run bench --", "Measures Lazuli against a plain pull and its peers.", process.argv.slice(2));
} catch (error) {
  console.error(describeError(error));
  process.exitCode = 1;
}
// A contender that failed half way may have left children, which end with this process.
process.exit();
