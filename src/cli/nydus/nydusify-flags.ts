// What the commands of `nydusify` share.
import type { AccessOptions } from "../../oci/types.js";
import type { Flags } from "../command.js";
import { accessFlags } from "../shared-flags.js";
import { transferFlags } from "../transfer-flags.js";
import { ignored } from "./common.js";

const WITHOUT_VARIABLE = ["platform", "all-platforms", "debug", "push-chunk-size", "prefetch-path"];

/** Adds the flags that all commands take. As in Nydus, a flag such as `--work-dir` falls back on `WORK_DIR`. */
export function nydusifyFlags<const F extends Flags>(own: F) {
  const flags = {
    ...own,
    "source-insecure": transferFlags["source-insecure"],
    "target-insecure": transferFlags["target-insecure"],
    "plain-http": accessFlags["plain-http"],
    "work-dir": ignored,
    "nydus-image": ignored,
    nydusd: ignored,
    "log-level": { ...ignored, short: "l" },
    "log-file": ignored,
    debug: { short: "D", help: "Ignored" },
  } as const;
  const entries = Object.entries(flags as Flags).map(([name, flag]) => {
    const env = name.toUpperCase().replaceAll("-", "_");
    return [name, WITHOUT_VARIABLE.includes(name) ? flag : { env, ...flag }];
  });
  return Object.fromEntries(entries) as typeof flags;
}

type AccessValues = Record<"source-insecure" | "target-insecure" | "plain-http", boolean>;

export function bothAccesses(values: AccessValues): Record<"sourceAccess" | "targetAccess", AccessOptions> {
  const plainHttp = values["plain-http"];
  return {
    sourceAccess: { plainHttp, insecure: values["source-insecure"] },
    targetAccess: { plainHttp, insecure: values["target-insecure"] },
  };
}
