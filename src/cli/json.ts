import { printable } from "../errors.js";

/** JSON that is safe on a terminal: `JSON.stringify` alone lets C1 and bidi controls through. */
export function printableJson(value: unknown, indent?: number): string {
  return JSON.stringify(value, null, indent).split("\n").map(printable).join("\n");
}
