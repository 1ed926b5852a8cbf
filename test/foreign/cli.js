import { mkdir } from "node:fs/promises";
import { builtFile } from "#src/package.js";
import { run } from "#tools/testbed/process.js";

export const LAZULI = [process.execPath, builtFile("lazuli.js")];

/** Unpacks a tar with GNU tar, keeping all that it holds. */
export async function extract(tar, dir) {
  await mkdir(dir);
  const flags = ["--xattrs", "--xattrs-include=*", "--numeric-owner", "--warning=no-timestamp"];
  await run(["tar", ...flags, "-xpf", tar, "-C", dir]);
}
