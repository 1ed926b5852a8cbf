// What a snapshotter does for a Nydus daemon before it can start: the daemons take a bootstrap file, not a reference.
import { once } from "node:events";
import { Agent, get, type IncomingMessage } from "node:http";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import { createGunzip } from "node:zlib";
import type { Manifest } from "#src/oci/types.js";
import { run } from "../../testbed/process.js";
import { MANIFEST_TYPE } from "../variants.js";

/** Unpacks the bootstrap layer into `cache`, where the daemons also look for its blob tables. One connection. */
export async function fetchBootstrap(reference: string, cache: string) {
  const [, host, repo, tag] = /^([^/]+)\/(.+):(.+)$/.exec(reference) as string[];
  const agent = new Agent({ keepAlive: true, maxSockets: 1 });
  const request = async (path: string): Promise<IncomingMessage> =>
    (
      await once(get(`http://${host}/v2/${repo}/${path}`, { agent, headers: { accept: MANIFEST_TYPE } }), "response")
    )[0];

  const { layers } = (await json(await request(`manifests/${tag}`))) as Manifest;
  const input = createGunzip({ chunkSize: 1 << 20 });
  await Promise.all([
    request(`blobs/${layers.at(-1)?.digest}`).then((layer) => layer.pipe(input)),
    run(["tar", "-x", "--blocking-factor=512", "--strip-components=1", "-C", cache], { input }),
  ]);
  agent.destroy();
  return { host, repo, bootstrap: join(cache, "image.boot") };
}
