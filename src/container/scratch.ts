import { mkdtempSync } from "node:fs";
import { resolve } from "node:path";

/** A new private folder. It takes what a container writes, so it is not in /tmp, which is often memory. */
export function scratchFolder(): string {
  return mkdtempSync(resolve(process.env.TMPDIR || "/var/tmp", "lazuli-run-"));
}
