// A private containerd, 1.6 or 2.x, with all its files in one folder.
import { mkdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { stringify } from "smol-toml";
import { type Child, type RunOptions, run, start } from "./process.js";
import { accepts } from "./scratch.js";

export interface ContainerdOptions {
  /** Holds containerd, ctr and the shim. Default: those on PATH. */
  binDir?: string | undefined;
  /** A remote snapshotter to register. Start it first. */
  snapshotter?: { name: string; socket: string } | undefined;
  /** Turns the CRI plugin on, with `snapshotter` as its snapshotter. */
  sandboxImage?: string | undefined;
}

export interface Containerd {
  socket: string;
  configFile: string;
  child: Child;
  /** The command line of `ctr` for this containerd. */
  ctrCommand: string[];
  /** Runs `ctr` and returns its stdout. */
  ctr(args: string[], options?: RunOptions): Promise<string>;
  stop(): Promise<void>;
}

export const GO_ARCH = process.arch === "x64" ? "amd64" : process.arch;

function configuration(dir: string, socket: string, { snapshotter, sandboxImage }: ContainerdOptions) {
  const name = snapshotter?.name ?? "overlayfs";
  const cri = "io.containerd.grpc.v1.cri";
  return {
    version: 2,
    root: join(dir, "root"),
    state: join(dir, "state"),
    grpc: { address: socket },
    disabled_plugins: ["io.containerd.nri.v1.nri", ...(sandboxImage ? [] : [cri])],
    ...(snapshotter && {
      proxy_plugins: {
        [name]: {
          type: "snapshot",
          address: snapshotter.socket,
          exports: { enable_remote_snapshot_annotations: "true" },
        },
      },
    }),
    plugins: {
      "io.containerd.internal.v1.opt": { path: join(dir, "opt") },
      ...(snapshotter && {
        "io.containerd.transfer.v1.local": {
          unpack_config: [name, "overlayfs"].map((each) => ({ platform: `linux/${GO_ARCH}`, snapshotter: each })),
        },
      }),
      ...(sandboxImage && {
        [cri]: {
          sandbox_image: sandboxImage,
          // Lowering the score takes CAP_SYS_RESOURCE, which containers and small VMs may lack.
          restrict_oom_score_adj: true,
          cni: { bin_dir: join(dir, "cni"), conf_dir: join(dir, "cni") },
          containerd: {
            snapshotter: name,
            disable_snapshot_annotations: false,
            // containerd 2.x carries the two settings above into its own format only if it finds this table.
            runtimes: { runc: { runtime_type: "io.containerd.runc.v2" } },
          },
        },
      }),
    },
  };
}

export async function startContainerd(dir: string, options: ContainerdOptions = {}): Promise<Containerd> {
  const [socket, configFile] = [join(dir, "containerd.sock"), join(dir, "containerd.toml")];
  await mkdir(dir, { recursive: true });
  await writeFile(configFile, stringify(configuration(dir, socket, options)));
  const { binDir = "" } = options;
  const env = { ...process.env, PATH: [binDir, process.env.PATH].filter(Boolean).join(":") };
  const child = start(["containerd", "--config", configFile], { env });
  const ctrCommand = [join(binDir, "ctr"), "--address", socket];
  const ctr = (args: string[], runOptions?: RunOptions) => run([...ctrCommand, ...args], runOptions);
  await child.until(() => accepts(socket));
  await ctr(["version"]);
  return { socket, configFile, child, ctrCommand, ctr, stop: () => child.stop() };
}
