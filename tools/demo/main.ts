// `npm run demo`: starts this machine's Node.js from a registry behind a slowed link, with and without Lazuli.
import { once } from "node:events";
import { mkdtemp, readFile } from "node:fs/promises";
import { get } from "node:http";
import { join } from "node:path";
import { createGunzip } from "node:zlib";
import { describeError, hasCode } from "#src/errors.js";
import { convert, openImage, optimize, readFile as readImageFile } from "#src/index.js";
import { builtFile } from "#src/package.js";
import { formatSize } from "#src/units.js";
import { LINKS } from "../bench/catalog.js";
import { timed } from "../bench/measure.js";
import { type Link, startLink } from "../testbed/link.js";
import { type Child, run, start } from "../testbed/process.js";
import { type Registry, startRegistry } from "../testbed/registry.js";
import { removeDir, removeOnInterrupt, tempDir } from "../testbed/scratch.js";
import { nodeVersion, PROGRAM_FILES, putNodeImage } from "./node-image.js";

const { megabits, roundTripMs } = LINKS.wan;

function printRow(label: string, ...cells: string[]): void {
  console.log(`  ${label.padEnd(24)}${cells.map((cell) => cell.padStart(12)).join("")}`);
}

async function demo(registry: Registry, link: Link, dir: string): Promise<void> {
  const newDir = () => mkdtemp(join(dir, "step-"));
  const stored = (tag: string) => `${registry.host}/node:${tag}`;

  async function race(label: string, job: () => Promise<string>): Promise<number> {
    let output = "";
    await link.takeTraffic();
    const seconds = await timed(async () => {
      output = await job();
    });
    printRow(label, `${seconds.toFixed(2)} s`, formatSize((await link.takeTraffic()).bytes), output);
    return seconds;
  }

  async function pullAndRun(layer: string): Promise<string> {
    const root = await newDir();
    const [response] = await once(get(`http://${link.host}/v2/node/blobs/${layer}`), "response");
    await run(["tar", "-x", "-C", root], { input: response.pipe(createGunzip()) });
    return nodeVersion(root);
  }

  async function raceMount(label: string, tag: string): Promise<number> {
    const [root, cache] = [await newDir(), await newDir()];
    const lazuli = [process.execPath, builtFile("lazuli.cjs")];
    let mount: Child | undefined;
    return race(label, async () => {
      mount = start([...lazuli, "mount", `${link.host}/node:${tag}`, root, "--cache-dir", cache]);
      await mount.printed(/\n/);
      return nodeVersion(root);
    }).finally(() => mount?.stop());
  }

  async function readThroughLibrary(): Promise<string> {
    const image = await openImage({ origin: { reference: `${link.host}/node:lazy` }, cacheDir: await newDir() });
    try {
      for (const path of PROGRAM_FILES) {
        const [theirs, ours] = await Promise.all([readFile(path), readImageFile(image, path)]);
        if (!ours.equals(theirs)) throw new Error(`${path} differs in the image`);
      }
      return `${PROGRAM_FILES.length} files`;
    } finally {
      await image.close();
    }
  }

  console.log("Making an image of this machine's Node.js, in a registry on loopback");
  const layer = await putNodeImage(registry, dir);
  console.log(`Converting it (${formatSize(layer.size)})`);
  await convert({ source: stored("latest"), target: stored("lazy"), cacheDir: await newDir() });
  console.log("Recording a start of `node -v`");
  let mounts = true;
  try {
    const exercise = async (root: string) => void (await nodeVersion(root));
    await optimize({ source: stored("lazy"), target: stored("recorded"), cacheDir: await newDir(), exercise });
  } catch (error) {
    if (!hasCode(error, "HOST")) throw error;
    console.log(`This host cannot mount: ${describeError(error)}\nNode and its libraries are read whole instead.`);
    mounts = false;
  }

  console.log(`\nFrom an empty cache, over ${megabits} Mbit/s with a round trip of ${roundTripMs} ms:\n`);
  printRow("", "time", "downloaded", "result");
  const full = await race("full download", () => pullAndRun(layer.digest));
  if (mounts) {
    await raceMount("lazuli mount", "lazy");
    const fastest = await raceMount("lazuli mount, recorded", "recorded");
    console.log(`\nThe recorded start was ${(full / fastest).toFixed(1)} times as fast as the full download.`);
  } else await race("Lazuli's library", readThroughLibrary);
}

// It adds 50 ms to each start of Node, and nothing here uses TLS.
delete process.env.NODE_EXTRA_CA_CERTS;
const registry = await startRegistry();
const link = await startLink(registry.port, LINKS.wan);
const dir = tempDir();
removeOnInterrupt(dir);
try {
  await demo(registry, link, dir);
} catch (error) {
  console.error(`demo: ${describeError(error)}`);
  process.exitCode = 1;
} finally {
  await link.stop();
  await registry.close();
  await removeDir(dir);
}
