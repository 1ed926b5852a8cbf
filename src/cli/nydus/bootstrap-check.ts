import { readBootstrapFile } from "../../convert/builder/bootstraps.js";
import { printable } from "../../errors.js";
import { namedNodes } from "../../format/paths.js";
import { fromByteString } from "../../format/tree.js";
import { defineCommand } from "../command.js";
import { bootstrapOperand, builderLogFlags, buildFlags, ignored, writeOutputJson } from "./common.js";

export default defineCommand({
  operands: "[BOOTSTRAP]",
  flags: {
    bootstrap: { value: "FILE", short: "B", help: "The bootstrap, or a blob that has one inlined" },
    verbose: { short: "v", help: "List every path" },
    "output-json": buildFlags["output-json"],
    "blob-dir": { ...ignored, short: "D" },
    ...builderLogFlags,
  },
  async run(values, [operand]) {
    const path = bootstrapOperand(values.bootstrap, operand);
    const { tree, fsVersion } = await readBootstrapFile(path);
    if (values.verbose) for (const [name] of namedNodes(tree.root)) console.log(printable(fromByteString(name)));
    const blobs = tree.blobs.map(({ id }) => id);
    console.log(["The bootstrap is valid. It refers to these blobs:", ...blobs].join("\n"));
    await writeOutputJson(values["output-json"], path, { blobs, fsVersion, compressor: tree.compressor });
  },
});
