// Child processes that never outlive the test or benchmark that started them.
import { type ChildProcess, type SpawnOptions, spawn } from "node:child_process";
import { once } from "node:events";
import type { Readable } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";

export interface RunOptions extends Pick<SpawnOptions, "cwd" | "env"> {
  input?: string | Readable;
  timeoutMs?: number;
}

export interface Child {
  readonly process: ChildProcess;
  readonly pid: number;
  /** The exit status, or the name of the signal that ended it. */
  readonly exited: Promise<number | string>;
  stdout(): string;
  /** The last lines of both streams, for failure messages. */
  log(): string;
  /** Resolves as soon as stdout matches. Rejects if the child ends first. */
  printed(pattern: RegExp): Promise<RegExpExecArray>;
  /** Polls `ready` until it holds. Rejects if the child ends first. */
  until(ready: () => unknown, intervalMs?: number): Promise<void>;
  /** Sends `signal`, then SIGKILL if it lingers, and waits for the end. */
  stop(signal?: NodeJS.Signals): Promise<void>;
}

const LOG_BYTES = 4000;
const READY_MS = 120_000;
const LINGER_MS = 10_000;

/** Starts a program. The kernel kills it when this process ends, however that happens. */
export function start(argv: readonly string[], { input, timeoutMs, ...options }: RunOptions = {}): Child {
  const child = spawn("setpriv", ["--pdeathsig", "KILL", ...argv], {
    ...options,
    timeout: timeoutMs,
    killSignal: "SIGKILL",
  });
  let stdout = "";
  let log = "";
  let ended = false;
  child.stdout.setEncoding("utf8").on("data", (text) => {
    stdout += text;
  });
  for (const stream of [child.stdout, child.stderr.setEncoding("utf8")]) {
    stream.on("data", (text) => {
      log = (log + text).slice(-LOG_BYTES);
    });
  }
  // A program may exit without reading its input; its status tells the rest.
  child.stdin.on("error", () => {});
  if (typeof input === "object") input.pipe(child.stdin);
  else child.stdin.end(input);
  const exited = once(child, "exit").then(([code, signal]) => {
    ended = true;
    return code ?? signal;
  });
  const notReady = () => new Error(`${argv.join(" ")} ${ended ? "ended before it was" : "never got"} ready:\n${log}`);

  return {
    process: child,
    pid: child.pid as number,
    exited,
    stdout: () => stdout,
    log: () => log,
    printed: (pattern) =>
      new Promise((resolve, reject) => {
        const look = () => {
          const match = pattern.exec(stdout);
          if (match) resolve(match);
        };
        look();
        child.stdout.on("data", look);
        exited.then(() => sleep(20)).then(() => reject(notReady()), reject);
      }),
    async until(ready, intervalMs = 5) {
      const deadline = Date.now() + READY_MS;
      while (!(await ready())) {
        if (ended || Date.now() > deadline) throw notReady();
        await sleep(intervalMs);
      }
    },
    async stop(signal = "SIGTERM") {
      child.kill(signal);
      const timer = setTimeout(() => child.kill("SIGKILL"), LINGER_MS);
      await exited;
      clearTimeout(timer);
    },
  };
}

/** Waits for `child` to end and returns its stdout. Rejects, with the end of its output, if it fails. */
export async function finish(child: Child): Promise<string> {
  const [status] = await Promise.all([child.exited, once(child.process, "close")]);
  if (status === 0) return child.stdout();
  throw new Error(`${child.process.spawnargs.slice(3).join(" ")} ended with ${status}:\n${child.log()}`);
}

/** Runs a program to its end and returns its stdout. */
export function run(argv: readonly string[], options?: RunOptions): Promise<string> {
  return finish(start(argv, options));
}
