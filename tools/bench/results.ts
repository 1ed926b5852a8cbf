// The results file: every run of every cell.
import { existsSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import { availableParallelism, cpus, release, totalmem } from "node:os";
import type { LinkName } from "./catalog.js";
import type { Cell, Figures, Suite } from "./types.js";

export interface Row {
  suite: string;
  contender: string;
  image: string;
  link: LinkName;
  measuredAt: string;
  runs: Figures[];
}

export interface Results {
  machine: string;
  rows: Row[];
}

function describeMachine(): string {
  const memory = `${Math.round(totalmem() / 2 ** 30)} GiB`;
  return `${availableParallelism()} cores of ${cpus()[0].model}, ${memory}, Linux ${release().split("-")[0]}, Node ${process.versions.node}`;
}

export function loadResults(file: string): Results {
  return existsSync(file) ? JSON.parse(readFileSync(file, "utf8")) : { machine: describeMachine(), rows: [] };
}

const keyOf = ({ suite, contender, image, link }: Omit<Row, "runs" | "measuredAt">) =>
  [suite, contender, image, link].join();

/** Puts `row` in the file, in place of earlier runs of the same cell. */
export function saveRow(file: string, row: Row): void {
  const rows = [...loadResults(file).rows.filter((other) => keyOf(other) !== keyOf(row)), row];
  writeFileSync(`${file}.new`, JSON.stringify({ machine: describeMachine(), rows }, null, 1));
  renameSync(`${file}.new`, file);
}

function median(values: number[]): number {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

export function cellOf({ rows }: Results, suite: Suite, image: string, link: LinkName): Cell {
  const of = (contender: string, metric = Object.keys(suite.metrics)[0]) => {
    const key = keyOf({ suite: suite.id, contender, image, link });
    return median(rows.find((row) => keyOf(row) === key)?.runs.map((figures) => figures[metric]) ?? []);
  };
  const best = (contenders: string[], metric?: string) => {
    const figures = contenders.map((contender) => of(contender, metric)).filter(Number.isFinite);
    return figures.length > 0 ? Math.min(...figures) : Number.NaN;
  };
  return { link, of, best };
}

/** A count, or three significant digits, or nothing for a figure that was not measured. */
export function formatFigure(value: number): string {
  if (Number.isNaN(value)) return "";
  return value >= 100 || Number.isInteger(value) ? value.toFixed(0) : value.toPrecision(3);
}
