// Nydus v2 and nydus-snapshotter.

import { once } from "node:events";
import { existsSync, writeFileSync } from "node:fs";
import { get } from "node:http";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import { stringify } from "smol-toml";
import { run, start } from "../../testbed/process.js";
import { IMAGES } from "../catalog.js";
import { type Mounter, runInRoot, type Snapshotter, untilMounted, whileMounted } from "../launch.js";
import { type Job, prepared, type Variant } from "../variants.js";
import { fetchBootstrap } from "./bootstrap.js";

interface Settings {
  prefetch?: "hints" | "all";
  /** How much a miss reads. It should match the image's chunk size. */
  amplify?: number;
  /** Notes which files are read. */
  traced?: true;
  /** Serves a virtio-fs device, on the socket `place.path`. */
  virtiofs?: true;
}

/** By default nydusd raises this limit, and exits where it may not. */
const KEEP_FILE_LIMIT = ["--rlimit-nofile", "0"];

function daemonConfig({ prefetch, amplify = 1 << 20, traced }: Settings, registry?: object, cache?: string): string {
  return JSON.stringify({
    device: {
      // The default of 5 s is too short for parallel reads on the slow link.
      backend: { type: "registry", config: { scheme: "http", timeout: 120, retry_limit: 2, ...registry } },
      cache: { type: "blobcache", config: { work_dir: cache } },
    },
    mode: "direct",
    enable_xattr: true,
    amplify_io: amplify,
    access_pattern: traced,
    fs_prefetch: {
      enable: Boolean(prefetch),
      threads_count: 8,
      merging_size: 1 << 20,
      prefetch_all: prefetch === "all",
    },
  });
}

export function nydusd(settings: Settings = {}): Mounter {
  return async (bench, place, reference) => {
    const program = bench.peer("nydusd");
    const { bootstrap, ...registry } = await fetchBootstrap(reference, place.cache);
    const config = join(place.dir, "nydusd.json");
    writeFileSync(config, daemonConfig(settings, registry, place.cache));
    const api = settings.traced ? ["--apisock", join(place.dir, "api.sock")] : [];
    const flags = ["--config", config, "--bootstrap", bootstrap, "--log-level", "error"];
    const mode = settings.virtiofs ? ["virtiofs", "--sock"] : ["--mountpoint"];
    const server = start([program, ...mode, place.path, ...flags, ...api, ...KEEP_FILE_LIMIT]);
    // It accepts a single connection, so none is spent on a probe.
    if (settings.virtiofs) return { server, ready: server.until(() => existsSync(place.path), 1) };
    return untilMounted(server, place);
  };
}

export const nydusSnapshotter: Snapshotter = {
  name: "nydus",
  async start(bench, { dir, socket }) {
    const [config, daemon, wrapper] = ["snapshotter.toml", "nydusd.json", "nydusd"].map((name) => join(dir, name));
    writeFileSync(daemon, daemonConfig({ prefetch: "hints" }));
    writeFileSync(wrapper, `#!/bin/sh\nexec "$NYDUSD" "$@" ${KEEP_FILE_LIMIT.join(" ")}\n`, { mode: 0o755 });
    const settings = {
      version: 1,
      root: join(dir, "nydus"),
      address: socket,
      daemon_mode: "dedicated",
      system: { enable: false, address: join(dir, "system.sock") },
      daemon: {
        nydusd_config: daemon,
        nydusd_path: wrapper,
        nydusimage_path: bench.peer("nydus-image"),
        fs_driver: "fusedev",
        threads_number: 4,
      },
      cgroup: { enable: false },
      log: { level: "error", log_to_stdout: true },
      metrics: { address: "" },
    };
    writeFileSync(config, stringify(settings));
    return start([bench.peer("containerd-nydus-grpc"), "--config", config], {
      env: { ...process.env, NYDUSD: bench.peer("nydusd") },
    });
  },
};

export function nydusifyCommand({ bench, source, target, dir }: Job, flags: string[]): string[] {
  const tools = ["--nydus-image", bench.peer("nydus-image"), "--work-dir", join(dir, "nydusify")];
  return [
    bench.peer("nydusify"),
    "convert",
    "--plain-http",
    "--oci",
    "--source",
    source,
    "--target",
    target,
    ...tools,
    ...flags,
  ];
}

const converted = (tag: string, ...flags: string[]): Variant => ({
  tag,
  make: (job) => run(nydusifyCommand(job, flags)),
});

export const nydusImage = converted("nydus");
export const nydusSmallChunks = converted("nydus-256k", "--fs-chunk-size", "0x40000");
export const nydusZran = converted("nydus-zran", "--oci-ref");

/** The files that the image's command reads, in the order of their first reads. */
async function filesRead({ bench, image, dir }: Job): Promise<string[]> {
  const reference = `${bench.registry.host}/${await prepared(bench, image, nydusImage)}`;
  return whileMounted(bench, nydusd({ traced: true }), dir, reference, async (root) => {
    await runInRoot(root, IMAGES[image].command);
    const [response] = await once(
      get({ socketPath: join(dir, "api.sock"), path: "/api/v1/metrics/pattern" }),
      "response",
    );
    const reads = (await json(response)) as {
      ino: number;
      first_access_time_secs: number;
      first_access_time_nanos: number;
    }[];
    reads.sort(
      (a, b) =>
        a.first_access_time_secs - b.first_access_time_secs || a.first_access_time_nanos - b.first_access_time_nanos,
    );
    const listing = await run(["find", root, "-xdev", "-type", "f", "-printf", "%i\\t/%P\\n"]);
    const paths = new Map<number, string>();
    // The top byte of an inode number is the index of its file system within the daemon.
    for (const [, ino, path] of listing.matchAll(/(\d+)\t(.*)/g))
      paths.set(Number(BigInt.asUintN(56, BigInt(ino))), path);
    return reads.flatMap(({ ino }) => paths.get(ino) ?? []);
  });
}

export const nydusHinted: Variant = {
  tag: "nydus-hints",
  async make(job) {
    const files = await filesRead(job);
    if (files.length === 0) throw new Error("nydusd reported no reads");
    await run(nydusifyCommand(job, ["--prefetch-patterns"]), { input: files.join("\n") });
  },
};
