// Files and folders that must not outlive this process, even if it exits or is interrupted in the middle of a job.
import { rmSync } from "node:fs";

const SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP"] as const;

const paths = new Set<string>();
let ownsSignals = false;
let watching = false;

/** Removes `path` if it is still there. A failure is dropped, since it would hide the job's own result. */
export function removeTemporary(path: string): void {
  paths.delete(path);
  try {
    rmSync(path, { recursive: true, force: true, maxRetries: 3 });
  } catch {}
}

function removeAll(): void {
  for (const path of paths) removeTemporary(path);
}

/** A command that handles the signal ends in its own way. */
function onSignal(name: NodeJS.Signals): void {
  if (process.listenerCount(name) > 1) return;
  removeAll();
  process.off(name, onSignal).kill(process.pid, name);
}

/** Returns `path`, which goes at `removeTemporary` or else with the process. */
export function temporary(path: string): string {
  if (!watching) {
    // The listeners stay: Node drops a signal that is on its way to one that is removed.
    process.on("exit", removeAll);
    if (ownsSignals) for (const name of SIGNALS) process.prependListener(name, onSignal);
    watching = true;
  }
  paths.add(path);
  return path;
}

/** For the command line. The library leaves signals to the program that uses it. */
export function removeTemporariesOnSignal(): void {
  ownsSignals = true;
}
