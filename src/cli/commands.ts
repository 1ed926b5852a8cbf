import { defineGroup } from "./command.js";

export default defineGroup({
  convert: ["Convert an image to one that mounts lazily", () => import("./convert.js")],
  mount: ["Mount an image on a folder until interrupted", () => import("./mount.js")],
  run: ["Run an image as a container, fetching only what it reads", () => import("./run.js")],
  copy: ["Copy an image between registries, layouts and archives", () => import("./copy.js")],
  cache: ["List or prune the cache", () => import("./cache.js")],
  snapshotter: ["Serve containerd as a remote snapshotter", () => import("./snapshotter.js")],
  status: ["Show the snapshotter's images: lazy or not, how much is local, who waits", () => import("./status.js")],
  daemon: ["Serve bootstraps over FUSE or virtio-fs, as nydusd does", () => import("./daemon.js")],
  doctor: ["Say what this host has and lacks", () => import("./doctor.js")],
});
