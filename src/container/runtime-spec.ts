// The OCI runtime configuration of a container: Docker's defaults, on the host's network.
import { hostname } from "node:os";
import { posix } from "node:path";
import { LazuliError } from "../errors.js";
import type { ImageConfig } from "../oci/types.js";
import type { ContainerOptions, Volume } from "./types.js";
import type { User } from "./user.js";

/** Docker's, less MKNOD: under crun there is no device cgroup to make it harmless. */
const CAPABILITIES =
  "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_BIND_SERVICE NET_RAW SETFCAP SETGID SETPCAP SETUID SYS_CHROOT"
    .split(" ")
    .map((name) => `CAP_${name}`);

const under = (folder: string, names: string) => names.split(" ").map((name) => `${folder}/${name}`);
const MASKED = [
  ...under("/proc", "acpi asound interrupts kcore keys latency_stats sched_debug scsi timer_list timer_stats"),
  ...under("/sys", "firmware devices/virtual/powercap"),
];
const READ_ONLY = under("/proc", "bus fs irq sys sysrq-trigger");

const SYSTEM_MOUNTS = [
  ["/proc", "proc", "nosuid,noexec,nodev"],
  ["/dev", "tmpfs", "nosuid,strictatime,mode=755,size=65536k"],
  ["/dev/pts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"],
  ["/dev/shm", "tmpfs", "nosuid,noexec,nodev,mode=1777,size=65536k"],
  ["/dev/mqueue", "mqueue", "nosuid,noexec,nodev"],
  ["/sys", "sysfs", "nosuid,noexec,nodev,ro"],
].map(([destination, type, options]) => ({ destination, type, source: type, options: options.split(",") }));

type Settings = NonNullable<ImageConfig["config"]>;

export function commandLine(image: Settings, { command = [], entrypoint }: ContainerOptions): string[] {
  const rest = command.length > 0 || entrypoint ? command : (image.Cmd ?? []);
  const args = [...(entrypoint ?? image.Entrypoint ?? []), ...rest];
  if (args.length > 0) return args;
  throw new LazuliError("USAGE", "the image names no command", { remedy: "Give one after '--'." });
}

function environment(image: Settings, user: User, { env = [], tty }: ContainerOptions): string[] {
  const defaults = [
    "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    `HOSTNAME=${hostname()}`,
    `HOME=${user.home}`,
    ...(tty ? ["TERM=xterm"] : []),
  ];
  const entries = [...defaults, ...(image.Env ?? []), ...env].filter((entry) => entry.indexOf("=") > 0);
  return [...new Map(entries.map((entry) => [entry.split("=", 1)[0], entry])).values()];
}

export function runtimeSpec(root: string, image: Settings, user: User, binds: Volume[], options: ContainerOptions) {
  const held = user.uid === 0 ? CAPABILITIES : [];
  const depth = ({ target }: Volume) => posix.resolve(target).split("/").length;
  return {
    ociVersion: "1.0.2",
    root: { path: root },
    process: {
      terminal: options.tty ?? false,
      user: { uid: user.uid, gid: user.gid, additionalGids: user.additionalGids },
      args: commandLine(image, options),
      env: environment(image, user, options),
      cwd: posix.resolve("/", options.workdir ?? image.WorkingDir ?? ""),
      capabilities: { bounding: CAPABILITIES, permitted: held, effective: held },
    },
    mounts: [
      ...SYSTEM_MOUNTS,
      // Outer ones first, so that none hides another.
      ...binds
        .toSorted((a, b) => depth(a) - depth(b))
        .map(({ source, target, readOnly }) => ({
          destination: target,
          type: "bind",
          source,
          options: ["rbind", "rprivate", readOnly ? "ro" : "rw"],
        })),
    ],
    linux: {
      namespaces: ["pid", "ipc", "uts", "mount"].map((type) => ({ type })),
      maskedPaths: MASKED,
      readonlyPaths: READ_ONLY,
    },
  };
}
