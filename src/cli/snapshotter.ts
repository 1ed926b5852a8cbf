import { execFile } from "node:child_process";
import { setFlagsFromString } from "node:v8";
import { describeError, LazuliError } from "../errors.js";
import { jsonLog, LOG_LEVELS } from "../log.js";
import { keepHeapSmall, trimWhenIdle } from "../native/memory.js";
import { DEFAULT_ADDRESS, DEFAULT_CONTAINERD_ADDRESS, DEFAULT_ROOT } from "../snapshotter/defaults.js";
import { defineCommand } from "./command.js";
import { mountFlags } from "./mount-flags.js";
import { accessFlags, accessOptions, cacheFlags, cacheOptions } from "./shared-flags.js";

export default defineCommand({
  flags: {
    root: { value: "DIR", help: `Where snapshots are kept (default: ${DEFAULT_ROOT})` },
    address: { value: "SOCKET", help: `The socket to listen on (default: ${DEFAULT_ADDRESS})` },
    "containerd-address": { value: "SOCKET", help: `containerd's socket (default: ${DEFAULT_CONTAINERD_ADDRESS})` },
    "with-referrer": { help: "Serve a plain image through a lazy one that refers to it; trusts all who may push" },
    driver: mountFlags.driver,
    fill: { help: "Fetch the whole of each lazy image in the background" },
    ...cacheFlags,
    ...accessFlags,
    "image-credential-provider-config": { value: "FILE", help: "The kubelet's credential providers" },
    "image-credential-provider-bin-dir": { value: "DIR", help: "The folder that holds their programs" },
    "blob-proxy": { value: "URL", help: "Read blobs through this caching proxy while it works, such as Dragonfly's" },
    "metrics-address": { value: "HOST:PORT", help: "Serve Prometheus metrics here (default: nowhere)" },
    "log-level": { value: "LEVEL", choices: LOG_LEVELS, help: "What to log on stderr, as JSON (default: info)" },
  },
  async run(values) {
    const [config, binDir] = [values["image-credential-provider-config"], values["image-credential-provider-bin-dir"]];
    if (!config !== !binDir) {
      throw new LazuliError("USAGE", "--image-credential-provider-config and its -bin-dir must be given together");
    }
    const proxy = values["blob-proxy"];
    if (proxy && !/^https?:\/\/./i.test(proxy)) throw new LazuliError("USAGE", "--blob-proxy takes an http:// URL");
    const stopped = new Promise((resolve) => {
      for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, resolve);
    });
    // This process idles for months and makes little garbage: a heap that grows only costs memory.
    keepHeapSmall();
    trimWhenIdle();
    setFlagsFromString("--optimize-for-size");
    const log = jsonLog(values["log-level"] ?? "info", (line) => process.stderr.write(line));
    const { startSnapshotter } = await import("../snapshotter/start.js");
    const snapshotter = await startSnapshotter({
      root: values.root,
      address: values.address,
      containerdAddress: values["containerd-address"],
      referrers: values["with-referrer"],
      driver: values.driver,
      fill: values.fill,
      metricsAddress: values["metrics-address"],
      ...cacheOptions(values),
      access: {
        ...accessOptions(values),
        credentialProviders: config && binDir ? { config, binDir } : undefined,
        blobProxy: proxy ? { url: proxy, fallback: true } : undefined,
      },
      log,
    });
    if (process.env.NOTIFY_SOCKET) {
      execFile("systemd-notify", ["--ready"], (error) => {
        if (error) log("error", "could not tell systemd that we are ready", { error: describeError(error) });
      });
    }
    await stopped;
    await snapshotter.stop();
    // A download for a call that was cut short must not hold up a restart.
    process.exit(0);
  },
});
