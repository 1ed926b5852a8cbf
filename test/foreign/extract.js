import { mkdir } from "node:fs/promises";
import { run } from "#tools/testbed/process.js";

/** Unpacks a tar with GNU tar, keeping all that it holds. */
export async function extract(tar, dir) {
  await mkdir(dir);
  const flags = ["--xattrs", "--xattrs-include=*", "--numeric-owner", "--warning=no-timestamp"];
  await run(["tar", ...flags, "-xpf", tar, "-C", dir]);
}
