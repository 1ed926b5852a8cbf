// A node of a cluster in one folder: the snapshotter, containerd with CRI, and what a kubelet would ask of them.
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { PullImageRequest } from "#src/snapshotter/cri.js";
import { Empty, message, method, RpcClient } from "#src/snapshotter/rpc.js";
import { snapshotterStatus } from "#src/snapshotter/status.js";
import { startContainerd } from "#tools/testbed/containerd.js";
import { start } from "#tools/testbed/process.js";
import { accepts, mountsUnder } from "#tools/testbed/scratch.js";
import { LAZULI } from "../support/cli.js";

export const SNAPSHOTTER = "lazy";

const Id = message({ id: [1, "string"] });
const ImageSpec = message({ image: [1, "string"] });
const NamespaceOptions = message({ network: [1, "int32"] });
const Sandbox = message({
  metadata: [1, message({ name: [1, "string"], uid: [2, "string"], namespace: [3, "string"] })],
  linux: [8, message({ security: [2, message({ namespaces: [1, NamespaceOptions] })] })],
});
const Container = message({ metadata: [1, message({ name: [1, "string"] })], image: [2, ImageSpec] });
const runtime = (name, request, response) => method(`/runtime.v1.RuntimeService/${name}`, request, response);
const images = (name, request, response) => method(`/runtime.v1.ImageService/${name}`, request, response);
const CRI = {
  pull: images("PullImage", PullImageRequest, Id),
  list: images("ListImages", Empty, message({ images: [1, Id, "repeated"] })),
  removeImage: images("RemoveImage", message({ image: [1, ImageSpec] }), Empty),
  runPod: runtime("RunPodSandbox", message({ config: [1, Sandbox] }), Id),
  stopPod: runtime("StopPodSandbox", Id, Empty),
  removePod: runtime("RemovePodSandbox", Id, Empty),
  create: runtime(
    "CreateContainer",
    message({ pod: [1, "string"], config: [2, Container], sandbox: [3, Sandbox] }),
    Id,
  ),
  start: runtime("StartContainer", Id, Empty),
  exec: runtime(
    "ExecSync",
    message({ id: [1, "string"], command: [2, "string", "repeated"] }),
    message({ stdout: [1, "bytes"], stderr: [2, "bytes"], status: [3, "int32"] }),
  ),
};
const HOST_NETWORK = 2;

/** Calls `attempt` until it no longer throws, for ten seconds. */
export async function eventually(attempt) {
  for (const deadline = Date.now() + 10_000; ; await sleep(20)) {
    try {
      return await attempt();
    } catch (error) {
      if (Date.now() > deadline) throw error;
    }
  }
}

export async function startSnapshotter(dir, flags = []) {
  const socket = join(dir, "lazuli.sock");
  const places = {
    root: "lazuli",
    "cache-dir": "cache",
    "containerd-address": "containerd.sock",
    "hosts-dir": "hosts",
  };
  const args = Object.entries(places).flatMap(([flag, name]) => [`--${flag}`, join(dir, name)]);
  const env = { ...process.env, DOCKER_CONFIG: join(dir, "docker") };
  const child = start([...LAZULI, "snapshotter", "--address", socket, ...args, ...flags], { env });
  await child.until(() => accepts(socket));
  return { child, socket, root: join(dir, "lazuli"), client: new RpcClient(socket) };
}

export class Node {
  #pods = new Set();

  static async start(dir, { sandboxImage, flags, binDir }) {
    const node = Object.assign(new Node(), { dir, flags });
    node.snapshotter = await startSnapshotter(dir, flags);
    const snapshotter = { name: SNAPSHOTTER, socket: node.snapshotter.socket };
    node.containerd = await startContainerd(dir, { snapshotter, sandboxImage, binDir });
    node.runtime = new RpcClient(node.containerd.socket);
    await eventually(() => node.snapshotter.client.call(CRI.list, {}));
    return node;
  }

  ctr(...args) {
    return this.containerd.ctr(["--namespace", "k8s.io", ...args]);
  }

  /** Through the snapshotter's proxy, as the kubelet does. */
  pull(image, auth) {
    return this.snapshotter.client.call(CRI.pull, { image: { image }, auth });
  }

  removeImage(image) {
    return this.snapshotter.client.call(CRI.removeImage, { image: { image } });
  }

  /** The output of a shell script in a container that is then removed. */
  async runOnce(image, script) {
    const id = `once-${process.pid}-${performance.now()}`;
    // Through a file, as ctr may lose the output of a container that ends at once.
    const output = join(this.dir, "output");
    writeFileSync(output, "");
    const flags = [
      "--rm",
      "--snapshotter",
      SNAPSHOTTER,
      "--mount",
      `type=bind,src=${output},dst=/output,options=rbind:rw`,
    ];
    await this.ctr("run", ...flags, image, id, "/bin/sh", "-c", `exec >/output; ${script}`);
    return readFileSync(output, "utf8");
  }

  /** A pod with one container, which runs the image's own command. */
  async runPod(image) {
    const name = `pod-${performance.now()}`;
    const linux = { security: { namespaces: { network: HOST_NETWORK } } };
    const sandbox = { metadata: { name, uid: name, namespace: "test" }, linux };
    const pod = await this.runtime.call(CRI.runPod, { config: sandbox });
    const remove = async () => {
      await this.runtime.call(CRI.stopPod, pod);
      await this.runtime.call(CRI.removePod, pod);
      this.#pods.delete(remove);
    };
    this.#pods.add(remove);
    const config = { metadata: { name }, image: { image } };
    const { id } = await this.runtime.call(CRI.create, { pod: pod.id, config, sandbox });
    await this.runtime.call(CRI.start, { id });
    const sh = async (script) => {
      const { stdout, stderr, status } = await this.runtime.call(CRI.exec, { id, command: ["/bin/sh", "-c", script] });
      if (status !== 0) throw new Error(`${script} ended with ${status}: ${stderr}`);
      return stdout.toString();
    };
    return { id, sh, remove };
  }

  status() {
    return snapshotterStatus(this.snapshotter.socket);
  }

  async statusOf(name) {
    return (await this.status()).images.find((image) => image.name === name);
  }

  /** Ends the snapshotter's main process alone, as its unit does, and starts it again after `meanwhile`. */
  async restart(signal, meanwhile = () => {}) {
    this.snapshotter.client.close();
    await this.snapshotter.child.stop(signal);
    try {
      await meanwhile();
    } finally {
      this.snapshotter = await startSnapshotter(this.dir, this.flags);
    }
    await eventually(() => this.ctr("snapshots", "--snapshotter", SNAPSHOTTER, "usage"));
  }

  /** What lies in the snapshotter's root for snapshots and images. */
  holdings() {
    const { root } = this.snapshotter;
    const files = ["snapshots", "images", "mounts"].flatMap((part) =>
      readdirSync(join(root, part)).map((name) => `${part}/${name}`),
    );
    return [...files, ...mountsUnder(root)];
  }

  /** Removes every pod and image, and has containerd collect their snapshots. */
  async clear() {
    for (const remove of this.#pods) await remove();
    for (const { id } of (await this.snapshotter.client.call(CRI.list, {})).images) await this.removeImage(id);
    await this.collect();
  }

  async collect() {
    await this.ctr("leases", "create", "--id", "collect");
    await this.ctr("leases", "delete", "--sync", "collect");
  }

  async stop() {
    await this.clear().finally(async () => {
      for (const client of [this.runtime, this.snapshotter.client]) client.close();
      await this.containerd.stop();
      await this.snapshotter.child.stop();
    });
  }
}
