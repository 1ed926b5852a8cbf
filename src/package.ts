import { readFileSync } from "node:fs";
import { join } from "node:path";

/** The path of a built file, such as a worker's entry, given relative to `dist/`. It holds in bundles too. */
export function builtFile(name: string): string {
  return join(import.meta.dirname, name);
}

export function packageVersion(): string {
  return JSON.parse(readFileSync(builtFile("../package.json"), "utf8")).version;
}
