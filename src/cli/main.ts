import { describeError, hasCode } from "../errors.js";
import { packageVersion } from "../package.js";
import { removeTemporariesOnSignal } from "../temporary.js";
import commands from "./commands.js";

const SUMMARY = "Lazy loading for container images: mount at once, fetch only what is read.";

async function main(args: string[]): Promise<void> {
  removeTemporariesOnSignal();
  try {
    if (args[0] === "--version") console.log(`lazuli ${packageVersion()}`);
    else process.exitCode = await commands("lazuli", SUMMARY, args);
  } catch (error) {
    console.error(`lazuli: ${describeError(error)}`);
    process.exitCode = hasCode(error, "USAGE") ? 2 : 1;
  }
}

main(process.argv.slice(2));
