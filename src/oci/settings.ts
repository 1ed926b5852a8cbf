import { readFileSync } from "node:fs";
import { LazuliError } from "../errors.js";

export function unreadable(file: string, cause: unknown): never {
  throw new LazuliError("USAGE", `${file} cannot be read (${(cause as NodeJS.ErrnoException).code})`, { cause });
}

/** A file that the operator named. */
export function readGivenFile(file: string): Buffer {
  try {
    return readFileSync(file);
  } catch (cause) {
    return unreadable(file, cause);
  }
}

/** The text of such a file: a configuration or a certificate. */
export function readSettings(file: string): string {
  return new TextDecoder().decode(readGivenFile(file));
}
