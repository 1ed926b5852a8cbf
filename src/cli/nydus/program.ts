import { packageVersion } from "../../package.js";
import { type Command, type CommandTable, defineGroup } from "../command.js";

/** Flags that Nydus's programs also take before their command. The first kind has a value. */
const LEADING_WITH_VALUE = /^(-l|-L|--log-level|--log-file)$/;
const LEADING_ALONE = /^(-D|--debug|--(debug|log-level|log-file)=.*)$/s;

/** One of Nydus's programs. Its callers look for `Version:` and a value that starts with "v". */
export function defineProgram(table: CommandTable): Command {
  return async (name, summary, args) => {
    let at = 0;
    while (LEADING_ALONE.test(args[at]) || LEADING_WITH_VALUE.test(args[at]))
      at += LEADING_ALONE.test(args[at]) ? 1 : 2;
    if (["--version", "-V", "-v"].includes(args[at])) {
      console.log(`Version: \tv${packageVersion()}-lazuli`);
      return 0;
    }
    return defineGroup(table)(name, summary, at < args.length ? [args[at], ...args.toSpliced(at, 1)] : []);
  };
}
