// Runs a bundle with crun or runc.
import { execFile, spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { accessSync, closeSync, constants as fs, readFileSync } from "node:fs";
import { Socket } from "node:net";
import { constants } from "node:os";
import { basename, join, resolve } from "node:path";
import { createInterface } from "node:readline";
import { isatty } from "node:tty";
import { LazuliError } from "../errors.js";
import { pipe } from "../native/syscalls.js";
import type { Container, ContainerOptions } from "./types.js";

/** The path of the program `name`, if the host has it. */
export function findProgram(name: string): string | undefined {
  const folders = name.includes("/") ? ["."] : [...(process.env.PATH ?? "").split(":"), "/usr/sbin"].filter(Boolean);
  return folders
    .map((folder) => resolve(folder, name))
    .find((path) => {
      try {
        accessSync(path, fs.X_OK);
        return true;
      } catch {
        return false;
      }
    });
}

/** crun starts sooner, but refuses a host whose controllers are split between cgroup v1 and v2. */
export function findRuntime(name?: string): string {
  const usable = readOrEmpty("/sys/fs/cgroup/unified/cgroup.controllers").trim() ? ["runc"] : ["crun", "runc"];
  const wanted = name ? [name] : usable;
  for (const program of wanted) {
    const found = findProgram(program);
    if (found) return found;
  }
  const remedy = `Install it (on Debian and Ubuntu: apt install ${usable[0]}).`;
  throw new LazuliError("HOST", `this host has no container runtime (${wanted.join(" or ")})`, { remedy });
}

/** The runtime joins the container's terminal to one of the streams that `runBundle` passes on. */
export function checkTerminal({ interactive, onLine }: ContainerOptions): void {
  const passedOn = [...(interactive ? [0] : []), ...(onLine ? [] : [1, 2])];
  if (passedOn.some(isatty)) return;
  throw new LazuliError("USAGE", "-t needs a terminal, and this command is not attached to one", {
    remedy: "Leave out -t.",
  });
}

/** Real pipes: a program cannot open /dev/stdout if that is a socket, as Node's own are. */
function linePipe(onLine: (line: string) => void) {
  const [readEnd, writeEnd] = pipe();
  const lines = createInterface({ input: new Socket({ fd: readEnd, writable: false }), crlfDelay: Infinity });
  return { fd: writeEnd, drained: once(lines.on("line", onLine), "close") };
}

export function runBundle(runtime: string, bundle: string, { interactive, onLine }: ContainerOptions): Container {
  const id = `lazuli-${randomUUID()}`;
  const [logFile, pidFile] = [join(bundle, "log"), join(bundle, "pid")];
  // No limits are set, so a cgroup would only cost time. runc cannot do without one.
  const cgroups = basename(runtime).includes("crun") ? ["--cgroup-manager=disabled"] : [];
  const global = ["--root", join(bundle, "state"), "--log", logFile, "--log-format", "json", ...cgroups];
  const control = (...args: string[]) => new Promise((done) => execFile(runtime, [...global, ...args], done));
  const pipes = onLine && (["stdout", "stderr"] as const).map((stream) => linePipe((line) => onLine(line, stream)));
  // In a session of its own, it gets a Ctrl-C once, from us.
  const child = spawn(runtime, [...global, "run", "--pid-file", pidFile, "--bundle", bundle, id], {
    detached: true,
    stdio: [interactive ? "inherit" : "ignore", ...(pipes?.map(({ fd }) => fd) ?? (["inherit", "inherit"] as const))],
  });
  for (const { fd } of pipes ?? []) closeSync(fd);

  async function wait(): Promise<number> {
    const [status, signal] = (await once(child, "exit")) as [number, NodeJS.Signals | null];
    if (signal) await control("delete", "--force", id);
    await Promise.all(pipes?.map(({ drained }) => drained) ?? []);
    if (signal) return 128 + constants.signals[signal];
    return status !== 0 && !readOrEmpty(pidFile) ? failureStatus(readOrEmpty(logFile)) : status;
  }

  // The runtime passes on every signal but this one, which ends the runtime and leaves the container to `wait`.
  return { exited: wait(), kill: (signal) => void child.kill(signal) };
}

function readOrEmpty(path: string): string {
  try {
    return readFileSync(path, "utf8");
  } catch {
    return "";
  }
}

/** Docker's statuses for a container that never started. The runtime has printed the cause. */
function failureStatus(log: string): number {
  if (!/exec/.test(log)) return 125;
  return /not found|no such file/i.test(log) ? 127 : 126;
}
