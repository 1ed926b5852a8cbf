import { printable } from "../errors.js";
import { copy } from "../oci/copy.js";
import type { Descriptor } from "../oci/types.js";
import { formatSize } from "../units.js";
import { defineCommand } from "./command.js";
import { printableJson } from "./json.js";
import { jsonFlag } from "./shared-flags.js";
import { transferFlags, transferOptions } from "./transfer-flags.js";

export default defineCommand({
  flags: { ...transferFlags, ...jsonFlag },
  async run(values) {
    const onBlob = ({ digest, size }: Descriptor) => console.error(`${digest.slice(0, 19)}  ${formatSize(size)}`);
    const copied = await copy({ ...transferOptions(values), onBlob: values.json ? undefined : onBlob });
    console.log(values.json ? printableJson(copied) : `Copied ${copied.digest} to ${printable(values.target)}`);
  },
});
