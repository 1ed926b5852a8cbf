// `npm run drill`: see docs/safety.md.
import { parseArgs } from "node:util";
import type { Driver } from "#src/daemon/types.js";
import { removeOnInterrupt, withTempDir } from "../testbed/scratch.js";
import { type Report, runDrill } from "./drill.js";

const USAGE =
  "usage: npm run drill -- [--seed N] [--kills N] [--readers N] [--driver erofs|fuse] [--outage SECONDS] [--minutes N]";
const DRIVERS: Driver[] = ["erofs", "fuse"];
const SHOWN = 10;

function refuse(problem: string): never {
  console.error(`${problem}\n${USAGE}`);
  process.exit(2);
}

function parseFlags() {
  const flag = (value: number) => ({ type: "string", default: String(value) }) as const;
  const options = {
    ...{ seed: flag(Date.now() % 2 ** 31), kills: flag(100), readers: flag(32), outage: flag(1), minutes: flag(30) },
    driver: { type: "string", multiple: true, default: DRIVERS },
  } as const;
  try {
    return parseArgs({ options }).values;
  } catch (error) {
    return refuse((error as Error).message);
  }
}

function describe(report: Report): string {
  const pauses = report.pausesMs.toSorted((a, b) => a - b);
  const pause = (share: number) => Math.round(pauses[Math.floor((pauses.length - 1) * share)] ?? 0);
  const megabytes = (bytes: number) => `${Math.round(bytes / 1e6)} MB`;
  const problems = { "wrong bytes": report.wrong, "failed reads": report.failed, hangs: report.hangs };
  return [
    `${report.kills} kills in ${report.rounds} mounts`,
    `${report.comparisons} comparisons of ${megabytes(report.comparedBytes)}`,
    `the servers wrote ${megabytes(report.serverBytes)}, and the largest used ${megabytes(report.serverMemory)} of memory`,
    `requests that met a fault: ${Object.entries(report.hits)
      .map(([name, hits]) => `${name} ${hits}`)
      .join(", ")}`,
    `pause after a kill: median ${pause(0.5)} ms, 99th percentile ${pause(0.99)} ms, longest ${pause(1)} ms`,
    ...Object.entries({ ...problems, crashes: report.crashes }).flatMap(([name, found]) => [
      `${name}: ${found.length}`,
      ...found.slice(0, SHOWN).map((line) => `  ${line}`),
    ]),
  ].join("\n");
}

const flags = parseFlags();
const [seed, kills, readers, outage, minutes] = (["seed", "kills", "readers", "outage", "minutes"] as const).map(
  (name) => (/^[1-9]\d*$/.test(flags[name]) ? Number(flags[name]) : refuse(`--${name} takes a whole number from 1 up`)),
);
const drivers = flags.driver.map((name) => DRIVERS.find((known) => known === name) ?? refuse(`no driver ${name}`));
if (process.getuid?.() !== 0) refuse("The drill needs root, to mount a small disk for the cache.");

const countProblems = ({ wrong, failed, hangs, crashes }: Report) => [wrong, failed, hangs, crashes].flat().length;

console.log(`seed ${seed}, ${readers} readers, ${drivers.join(" and ")}`);
const report = await withTempDir((dir) => {
  removeOnInterrupt(dir);
  const onRound = (sofar: Report) => console.error(`${sofar.kills} kills, ${countProblems(sofar)} problems`);
  const signal = AbortSignal.timeout(minutes * 60_000);
  return runDrill(dir, { seed, kills, readers, drivers, outageMs: outage * 1000, signal, onRound });
});
console.log(describe(report));
process.exitCode = countProblems(report) > 0 ? 1 : 0;
