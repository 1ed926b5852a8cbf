import { type CheckOptions, check } from "../convert/check/check.js";
import { LazuliError, printable } from "../errors.js";
import { formatSize } from "../units.js";
import { defineCommand } from "./command.js";
import { printableJson } from "./json.js";
import { accessFlags, accessOptions, imageFlags, jsonFlag } from "./shared-flags.js";

const MOST_SHOWN = 50;

export const checkFlags = {
  target: { value: "REF", required: true, help: "The lazy image to check" },
  source: { value: "REF", help: "An ordinary image whose tree it must equal" },
  platform: imageFlags.platform,
} as const;

export async function runCheck(options: CheckOptions, json = false): Promise<void> {
  const result = await check(options);
  const { differences, entries, chunks, blobs, storedBytes } = result;
  if (json) console.log(printableJson(result, 2));
  else for (const line of differences.slice(0, MOST_SHOWN)) console.log(printable(line));
  if (differences.length > 0) {
    throw new LazuliError("DIGEST_MISMATCH", `differences from ${options.source}: ${differences.length}`);
  }
  if (json) return;
  const counts = `entries: ${entries}, chunks: ${chunks}, blobs: ${blobs}, stored: ${formatSize(storedBytes)}`;
  const compared = options.source === undefined ? "" : ` and equals ${options.source}`;
  console.log(printable(`${options.target} is intact${compared} (${counts})`));
}

export default defineCommand({
  flags: { ...checkFlags, ...accessFlags, ...jsonFlag },
  run(values) {
    const { target, source, platform } = values;
    const access = accessOptions(values);
    return runCheck({ target, source, platform, targetAccess: access, sourceAccess: access }, values.json);
  },
});
