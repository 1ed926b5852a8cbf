// Whether containerd is set up to use the snapshotter.
import { execFile } from "node:child_process";
import { existsSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { parse } from "smol-toml";
import { type Check, lacks } from "../container/doctor.js";
import { describeError, hasCode } from "../errors.js";
import { readSettings } from "../oci/settings.js";
import { DEFAULT_CONTAINERD_ADDRESS, socketPath } from "./defaults.js";
import { snapshotterStatus } from "./index.js";

interface ImageSettings {
  snapshotter?: string;
  disable_snapshot_annotations?: boolean;
}

interface Config {
  root: string;
  grpc?: { address?: string };
  proxy_plugins?: Record<string, { type: string; address: string; exports?: Record<string, string> }>;
  plugins?: {
    "io.containerd.server.v1.grpc"?: { address?: string };
    "io.containerd.grpc.v1.cri"?: { containerd?: ImageSettings };
    "io.containerd.cri.v1.images"?: ImageSettings;
    "io.containerd.transfer.v1.local"?: { unpack_config?: { snapshotter: string }[] };
  };
}

const SEE_DOCS = "See docs/containerd.md.";

/** containerd itself merges the defaults and imports, and reads older versions of the file. */
async function effectiveConfig(file: string | undefined) {
  if (file) readSettings(file);
  const containerd = async (...args: string[]) => (await promisify(execFile)("containerd", args)).stdout;
  const [banner, dump] = await Promise.all([
    containerd("--version"),
    containerd(...(file ? ["--config", file] : []), "config", "dump"),
  ]);
  const [version, major, minor] = /(\d+)\.(\d+)\.\d+/.exec(banner) ?? ["of an unknown version", "2", "1"];
  const config = parse(dump) as unknown as Config;
  return { version, config, transferCanBeLazy: Number(major) * 1000 + Number(minor) >= 2001 };
}

function ourPlugin({ proxy_plugins = {} }: Config) {
  const plugins = Object.entries(proxy_plugins).map(([name, plugin]) => ({ name, ...plugin }));
  const snapshotters = plugins.filter(({ type }) => type === "snapshot");
  const named = (word: string) => snapshotters.find(({ name, address }) => `${name} ${address}`.includes(word));
  return named("lazuli") ?? named("nydus") ?? snapshotters.at(0);
}

async function probeSnapshotter(address: string, config: Config): Promise<string> {
  const { pid, containerdAddress } = await snapshotterStatus(address);
  const configured = config.plugins?.["io.containerd.server.v1.grpc"]?.address ?? config.grpc?.address;
  const expected = socketPath(configured || DEFAULT_CONTAINERD_ADDRESS);
  if (containerdAddress !== expected) {
    lacks(`it looks for containerd at ${containerdAddress}`, `Start it with --containerd-address ${expected}.`);
  }
  return `process ${pid} on ${address}`;
}

function probeCri(name: string, { plugins }: Config): string {
  const cri = plugins?.["io.containerd.cri.v1.images"] ?? plugins?.["io.containerd.grpc.v1.cri"]?.containerd;
  if (cri?.snapshotter !== name) lacks(`CRI uses ${cri?.snapshotter}`, `Set its snapshotter = "${name}".`);
  if (cri.disable_snapshot_annotations !== false) {
    lacks("CRI sends no image reference", "Set disable_snapshot_annotations = false.");
  }
  return `pulls into ${name}, with image references`;
}

function probeTransfer(name: string, exports: Record<string, string> | undefined, { plugins }: Config): string {
  if (!plugins?.["io.containerd.transfer.v1.local"]?.unpack_config?.some(({ snapshotter }) => snapshotter === name)) {
    lacks(`the transfer service does not unpack into ${name}`, `Add an unpack_config for it. ${SEE_DOCS}`);
  }
  if (exports?.enable_remote_snapshot_annotations !== "true") {
    const remedy = `Set enable_remote_snapshot_annotations = "true" in [proxy_plugins.${name}.exports].`;
    lacks("the transfer service sends no image reference", remedy);
  }
  return `unpacks into ${name}, with image references`;
}

function probeImageDisk(name: string, exported: string | undefined, { root }: Config): string {
  const path = exported ?? join(root, `io.containerd.snapshotter.v1.${name}`);
  if (!existsSync(path))
    lacks(`the kubelet will measure ${path}, which is absent`, "Link it to the snapshotter's root.");
  return path;
}

/** `file` is containerd's configuration, if not the default one. */
export async function containerdChecks(file?: string): Promise<Check[]> {
  const first = { name: "containerd", neededFor: "the snapshotter" };
  let found: Awaited<ReturnType<typeof effectiveConfig>>;
  try {
    found = await effectiveConfig(file);
  } catch (error) {
    const problem = hasCode(error, "ENOENT") ? "containerd is not on PATH" : describeError(error);
    return [{ ...first, probe: () => lacks(problem, SEE_DOCS) }];
  }
  const { version, config, transferCanBeLazy } = found;
  const plugin = ourPlugin(config);
  if (!plugin) return [{ ...first, probe: () => lacks(`containerd ${version} has no proxy snapshotter`, SEE_DOCS) }];
  const { name, address, exports } = plugin;
  const transfer = {
    name: "transfer",
    neededFor: "nerdctl and ctr",
    probe: () => probeTransfer(name, exports, config),
  };
  return [
    { ...first, probe: () => `${version}, with the snapshotter ${name}` },
    { name: "snapshotter", neededFor: "containerd", probe: () => probeSnapshotter(address, config) },
    { name: "cri", neededFor: "Kubernetes", probe: () => probeCri(name, config) },
    { name: "imagefs", neededFor: "Kubernetes", probe: () => probeImageDisk(name, exports?.root, config) },
    ...(transferCanBeLazy ? [transfer] : []),
  ];
}
