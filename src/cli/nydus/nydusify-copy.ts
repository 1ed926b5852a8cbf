import { printable } from "../../errors.js";
import { copy } from "../../oci/copy.js";
import { defineCommand } from "../command.js";
import { transferFlags } from "../transfer-flags.js";
import { ignored } from "./common.js";
import { bothAccesses, nydusifyFlags } from "./nydusify-flags.js";

const { source, target, platform, "all-platforms": allPlatforms } = transferFlags;

const referenceOf = (name: string) => name.replace(/^file:\/\//, "oci-archive:");

export default defineCommand({
  flags: nydusifyFlags({ source, target, platform, "all-platforms": allPlatforms, "push-chunk-size": ignored }),
  async run(values) {
    const { digest } = await copy({
      source: referenceOf(values.source),
      target: referenceOf(values.target),
      platforms: values.platform.flatMap((list) => list.split(",")),
      allPlatforms: values["all-platforms"],
      ...bothAccesses(values),
    });
    console.log(`Copied ${digest} to ${printable(values.target)}`);
  },
});
