import { printable } from "../errors.js";

/** Rows as aligned columns of printable text, without a final newline. */
export function table(rows: string[][]): string {
  const cells = rows.map((row) => row.map(printable));
  const widths: number[] = [];
  for (const row of cells) for (const [i, cell] of row.entries()) widths[i] = Math.max(widths[i] ?? 0, cell.length);
  const line = (row: string[]) => row.map((cell, i) => cell.padEnd(widths[i])).join("  ");
  return cells.map((row) => line(row).trimEnd()).join("\n");
}
