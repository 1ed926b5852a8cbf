import { resolve } from "node:path";

export const DEFAULT_ROOT = "/var/lib/lazuli";
export const DEFAULT_ADDRESS = "/run/lazuli/snapshotter.sock";
export const DEFAULT_CONTAINERD_ADDRESS = "/run/containerd/containerd.sock";

/** A socket's path, which the kubelet's and crictl's settings write with a scheme. */
export function socketPath(address: string): string {
  return resolve(address.trim().replace(/^unix:\/\//, ""));
}
