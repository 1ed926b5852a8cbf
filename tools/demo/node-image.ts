// An ordinary image made of this machine's own Node.js.
import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { putPlainImage } from "../testbed/plain-image.js";
import { run } from "../testbed/process.js";
import type { Registry } from "../testbed/registry.js";

const { sharedObjects } = process.report.getReport() as { sharedObjects: string[] };
const libraries = sharedObjects.filter((path) => path.startsWith("/") && !path.endsWith(".node"));

/** What `node -v` opens. */
export const PROGRAM_FILES = [process.execPath, ...libraries];

/** Runs the `node -v` of the tree at `root` with that tree's own loader and libraries, which needs no privilege. */
export async function nodeVersion(root: string): Promise<string> {
  const loader = libraries.find((path) => basename(path).startsWith("ld-"));
  const folders = new Set(libraries.map((path) => join(root, dirname(path))));
  const loading = loader ? [join(root, loader), "--library-path", [...folders].join(":")] : [];
  return (await run([...loading, join(root, process.execPath), "-v"])).trim();
}

/** Stores the image as `node:latest`, and returns its one layer. */
export async function putNodeImage(registry: Registry, dir: string): Promise<{ digest: string; size: number }> {
  const prefix = dirname(dirname(process.execPath));
  const extras = ["include/node", "lib/node_modules/npm"].map((path) => join(prefix, path)).filter(existsSync);
  const file = join(dir, "layer.tar");
  await run([
    "tar",
    "-cf",
    file,
    "--dereference",
    "-C",
    "/",
    ...[...PROGRAM_FILES, ...extras].map((path) => `.${path}`),
  ]);
  return putPlainImage(registry, "node", await readFile(file), [process.execPath, "-v"]);
}
