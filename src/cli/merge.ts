import { merge } from "../convert/builder/merge.js";
import { LazuliError } from "../errors.js";
import { defineCommand } from "./command.js";
import { buildFlags, buildOptions, ignored, reportUnmatched, writeOutputJson } from "./nydus/common.js";

const HEX = /^[0-9a-f]{64}$/;
const COUNT = /^\d{1,15}$/;

export default defineCommand({
  operands: "BOOTSTRAP...",
  flags: {
    bootstrap: { value: "FILE", short: "B", required: true, help: "Where the merged bootstrap goes" },
    ...buildFlags,
    "blob-digests": { value: "HEX,...", help: "The SHA-256 of each layer's blob" },
    "blob-sizes": { value: "N,...", help: "The size of each" },
    "blob-toc-digests": { value: "HEX,...", help: "The SHA-256 of the table of contents of each" },
    "blob-toc-sizes": { value: "N,...", help: "The size of each table" },
    "original-blob-ids": { value: "HEX,...", help: "Ids to use in place of the files' names" },
    "blob-dir": { ...ignored, short: "D" },
  },
  async run(values, paths) {
    const list = (flag: `blob-${"" | "toc-"}${"digests" | "sizes"}` | "original-blob-ids", shape: RegExp) => {
      const items = values[flag]?.split(",").map((item) => item.trim().toLowerCase().replace("sha256:", ""));
      if (items && (items.length !== paths.length || !items.every((item) => shape.test(item)))) {
        const kind = shape === HEX ? "SHA-256 digest" : "number";
        throw new LazuliError("USAGE", `--${flag} takes one ${kind} for each of the ${paths.length} bootstraps`);
      }
      return items ?? [];
    };
    const [ids, digests, tocDigests] = (["original-blob-ids", "blob-digests", "blob-toc-digests"] as const).map(
      (flag) => list(flag, HEX),
    );
    const [sizes, tocSizes] = (["blob-sizes", "blob-toc-sizes"] as const).map((flag) => list(flag, COUNT).map(Number));
    const layers = paths.map((path, i) => {
      return { path, id: ids[i], digest: digests[i], size: sizes[i], tocDigest: tocDigests[i], tocSize: tocSizes[i] };
    });
    const result = await merge({ layers, bootstrap: values.bootstrap, ...(await buildOptions(values)) });
    reportUnmatched(result);
    await writeOutputJson(values["output-json"], values.bootstrap, result);
  },
});
