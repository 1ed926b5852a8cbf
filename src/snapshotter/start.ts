// Putting the snapshotter together, and taking it apart.
import { chmodSync, closeSync, mkdirSync, openSync, realpathSync } from "node:fs";
import { basename, dirname, join, resolve } from "node:path";
import { startHost } from "../daemon/host.js";
import { describeError, LazuliError } from "../errors.js";
import { type Log, silent } from "../log.js";
import { claimSocket } from "../mount/socket-file.js";
import { lock } from "../native/lock.js";
import { serveImageProxy } from "./cri.js";
import { DEFAULT_ADDRESS, DEFAULT_CONTAINERD_ADDRESS, DEFAULT_ROOT, socketPath } from "./defaults.js";
import { Images, type ImagesOptions } from "./images.js";
import { Inventory } from "./inventory.js";
import { Metrics } from "./metrics.js";
import { Overlay } from "./overlay.js";
import { hasStatus, RpcClient, RpcServer, Status } from "./rpc.js";
import { PullSecrets } from "./secrets.js";
import { serveSnapshots } from "./service.js";
import { Snapshotter } from "./snapshotter.js";
import { describeImages, type SnapshotterStatus, STATUS } from "./status.js";
import { Store } from "./store.js";

export interface SnapshotterOptions extends ImagesOptions {
  /** Holds snapshots, mount points and pull secrets. It is made private to its owner. */
  root?: string | undefined;
  /** The socket for containerd, the kubelet and `lazuli status`. */
  address?: string | undefined;
  containerdAddress?: string | undefined;
  /** Serve a plain image through a lazy one that refers to it, which anyone who may push there can attach. */
  referrers?: boolean | undefined;
  /** `HOST:PORT`. Without it, nothing listens on the network. */
  metricsAddress?: string | undefined;
  log?: Log | undefined;
}

export interface RunningSnapshotter {
  /** If containers stand on lazy images, those stay mounted and served, for the next snapshotter on this root. */
  stop(): Promise<void>;
}

const TIDY_MS = 60_000;
const GRACE_MS = 2000;

function claimRoot(given: string): { root: string; release: () => void } {
  // overlayfs would take these for separators in its options.
  const refuseSeparators = (path: string) => {
    if (/[,:\\]/.test(path))
      throw new LazuliError("USAGE", `the root ${path} may not hold a comma, colon or backslash`);
  };
  refuseSeparators(resolve(given));
  mkdirSync(given, { recursive: true, mode: 0o700 });
  const root = realpathSync(given);
  refuseSeparators(root);
  // Images' set-user-id programs and devices lie below it.
  chmodSync(root, 0o700);
  const fd = openSync(join(root, "lock"), "a", 0o600);
  if (lock(fd, "exclusive-if-free")) return { root, release: () => closeSync(fd) };
  closeSync(fd);
  throw new LazuliError("BUSY", `another snapshotter uses ${root}`, { remedy: "Stop it, or choose another --root." });
}

export async function startSnapshotter(options: SnapshotterOptions = {}): Promise<RunningSnapshotter> {
  const { log = silent, referrers = false, metricsAddress } = options;
  const address = socketPath(options.address ?? DEFAULT_ADDRESS);
  const { root, release } = claimRoot(options.root ?? DEFAULT_ROOT);
  const undo: (() => unknown)[] = [release];
  const stop = async () => {
    for (let step = undo.pop(); step; step = undo.pop()) await step();
  };
  try {
    const store = new Store(root);
    undo.push(() => store.close());
    const containerd = new RpcClient(socketPath(options.containerdAddress ?? DEFAULT_CONTAINERD_ADDRESS));
    undo.push(() => containerd.close());
    const host = await startHost({ stateDir: join(root, "server"), log });
    undo.push(() =>
      store.all().some(({ kind, image }) => kind !== "committed" && image) ? host.detach() : host.close(),
    );

    const images = new Images(root, host, options, log);
    await images.recover();
    const [overlay, inventory, secrets] = [new Overlay(store), new Inventory(containerd, referrers), new PullSecrets()];
    const parts = { store, overlay, images, inventory, secrets, log };
    const snapshotter = new Snapshotter(parts);
    const metrics = new Metrics(parts, snapshotter);
    if (metricsAddress) {
      const listener = await metrics.listen(metricsAddress);
      undo.push(() => listener.close().closeAllConnections());
    }

    const server = new RpcServer((path, milliseconds, error) => {
      const method = basename(path);
      // These two are answers: a layer is skipped, or a snapshot is absent.
      const failed = error !== undefined && ![Status.ALREADY_EXISTS, Status.NOT_FOUND].some((s) => hasStatus(error, s));
      metrics.countCall(method, milliseconds, failed);
      if (failed) log("error", "a call failed", { method, error: describeError(error) });
      else log("debug", "answered", { method, ms: Math.round(milliseconds * 10) / 10 });
    });
    serveSnapshots(server, snapshotter, store);
    serveImageProxy(server, containerd, snapshotter, secrets);
    server.unary(STATUS, async () => {
      const status: SnapshotterStatus = {
        pid: process.pid,
        serverPid: host.serverPid,
        containerdAddress: containerd.socket,
        images: await describeImages(parts, snapshotter),
      };
      return { json: JSON.stringify(status) };
    });
    mkdirSync(dirname(address), { recursive: true, mode: 0o700 });
    const socket = claimSocket(address);
    server.listen(socket.fd);
    undo.push(() => server.close(GRACE_MS), socket.remove);

    const tidy = () => snapshotter.cleanup().catch((e) => log("warn", "could not tidy", { error: describeError(e) }));
    const timer = setInterval(tidy, TIDY_MS);
    undo.push(() => clearInterval(timer));
    log("info", "listening", { address, root });
    return { stop };
  } catch (error) {
    await stop();
    throw error;
  }
}
