import { type ChildProcess, spawn } from "node:child_process";
import { builtFile } from "../package.js";

/** Starts a serving process, in a session of its own so that a Ctrl-C does not reach it. */
export function spawnServer(): ChildProcess {
  // With more threads, V8's compiler takes the cores from the program that is starting.
  const child = spawn(process.execPath, ["--v8-pool-size=1", builtFile("server.cjs")], {
    detached: true,
    stdio: ["ignore", "ignore", "ignore", "pipe"],
    env: serverEnvironment(),
  });
  // A failure to start shows as a missing `pid`.
  return child.on("error", () => {});
}

/** Given NODE_EXTRA_CA_CERTS, Node parses all its authorities before it runs anything. The server waits until TLS. */
function serverEnvironment(): NodeJS.ProcessEnv {
  const { NODE_EXTRA_CA_CERTS, ...rest } = process.env;
  return { ...rest, LAZULI_DEFERRED_CA_CERTS: NODE_EXTRA_CA_CERTS };
}
