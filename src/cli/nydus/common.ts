// What the Nydus spellings share.
import { writeFile } from "node:fs/promises";
import { buffer } from "node:stream/consumers";
import type { BuildResult } from "../../convert/builder/bootstraps.js";
import { LazuliError, printable } from "../../errors.js";
import { parsePathList } from "../../format/paths.js";
import { packageVersion } from "../../package.js";
import type { Flag } from "../command.js";

/** For a flag of Nydus's that cannot change the result here. */
export const ignored = { value: "VALUE", help: "Ignored" } as const;

export const builderLogFlags = {
  "log-level": { ...ignored, short: "l" },
  "log-file": { ...ignored, short: "L" },
} as const;

export const batchFlag = {
  "batch-size": { value: "0", help: "Only 0: Lazuli reads batches, but builds none" },
} as const;

export function unsupported(flag: string, remedy?: string): LazuliError {
  return new LazuliError("USAGE", `the flag ${flag} is not supported`, { remedy });
}

export function refuseBatches(size: string | undefined): void {
  if (Number(size ?? 0) !== 0) throw unsupported(`--batch-size ${size}`, "Leave it out.");
}

export const buildFlags = {
  "prefetch-policy": {
    value: "NAME",
    choices: ["none", "fs", "blob"],
    help: "With fs or blob, read paths to prefetch from stdin (default: none)",
  },
  "parent-bootstrap": { value: "FILE", help: "Lay the result over this bootstrap" },
  "chunk-dict": { value: "FILE", help: "A bootstrap whose chunks are referred to rather than stored again" },
  "output-json": { value: "FILE", short: "J", help: "Write the ids of the blobs here" },
  ...builderLogFlags,
} as const satisfies Record<string, Flag>;

interface BuildValues {
  "prefetch-policy": string | undefined;
  "parent-bootstrap": string | undefined;
  "chunk-dict": string | undefined;
}

export async function buildOptions(values: BuildValues) {
  const hinted = (values["prefetch-policy"] ?? "none") !== "none";
  return {
    prefetchPaths: hinted ? parsePathList(await buffer(process.stdin)) : [],
    parentBootstrap: values["parent-bootstrap"],
    chunkDict: values["chunk-dict"]?.replace(/^bootstrap=/, ""),
  };
}

export function reportUnmatched({ unmatched }: BuildResult): void {
  for (const path of unmatched) console.error(printable(`lazuli: the prefetch path ${path} matches nothing`));
}

/** The file that `--output-json` names, in the shape that Nydus's converters read. */
export async function writeOutputJson(
  path: string | undefined,
  bootstrap = "",
  result: Omit<BuildResult, "unmatched">,
) {
  if (path === undefined) return;
  const { blobs, fsVersion, compressor } = result;
  const nothing = { external_bootstrap: "", external_blobs: [], trace: {} };
  const output = {
    version: `v${packageVersion()}`,
    bootstrap,
    blobs,
    ...nothing,
    fs_version: `${fsVersion}`,
    compressor,
  };
  await writeFile(path, JSON.stringify(output, null, 2));
}

/** A bootstrap, named by `--bootstrap` or by the operand. */
export function bootstrapOperand(flag: string | undefined, operand: string | undefined): string {
  const path = flag ?? operand;
  if (path === undefined || (flag && operand)) throw new LazuliError("USAGE", "name exactly one bootstrap");
  return path;
}
