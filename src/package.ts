import { readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";

/** The path of a built file, such as a worker's entry, given relative to `dist/`. It holds in bundles too. */
export function builtFile(name: string): string {
  return fileURLToPath(new URL(name, import.meta.url));
}

export function packageVersion(): string {
  return JSON.parse(readFileSync(builtFile("../package.json"), "utf8")).version;
}
