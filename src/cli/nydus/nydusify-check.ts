import { checkFlags, runCheck } from "../check.js";
import { defineCommand } from "../command.js";
import { bothAccesses, nydusifyFlags } from "./nydusify-flags.js";

export default defineCommand({
  flags: nydusifyFlags(checkFlags),
  run(values) {
    const { target, source, platform } = values;
    return runCheck({ target, source, platform, ...bothAccesses(values) });
  },
});
