import { buffer } from "node:stream/consumers";
import { setFlagsFromString } from "node:v8";
import { optimize } from "../container/optimize.js";
import { convert } from "../convert/convert.js";
import type { ConvertOptions, ConvertResult } from "../convert/options.js";
import { LazuliError, printable } from "../errors.js";
import { parsePathList } from "../format/paths.js";
import { parseRecording } from "../format/recording.js";
import { readGivenFile } from "../oci/settings.js";
import { formatSize, parseSize } from "../units.js";
import { defineCommand, type Values } from "./command.js";
import { printableJson } from "./json.js";
import { layerProgress } from "./layer-progress.js";
import { describePack } from "./pack-report.js";
import { accessFlags, accessOptions, cacheFlags, cacheOptions, jsonFlag } from "./shared-flags.js";

/** The flags that say what to make, which `nydusify convert` shares. */
export const conversionFlags = {
  platform: { value: "OS/ARCH", help: "The platforms to convert, with commas between (default: this host's)" },
  "all-platforms": { help: "Convert every platform of an index" },
  prefetch: { aliases: ["prefetch-patterns"], help: "Read paths from stdin, which mounts fetch in the background" },
  "prefetch-path": { value: "PATH", multiple: true, aliases: ["prefetch-dir"], help: "Add one such path" },
  "oci-ref": { help: "Write only an index into the original gzip layers (ZRAN)" },
  compressor: { value: "NAME", choices: ["zstd", "lz4_block", "gzip", "none"], help: "Default: zstd" },
  "chunk-size": { value: "SIZE", aliases: ["fs-chunk-size"], help: "A power of two from 4K to 16M (default: 1M)" },
  "fs-version": { value: "N", choices: ["6", "5"], help: "The RAFS version (default: 6)" },
  "chunk-dict": { value: "REF", help: "Refer to this lazy image's chunks rather than store them again" },
  oci: { help: "Use OCI media types even if the source has Docker's" },
  "with-referrer": { help: "Make the lazy image a referrer of its source" },
  "merge-platform": { aliases: ["multi-platform"], help: "Write an index of both the source and the lazy image" },
  reverse: { help: "Turn a lazy image back into an ordinary one, with one layer" },
} as const;

/** It reads stdin if the flags say so, and shows progress and notes on stderr. */
async function conversionOptions(values: Values<typeof conversionFlags>) {
  const chunkSize = values["chunk-size"];
  const listed = values.prefetch ? parsePathList(await buffer(process.stdin)) : [];
  const progress = layerProgress(process.stderr);
  if (values.prefetch && listed.length === 0) progress.onNote("--prefetch found no path on stdin");
  return {
    platform: values.platform,
    allPlatforms: values["all-platforms"],
    prefetchPaths: [...values["prefetch-path"].map((path) => path.trim()).filter(Boolean), ...listed],
    ociRef: values["oci-ref"],
    compressor: values.compressor,
    chunkSize: chunkSize === undefined ? undefined : parseSize(chunkSize, "--chunk-size"),
    fsVersion: values["fs-version"] === "5" ? 5 : 6,
    chunkDict: values["chunk-dict"],
    oci: values.oci,
    withReferrer: values["with-referrer"],
    mergePlatform: values["merge-platform"],
    ...progress,
  } satisfies Partial<ConvertOptions>;
}

async function runReverse(values: Values<typeof conversionFlags>, places: ConvertOptions): Promise<ConvertResult> {
  const applicable = ["reverse", "platform", "all-platforms", "oci"];
  for (const name of Object.keys(conversionFlags) as (keyof typeof conversionFlags)[]) {
    const isGiven = [values[name]].flat().some(Boolean);
    if (isGiven && !applicable.includes(name)) throw new LazuliError("USAGE", `--${name} does not go with --reverse`);
  }
  const { reverse } = await import("../convert/reverse.js");
  return reverse({ ...places, platform: values.platform, allPlatforms: values["all-platforms"] });
}

/** Converts as the flags say, and prints the result. */
export async function runConversion(values: Values<typeof conversionFlags>, places: ConvertOptions, json = false) {
  // The time goes to the codecs. V8's background marking and inlining would take more from them than they give back.
  setFlagsFromString("--no-incremental-marking --no-turbo-inlining");
  const result = await (values.reverse
    ? runReverse(values, places)
    : convert({ ...places, ...(await conversionOptions(values)) }));
  const sizes = `${formatSize(result.targetSize)} from ${formatSize(result.sourceSize)}`;
  console.log(json ? printableJson(result) : `${printable(places.target)} ${result.descriptor.digest} (${sizes})`);
  return result;
}

export default defineCommand({
  flags: {
    source: { value: "REF", required: true, help: "The image to convert" },
    target: { value: "REF", required: true, help: "Where the lazy image goes" },
    recording: { value: "FILE", help: "Add the start-up pack of a recording that 'optimize' saved" },
    ...conversionFlags,
    ...accessFlags,
    ...cacheFlags,
    ...jsonFlag,
  },
  async run(values) {
    const { source, target } = values;
    const access = accessOptions(values);
    const places = { source, target, sourceAccess: access, targetAccess: access, ...cacheOptions(values) };
    if (values.recording === undefined) {
      await runConversion(values, places, values.json);
      return;
    }
    if (values.reverse) throw new LazuliError("USAGE", "--recording and --reverse exclude each other");
    const recording = parseRecording(readGivenFile(values.recording), values.recording);
    const packed = await optimize({ ...places, ...(await conversionOptions(values)), recording });
    console.log(values.json ? printableJson(packed) : describePack(target, packed));
  },
});
