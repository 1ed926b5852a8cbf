// `lazuli daemon`: nydusd's command line.
import { appendFileSync, readFileSync, renameSync, statSync } from "node:fs";
import { extname } from "node:path";
import { type BootstrapSpec, readConfig } from "../daemon/nydusd/config.js";
import { Daemon } from "../daemon/nydusd/daemon.js";
import { versionReport } from "../daemon/nydusd/reports.js";
import { describeError, LazuliError } from "../errors.js";
import { parsePathList } from "../format/paths.js";
import { jsonLog, LOG_LEVELS, type Log, type LogLevel } from "../log.js";
import { defineCommand, type Values } from "./command.js";

const IGNORED = "Accepted and ignored";

const flags = {
  mountpoint: { value: "DIR", short: "M", help: "fuse: the folder to mount on" },
  sock: { value: "SOCKET", help: "virtiofs: the vhost-user socket to serve" },
  bootstrap: { value: "FILE", short: "B", help: "The image to mount at the start" },
  config: { value: "FILE", short: "C", help: "Its back end and cache, in nydusd's JSON or TOML" },
  "localfs-dir": { value: "DIR", short: "D", help: "The folder that holds its blobs, in place of --config" },
  "virtual-mountpoint": { value: "PATH", short: "m", help: "Where it appears in the mount or the device (default: /)" },
  "prefetch-files": { value: "FILE", help: "Paths to fetch in the background, one a line" },
  apisock: { value: "SOCKET", short: "A", help: "Serve the API here" },
  id: { value: "NAME", help: "The name that the API reports" },
  supervisor: { value: "SOCKET", help: "The supervisor that steers handovers" },
  upgrade: { help: "Wait for the API's order to take the mounts over" },
  driver: {
    value: "NAME",
    choices: ["fuse", "erofs", "auto"],
    env: "LAZULI_DAEMON_DRIVER",
    help: "fuse: who serves the tree (or LAZULI_DAEMON_DRIVER; default: fuse)",
  },
  "log-level": { value: "LEVEL", short: "l", choices: ["trace", ...LOG_LEVELS], help: "Default: info" },
  "log-file": { value: "FILE", short: "L", help: "Log here, not to stderr" },
  "log-rotation-size": { value: "MB", help: "At this size, move the log to FILE.1" },
  "failover-policy": { value: "NAME", choices: ["resend", "flush", "none"], help: `${IGNORED}: reads always go on` },
  "fuse-threads": { value: "N", aliases: ["thread-num"], help: IGNORED },
  "rlimit-nofile": { value: "N", help: IGNORED },
  version: { short: "V", help: "Print the version" },
} as const;

type Given = Values<typeof flags>;

function usage(problem: string): LazuliError {
  return new LazuliError("USAGE", problem);
}

function readFile(path: string, flag: string): Buffer {
  try {
    return readFileSync(path);
  } catch (cause) {
    throw new LazuliError("USAGE", `--${flag} cannot be read: ${describeError(cause)}`, { cause });
  }
}

function logWriter({ "log-file": name, "log-rotation-size": megabytes = "0" }: Given): (line: string) => void {
  const limit = Number(megabytes) * 2 ** 20;
  if (!(limit >= 0)) throw usage(`--log-rotation-size takes a number of megabytes, not "${megabytes}"`);
  if (!name) {
    // Whoever started the daemon may end before it does.
    process.stderr.on("error", () => {});
    return (line) => process.stderr.write(line);
  }
  const file = extname(name) ? name : `${name}.log`;
  appendFileSync(file, "");
  return (line) => {
    try {
      appendFileSync(file, line);
      if (limit > 0 && statSync(file).size >= limit) renameSync(file, `${file}.1`);
    } catch {
      // A full disk must not end the mounts.
    }
  };
}

async function firstImage(given: Given, log: Log): Promise<BootstrapSpec | undefined> {
  const { bootstrap, config, "localfs-dir": dir, "prefetch-files": list } = given;
  if (!bootstrap) {
    if (list || dir) throw usage(`--${list ? "prefetch-files" : "localfs-dir"} needs --bootstrap`);
    if (!given.apisock) throw usage("there is nothing to serve without --bootstrap or --apisock");
    return undefined;
  }
  if (!config === !dir) throw usage("--bootstrap needs either --config or --localfs-dir");
  const text = config
    ? new TextDecoder().decode(readFile(config, "config"))
    : JSON.stringify({ version: 2, backend: { type: "localfs", localfs: { dir } } });
  const spec = await readConfig(text, config ?? "--localfs-dir", bootstrap, log);
  return { ...spec, prefetchPaths: list === undefined ? list : parsePathList(readFile(list, "prefetch-files")) };
}

function target({ mountpoint, sock, driver }: Given, mode: string) {
  if (mode !== "fuse" && mode !== "virtiofs") throw usage(`the mode "${mode}" is not supported; use fuse or virtiofs`);
  if (mode === "fuse" && mountpoint && !sock) return { mountpoint, driver };
  if (mode === "virtiofs" && sock && !mountpoint) return { socket: sock };
  throw usage(
    mode === "fuse" ? "fuse mode needs --mountpoint, not --sock" : "virtiofs mode needs --sock, not --mountpoint",
  );
}

export default defineCommand({
  operands: "[MODE]",
  flags,
  async run(given, [mode = "fuse"]) {
    if (given.version) {
      const { package_ver, git_commit } = versionReport();
      console.log(`Version: \t${package_ver}\nGit Commit: \t${git_commit}`);
      return;
    }
    const header = Object.keys(process.env).find((name) => name.startsWith("NYDUS_HEADER_"));
    if (header) throw usage(`the variable ${header} is not supported`);
    const write = logWriter(given);
    let current = jsonLog(given["log-level"] === "trace" ? "debug" : (given["log-level"] ?? "info"), write);
    const log: Log = (...event) => current(...event);
    const where = target(given, mode);
    const spec = await firstImage(given, log);
    const launching = Daemon.launch({
      target: where,
      image: spec && { spec, path: given["virtual-mountpoint"] ?? "/" },
      apiSocket: given.apisock,
      id: given.id,
      supervisor: given.supervisor,
      upgrade: given.upgrade,
      log,
      onLogLevel(level: LogLevel) {
        current = jsonLog(level, write);
      },
    });
    const signalled = new Promise((resolve) => {
      for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, resolve);
    });
    const daemon = await launching;
    await Promise.race([signalled, daemon.stopped]);
    await daemon.close();
  },
});
