import { constants } from "node:os";
import { runContainer } from "../container/run.js";
import type { Container } from "../container/types.js";
import { printable } from "../errors.js";
import type { ImageStats } from "../image/types.js";
import { formatSize } from "../units.js";
import { defineCommand } from "./command.js";
import { containerFlags, containerOptions } from "./container-flags.js";
import { mountFlags, mountSpec, stderrLog } from "./mount-flags.js";

const ENDING = ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"] as const;
const PASSED_ON = ["SIGUSR1", "SIGUSR2", "SIGWINCH"] as const;
/** Process 1 ignores a signal that it has no handler for, so this many Ctrl-Cs kill it. */
const INTERRUPTS = 3;

export default defineCommand({
  operands: "REF [-- CMD...]",
  flags: {
    interactive: { short: "i", help: "Pass on standard input" },
    tty: { short: "t", help: "Give the container a terminal" },
    ...containerFlags,
    stats: { help: "At the end, print what was fetched and waited for" },
    ...mountFlags,
  },
  async run(values, [reference, ...command]) {
    const stop = new AbortController();
    let container: Container | undefined;
    let interrupts = 0;
    const running = runContainer(mountSpec(reference, values), {
      ...containerOptions(values, command),
      interactive: values.interactive,
      tty: values.tty,
      driver: values.driver,
      stats: values.stats,
      log: stderrLog(values),
      signal: stop.signal,
      onStart(started) {
        container = started;
      },
    });
    for (const name of PASSED_ON) process.on(name, () => container?.kill(name));
    for (const name of ENDING) {
      process.on(name, () => {
        if (container && (name !== "SIGINT" || ++interrupts < INTERRUPTS)) container.kill(name);
        else stop.abort(128 + constants.signals[name]);
      });
    }
    try {
      const { status, stats } = await running;
      if (stats) process.stderr.write(formatStats(stats));
      return status;
    } catch (error) {
      if (stop.signal.aborted) return stop.signal.reason as number;
      throw error;
    }
  },
});

function formatStats(stats: ImageStats): string {
  const { fetchedBytes, requests, waitedMs, misses, reads, localBytes, totalBytes, slowest } = stats;
  const lines = [
    `fetched ${formatSize(fetchedBytes)} in ${requests} requests`,
    `waited ${Math.round(waitedMs)} ms, in ${misses} of ${reads} reads`,
    `cached ${formatSize(localBytes)} of ${formatSize(totalBytes)}`,
    ...slowest.map((file) => `${String(Math.round(file.waitedMs)).padStart(7)} ms  ${printable(file.path)}`),
  ];
  return `${lines.join("\n")}\n`;
}
