// Prepares contenders, then runs them in turn.
import { describeError } from "#src/errors.js";
import { startLink } from "../testbed/link.js";
import { withTempDir } from "../testbed/scratch.js";
import { LINKS, type LinkName } from "./catalog.js";
import { timed } from "./measure.js";
import { formatFigure, type Row } from "./results.js";
import { type Bench, type Suite, type Trial, Unavailable } from "./types.js";

/** Each list, when given, replaces the suites' defaults. */
export interface Selection {
  images: string[] | undefined;
  links: string[] | undefined;
  contenders: string[] | undefined;
}

/** The contenders that meet on one image and link. */
export interface Heat {
  link: LinkName;
  entries: { row: Row; trial: Trial }[];
}

export interface Repeats {
  runs: number;
  /** A cell is not run again once it has taken this long. Long runs are bound by the link, and hardly vary. */
  patienceSeconds: number;
}

/** Says why a contender has no figure. Unless it is merely not installed, the benchmark will end as failed. */
function excuse(what: string, error: unknown): undefined {
  if (error instanceof Unavailable) console.error(`${what}: left out, ${describeError(error)}`);
  else {
    console.error(`${what}: FAILED`, error);
    process.exitCode = 1;
  }
}

export async function prepareHeats(bench: Bench, suite: Suite, selection: Selection): Promise<Heat[]> {
  const heats: Heat[] = [];
  const links = suite.links.filter((link) => suite.links.length === 1 || (selection.links?.includes(link) ?? true));
  for (const image of selection.images ?? suite.images) {
    const ofImage = links.map((link): Heat => ({ link, entries: [] }));
    for (const { id, defaultOn, prepare } of suite.contenders) {
      const entered = ofImage.filter(
        ({ link }) => selection.contenders?.includes(id) ?? defaultOn?.includes(link) ?? true,
      );
      if (entered.length === 0) continue;
      const trial = await prepare(bench, image).catch((error) => excuse(`${suite.id} ${image} ${id}`, error));
      if (!trial) continue;
      for (const { link, entries } of entered) {
        entries.push({ trial, row: { suite: suite.id, contender: id, image, link, measuredAt: "", runs: [] } });
      }
    }
    heats.push(...ofImage.filter(({ entries }) => entries.length > 0));
  }
  return heats;
}

/** Contenders take turns, so that a drift of the machine's speed falls on all alike. */
export async function runHeat(bench: Bench, heat: Heat, repeats: Repeats, save: (row: Row) => void): Promise<void> {
  const link = await startLink(bench.registry.port, LINKS[heat.link]);
  const entries = heat.entries.map((entry) => ({ ...entry, spent: 0 }));
  for (let round = 0; round < repeats.runs; round++) {
    for (const entry of entries.filter(({ spent }) => spent < repeats.patienceSeconds)) {
      const { row, trial } = entry;
      const what = [row.suite, row.image, row.link, row.contender].join(" ");
      try {
        entry.spent += await timed(async () =>
          row.runs.push(await withTempDir((dir) => trial(dir, link), bench.scratch)),
        );
        const figures = Object.entries(row.runs[round]).map(([name, value]) => `${name} ${formatFigure(value)}`);
        console.error(`${what}: ${figures.join(", ")}`);
        save({ ...row, measuredAt: new Date().toISOString() });
      } catch (error) {
        excuse(what, error);
        entry.spent = Number.POSITIVE_INFINITY;
      }
    }
  }
  await link.stop();
}
