import { writeFile } from "node:fs/promises";
import { LazuliError } from "../../errors.js";
import { formatReference, parseReference } from "../../oci/reference.js";
import { defineCommand } from "../command.js";
import { conversionFlags, runConversion } from "../convert.js";
import { batchFlag, ignored, refuseBatches } from "./common.js";
import { bothAccesses, nydusifyFlags } from "./nydusify-flags.js";

const usage = (problem: string) => new LazuliError("USAGE", problem);

function withSuffix(source: string, suffix: string): string {
  const reference = parseReference(source);
  if (reference.digest) throw usage("--target-suffix needs a source with a tag, not a digest");
  return formatReference({ ...reference, tag: `${reference.tag ?? "latest"}${suffix}` });
}

export default defineCommand({
  flags: nydusifyFlags({
    source: { value: "REF", required: true, help: "The image to convert" },
    target: { value: "REF", help: "Where the result goes" },
    "target-suffix": { value: "TEXT", help: "Or what to add to the source's tag" },
    ...conversionFlags,
    prefetch: { ...conversionFlags.prefetch, env: "PREFETCH_PATTERNS" },
    "prefetch-path": { ...conversionFlags["prefetch-path"], env: "PREFETCH_DIR" },
    "chunk-size": { ...conversionFlags["chunk-size"], env: "FS_CHUNK_SIZE" },
    "chunk-dict-insecure": { help: "Do not verify the certificate of the dictionary's registry" },
    "source-archive": { value: "FILE", help: "Read the source from this OCI archive" },
    "target-archive": { value: "FILE", help: "Write the result to this OCI archive" },
    "output-json": { value: "FILE", help: "Write sizes and times here" },
    "fs-align-chunk": { help: "Always on" },
    ...batchFlag,
    "push-retry-count": ignored,
    "push-retry-delay": ignored,
  }),
  async run(values) {
    refuseBatches(values["batch-size"]);
    const { source, target, "target-suffix": suffix } = values;
    // An empty value, as from an unset variable, counts as none: an empty suffix would name the source itself.
    if (!target === !suffix) throw usage("give either --target or --target-suffix");
    const archive = (file?: string) => file && `oci-archive:${file}`;
    const started = process.hrtime.bigint();
    const result = await runConversion(values, {
      source: archive(values["source-archive"]) || source,
      target: archive(values["target-archive"]) || target || withSuffix(source, suffix as string),
      ...bothAccesses(values),
      chunkDictAccess: { plainHttp: values["plain-http"], insecure: values["chunk-dict-insecure"] },
    });
    if (values["output-json"] === undefined) return;
    // Pulling, converting and pushing are one stream, so all the time counts as converting.
    const times = {
      SourcePullElapsed: 0,
      ConversionElapsed: Number(process.hrtime.bigint() - started),
      TargetPushElapsed: 0,
    };
    const sizes = { SourceImageSize: result.sourceSize, TargetImageSize: result.targetSize };
    await writeFile(values["output-json"], JSON.stringify({ ...sizes, ...times }));
  },
});
