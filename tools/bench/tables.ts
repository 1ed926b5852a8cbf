// Results as Markdown.
import { IMAGES } from "./catalog.js";
import { cellOf, formatFigure, type Results } from "./results.js";
import type { Cell, Suite } from "./types.js";

interface Column {
  head: string;
  cell: Cell;
}

/** A table of figures without its empty rows and columns. */
function table(corner: string, heads: string[], rows: [string, number[]][]): string[] {
  const filled = rows.filter(([, values]) => values.some((value) => !Number.isNaN(value)));
  if (filled.length === 0) return [];
  const used = <T>(cells: T[]) => cells.filter((_, index) => filled.some(([, values]) => !Number.isNaN(values[index])));
  const lines = [
    [corner, ...used(heads)],
    ["---", ...used(heads).map(() => "--:")],
    ...filled.map(([label, values]) => [label, ...used(values).map(formatFigure)]),
  ];
  return [lines.map((cells) => `| ${cells.join(" | ")} |`).join("\n")];
}

/** NaN unless every value was measured: a mean of some of the cells would mislead. */
function geometricMean(values: number[]): number {
  return Math.exp(values.reduce((sum, value) => sum + Math.log(value), 0) / values.length);
}

function figureTables(suite: Suite, columns: Column[]): string[] {
  const rows = (values: (id: string) => number[]) =>
    suite.contenders.map(({ id, label }): [string, number[]] => [label, values(id)]);
  if (columns.length === 1) {
    const [{ head, cell }] = columns;
    return table(
      head,
      Object.values(suite.metrics),
      rows((id) => Object.keys(suite.metrics).map((metric) => cell.of(id, metric))),
    );
  }
  const heads = columns.map(({ head }) => head);
  return Object.entries(suite.metrics).flatMap(([metric, caption]) =>
    table(
      caption,
      heads,
      rows((id) => columns.map(({ cell }) => cell.of(id, metric))),
    ),
  );
}

function ratioTable(suite: Suite, columns: Column[], images: number): string[] {
  const groups = columns.map(({ head, cell }) => ({ head, cells: [cell] }));
  const cells = columns.map(({ cell }) => cell);
  if (images > 1 && suite.links.length > 1) {
    for (const link of suite.links)
      groups.push({ head: `**${link}**`, cells: cells.filter((cell) => cell.link === link) });
  }
  if (columns.length > 1) groups.push({ head: "**all**", cells });
  return table(
    columns.length > 1 ? "Ratios, and **geometric means**" : "Ratios",
    groups.map(({ head }) => head),
    suite.ratios.map(({ label, value }) => [label, groups.map((group) => geometricMean(group.cells.map(value)))]),
  );
}

function section(results: Results, suite: Suite, title: string, images: string[]): string[] {
  const measured = images.filter((image) => results.rows.some((row) => row.suite === suite.id && row.image === image));
  if (measured.length === 0) return [];
  const columns = measured.flatMap((image) =>
    suite.links.map((link) => ({
      head: suite.links.length > 1 ? `${image} ${link}` : image,
      cell: cellOf(results, suite, image, link),
    })),
  );
  return [`### ${title}`, ...ratioTable(suite, columns, measured.length), ...figureTables(suite, columns)];
}

export function markdown(results: Results, suites: Suite[]): string {
  const sections = suites.flatMap((suite) => {
    const others = Object.keys(IMAGES).filter((image) => !suite.images.includes(image));
    return [
      ...section(results, suite, suite.title, suite.images),
      ...section(results, suite, `${suite.title}: other images`, others),
    ];
  });
  return `${[`Medians, on ${results.machine}. † goes through containerd.`, ...sections].join("\n\n")}\n`;
}
