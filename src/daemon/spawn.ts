import { type ChildProcess, spawn } from "node:child_process";
import { builtFile } from "../package.js";

/** Starts a serving process, in a session of its own so that a Ctrl-C does not reach it. */
export function spawnServer(): ChildProcess {
  const child = spawn(process.execPath, [builtFile("server.cjs")], {
    detached: true,
    stdio: ["ignore", "ignore", "ignore", "pipe"],
  });
  // A failure to start shows as a missing `pid`.
  return child.on("error", () => {});
}
