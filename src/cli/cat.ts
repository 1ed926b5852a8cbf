import { streamFile } from "../image/files.js";
import { defineCommand } from "./command.js";
import { withImage, writeOut } from "./reading.js";
import { imageFlags, imageSpec } from "./shared-flags.js";

export default defineCommand({
  operands: "REF PATH",
  flags: imageFlags,
  run: (values, [reference, path]) =>
    withImage(imageSpec(reference, values), (image) => writeOut(streamFile(image, path))),
});
