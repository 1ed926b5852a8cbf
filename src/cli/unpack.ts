import { resolve } from "node:path";
import { tarImage } from "../convert/unpack.js";
import { LazuliError } from "../errors.js";
import { readSettings } from "../oci/settings.js";
import type { Backend } from "../oci/types.js";
import { defineCommand, type Values } from "./command.js";
import { bootstrapOperand, builderLogFlags } from "./nydus/common.js";
import { withImage, writeOut } from "./reading.js";
import { cacheOptions, imageFlags, imageSpec } from "./shared-flags.js";

const flags = {
  output: { value: "FILE", required: true, help: "Where the tar goes; - for stdout" },
  ...imageFlags,
  bootstrap: { value: "FILE", short: "B", help: "Read this bootstrap, with blobs from one of the next three" },
  blob: { value: "FILE", short: "b", help: "Its only blob" },
  "blob-dir": { value: "DIR", short: "D", help: "The folder of its blobs" },
  "backend-type": { value: "TYPE", help: "A back end, as nydusd names them" },
  "backend-config": { value: "JSON", help: "The back end's settings" },
  "backend-config-file": { value: "FILE", help: "Or a file with them" },
  ...builderLogFlags,
} as const;

async function backendOf(values: Values<typeof flags>): Promise<Backend | undefined> {
  const { blob, "blob-dir": dir, "backend-type": type, "backend-config-file": file } = values;
  if (blob !== undefined) return { type: "localfs", dirs: [], blobFile: resolve(blob) };
  if (dir !== undefined) return { type: "localfs", dirs: [resolve(dir)] };
  if (type === undefined) return undefined;
  const { parseBackend } = await import("../daemon/nydusd/backend.js");
  const settings = file === undefined ? (values["backend-config"] ?? "{}") : readSettings(file);
  return parseBackend(type, settings, file ?? "--backend-config");
}

export default defineCommand({
  operands: "[REF]",
  flags,
  async run(values, [operand]) {
    const backend = await backendOf(values);
    if (!backend && (operand === undefined || values.bootstrap !== undefined)) {
      throw new LazuliError("USAGE", "name an image, or a bootstrap with --blob, --blob-dir or --backend-type");
    }
    const spec = backend
      ? {
          origin: { bootstrap: resolve(bootstrapOperand(values.bootstrap, operand)), backend },
          ...cacheOptions(values),
        }
      : imageSpec(operand, values);
    await withImage(spec, (image) => writeOut(tarImage(image), values.output));
  },
});
