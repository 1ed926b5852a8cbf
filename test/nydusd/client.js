// What a user of nydusd has: a bootstrap file, a configuration, and an HTTP client for the API.
import { once } from "node:events";
import { mkdirSync } from "node:fs";
import { request } from "node:http";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { copy } from "#src/oci/copy.js";
import { run, start } from "#tools/testbed/process.js";
import { LAZULI } from "../support/cli.js";
import { blobPath, findTag, makeLazyImage, readJson } from "../support/images.js";

/** Converts `layers` and pushes the result. `source` holds what `tar` unpacks them to. */
export async function publish(registry, parent, name, layers) {
  const [layout, source, reference] = [
    join(parent, name),
    join(parent, `${name}-source`),
    `${registry.host}/${name}:1`,
  ];
  await copy({ source: await makeLazyImage(layout, layers), target: reference });
  const layersOf = (tag) => readJson(layout, findTag(layout, tag)).layers.map(({ digest }) => blobPath(layout, digest));
  mkdirSync(source);
  for (const layer of layersOf("latest"))
    await run(["tar", "-xp", "--numeric-owner", "--delay-directory-restore", "-f", layer, "-C", source]);
  await run(["tar", "-xf", layersOf("lazy").at(-1), "-C", layout]);
  return {
    reference,
    source,
    blobs: join(layout, "blobs/sha256"),
    bootstrap: join(layout, "image/image.boot"),
    /** As nydus-snapshotter writes it. */
    config: (workDir, more) =>
      JSON.stringify({
        device: {
          backend: { type: "registry", config: { host: registry.host, repo: name, readahead: false, ...more } },
          cache: { type: "blobcache", config: { work_dir: workDir } },
        },
        mode: "direct",
      }),
  };
}

export async function call(socketPath, method, path, body) {
  const sent = request({ socketPath, method, path: `/api/v1${path}`, agent: false });
  const [response] = await once(sent.end(JSON.stringify(body)), "response");
  const answer = await text(response);
  return { status: response.statusCode, json: answer ? JSON.parse(answer) : undefined };
}

/** Starts `lazuli daemon`, and waits until its API reports `state`. */
export async function startDaemon(socket, args, state = "RUNNING", env = {}) {
  const daemon = start([...LAZULI, "daemon", ...args, "--apisock", socket], { env: { ...process.env, ...env } });
  const api = (...rest) => call(socket, ...rest);
  await daemon.until(async () => (await api("GET", "/daemon").catch(() => {}))?.json.state === state);
  const mount = (path, image, config, method = "POST") =>
    api(method, `/mount?mountpoint=${path}`, { source: image.bootstrap, fs_type: "rafs", config });
  return { ...daemon, api, mount };
}
