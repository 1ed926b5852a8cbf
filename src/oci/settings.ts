import { readFileSync } from "node:fs";
import { LazuliError } from "../errors.js";

/** The text of a file of the operator's, such as a configuration or a certificate. */
export function readSettings(file: string): string {
  try {
    return new TextDecoder().decode(readFileSync(file));
  } catch (cause) {
    throw new LazuliError("USAGE", `${file} cannot be read (${(cause as NodeJS.ErrnoException).code})`, { cause });
  }
}
