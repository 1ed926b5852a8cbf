import { mkdir, readFile, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { hasCode, LazuliError, printable } from "../errors.js";
import { builtFile } from "../package.js";
import { defineCommand } from "./command.js";

/** Each launcher, and the command that it runs. */
const LAUNCHERS = { nydusify: "nydusify", "nydus-image": "nydus-image", nydusd: "daemon" };
const HEADER = "#!/bin/sh\n# Written by 'lazuli link'.\n";

const quoted = (word: string) => `'${word.replaceAll("'", "'\\''")}'`;

async function isForeign(path: string): Promise<boolean> {
  try {
    return (await readFile(path)).toString("latin1", 0, HEADER.length) !== HEADER;
  } catch (error) {
    if (hasCode(error, "ENOENT")) return false;
    throw error;
  }
}

export default defineCommand({
  operands: "DIR",
  flags: { force: { help: "Replace programs of these names that are not Lazuli's" } },
  async run({ force }, [dir]) {
    const launchers = Object.entries(LAUNCHERS).map(([name, command]) => ({ path: join(dir, name), command }));
    for (const { path } of launchers) {
      if (force || !(await isForeign(path))) continue;
      throw new LazuliError("BUSY", `${path} is another program`, { remedy: "Use another folder, or --force." });
    }
    await mkdir(dir, { recursive: true });
    for (const { path, command } of launchers) {
      // Whole paths, so that a launcher works wherever it is copied and whatever PATH holds.
      const words = [process.execPath, builtFile("lazuli.cjs"), command].map(quoted);
      await rm(path, { force: true });
      await writeFile(path, `${HEADER}exec ${words.join(" ")} "$@"\n`, { mode: 0o755 });
      console.log(printable(path));
    }
  },
});
