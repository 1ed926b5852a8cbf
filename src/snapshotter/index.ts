// The library's entry points. gRPC takes 55 ms to load, which programs that only mount should not pay.
import type { RunningSnapshotter, SnapshotterOptions } from "./start.js";
import type { SnapshotterStatus } from "./status.js";

/** Serves containerd as a remote snapshotter until it is stopped. */
export async function startSnapshotter(options?: SnapshotterOptions): Promise<RunningSnapshotter> {
  return (await import("./start.js")).startSnapshotter(options);
}

/** What the snapshotter that listens on `address` holds. */
export async function snapshotterStatus(address?: string): Promise<SnapshotterStatus> {
  return (await import("./status.js")).snapshotterStatus(address);
}
