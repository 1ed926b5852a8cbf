import { builtFile } from "#src/package.js";

/** The command line that starts the built program. */
export const LAZULI = [process.execPath, builtFile("lazuli.cjs")];
