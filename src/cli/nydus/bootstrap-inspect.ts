import { readBootstrapFile } from "../../convert/builder/bootstraps.js";
import { namedNodes } from "../../format/paths.js";
import { fromByteString, type Tree } from "../../format/tree.js";
import { defineCommand } from "../command.js";
import { printableJson } from "../json.js";
import { bootstrapOperand, builderLogFlags, ignored } from "./common.js";

const REQUESTS = {
  stats: ({ root }: Tree) => ({ inodes_count: [...namedNodes(root)].length }),
  blobs: ({ blobs }: Tree) =>
    blobs.map(({ id, deviceSize, storedSize }) => ({
      blob_id: id,
      readahead_offset: 0,
      readahead_size: 0,
      decompressed_size: deviceSize,
      compressed_size: storedSize,
    })),
  prefetch({ root, prefetch }: Tree) {
    const paths = new Map([...namedNodes(root)].reverse().map(([path, node]) => [node, fromByteString(path)]));
    return prefetch.map((node) => ({ path: paths.get(node) }));
  },
};

export default defineCommand({
  operands: "[BOOTSTRAP]",
  flags: {
    request: {
      value: "NAME",
      short: "R",
      required: true,
      choices: ["stats", "blobs", "prefetch"],
      help: "What to print",
    },
    bootstrap: { value: "FILE", short: "B", help: "The bootstrap, or a blob that has one inlined" },
    "blob-dir": { ...ignored, short: "D" },
    ...builderLogFlags,
  },
  async run(values, [operand]) {
    const { tree } = await readBootstrapFile(bootstrapOperand(values.bootstrap, operand));
    console.log(printableJson(REQUESTS[values.request](tree)));
  },
});
