// What the API says of a daemon and its mounts, in the shapes that nydusctl and nydus-snapshotter insist on.
// Counters that Lazuli does not keep are zero.
import type { ImageStats } from "../../image/types.js";
import { packageVersion } from "../../package.js";
import type { Daemon } from "./daemon.js";
import type { Mount } from "./mounts.js";

const BUCKETS = 8;
const OPERATIONS = 15;
const READ = 4;

const zeros = (length: number) => new Array<number>(length).fill(0);

/** nydus-snapshotter upgrades a running daemon whose `git_commit` differs from the installed program's. */
export function versionReport() {
  const version = packageVersion();
  return { package_ver: `v${version}`, git_commit: `lazuli-${version}`, build_time: "", profile: "release", rustc: "" };
}

export function daemonReport(daemon: Daemon) {
  const { id = null, supervisor = null } = daemon.options;
  const mounts = daemon.state === "RUNNING" ? daemon.mounts.all : [];
  const backend_collection = Object.fromEntries(mounts.map((mount) => [mount.path, mountReport(mount)]));
  return { version: versionReport(), id, supervisor, state: daemon.state, backend_collection };
}

/** It holds no secret. */
export function mountReport({ path, spec, mountedAt }: Mount) {
  const prefetch = { enable: true, prefetch_all: spec.fill ?? false };
  return {
    backend_type: "Rafs",
    mountpoint: path,
    mounted_time: new Date(mountedAt).toISOString().replace("T", " ").replace("Z", " +00:00:00"),
    config: {
      version: 2,
      backend: { type: spec.origin.backend.type },
      cache: { type: "filecache", validate: true, prefetch },
      rafs: { mode: "direct", validate: true, enable_xattr: true, prefetch },
    },
  };
}

export function fileSystemMetrics({ path }: Mount, stats: ImageStats) {
  return {
    id: path,
    data_read: stats.readBytes,
    nr_opens: 0,
    fop_hits: zeros(OPERATIONS).with(READ, stats.reads),
    fop_errors: zeros(OPERATIONS),
    fop_cumulative_latency_total: zeros(OPERATIONS).with(READ, Math.round(stats.waitedMs * 1000)),
    block_count_read: zeros(BUCKETS),
    read_latency_dist: zeros(BUCKETS),
    lazuli: stats,
  };
}

export function cacheMetrics({ path, spec }: Mount, stats: ImageStats) {
  const prefetch = ["data_amount", "requests_count", "workers", "unmerged_chunks", "cumulative_time_millis"];
  const times = ["begin_time_secs", "begin_time_millis", "end_time_secs", "end_time_millis"];
  return {
    id: path,
    store_path: spec.cacheDir ?? "",
    underlying_files: [],
    total: stats.reads,
    whole_hits: Math.max(0, stats.reads - stats.misses),
    partial_hits: 0,
    entries_count: 0,
    buffered_backend_size: 0,
    data_all_ready: stats.localBytes >= stats.totalBytes,
    ...Object.fromEntries([...prefetch, ...times].map((name) => [`prefetch_${name}`, 0])),
  };
}

export function backendMetrics({ path, spec }: Mount, stats: ImageStats) {
  return {
    id: path,
    backend_type: spec.origin.backend.type,
    read_count: stats.requests,
    read_errors: stats.failedFetches,
    read_amount_total: stats.fetchedBytes,
    read_cumulative_latency_millis_total: Math.round(stats.waitedMs),
    read_cumulative_latency_millis_dist: zeros(BUCKETS),
    read_count_block_size_dist: zeros(BUCKETS),
  };
}
