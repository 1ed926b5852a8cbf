import { defineGroup } from "./command.js";

export default defineGroup({
  convert: ["Convert an image to one that mounts lazily", () => import("./convert.js")],
  mount: ["Mount an image on a folder until interrupted", () => import("./mount.js")],
  run: ["Run an image as a container, fetching only what it reads", () => import("./run.js")],
  check: ["Verify every digest of an image, and compare it with its source", () => import("./check.js")],
  inspect: ["Show an image's blobs and hints, a directory, or a file's chunks", () => import("./inspect.js")],
  cat: ["Print a file of an image, with no mount", () => import("./cat.js")],
  unpack: ["Write an image's tree as a tar", () => import("./unpack.js")],
  create: ["Build a blob and a bootstrap from a directory or a tar", () => import("./create.js")],
  merge: ["Merge the bootstraps of layers", () => import("./merge.js")],
  optimize: ["Record a run, and publish the image with its start-up pack", () => import("./optimize.js")],
  copy: ["Copy an image between registries, layouts and archives", () => import("./copy.js")],
  cache: ["List or prune the cache", () => import("./cache.js")],
  snapshotter: ["Serve containerd as a remote snapshotter", () => import("./snapshotter.js")],
  status: ["Show the snapshotter's images: lazy or not, how much is local, who waits", () => import("./status.js")],
  daemon: ["Serve bootstraps over FUSE or virtio-fs, as nydusd does", () => import("./daemon.js")],
  nydusify: ["Take the command line of Nydus's nydusify", () => import("./nydus/nydusify.js")],
  "nydus-image": ["Take the command line of Nydus's nydus-image", () => import("./nydus/nydus-image.js")],
  link: ["Write launchers named nydusify, nydus-image and nydusd", () => import("./link.js")],
  doctor: ["Say what this host has and lacks", () => import("./doctor.js")],
});
