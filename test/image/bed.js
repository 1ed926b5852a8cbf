// An embedded registry, lazy images in it, and a cache to read them through.
import { execFileSync } from "node:child_process";
import { readdirSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { openImage, serveImage } from "#src/image/open.js";
import { startRegistry } from "#tools/testbed/registry.js";
import { removeDir, tempDir } from "#tools/testbed/scratch.js";
import { makeLazyImage } from "../support/images.js";

export const KiB = 1024;
export const MiB = 1024 * KiB;

/** Everything that it makes is removed when the test `t` ends. */
export async function testBed(t, registryOptions = {}) {
  const dir = tempDir();
  const registry = await startRegistry(registryOptions);
  const cacheDir = join(dir, "cache");
  const opened = [];
  const events = [];
  t.after(async () => {
    await Promise.all(opened.map((image) => image.close()));
    await registry.close();
    await removeDir(dir);
  });
  const opener =
    (how) =>
    async (reference, { access, ...spec } = {}) => {
      const log = (level, message, fields) => events.push({ level, message, ...fields });
      const image = await how({ origin: { reference, access }, cacheDir, ...spec }, log);
      opened.push(image);
      return image;
    };
  return {
    dir,
    registry,
    cacheDir,
    events,
    open: opener(openImage),
    serve: opener(serveImage),
    /** Pushes a lazy image of one layer, given as `{ path: data }` or as tar entries. */
    push(name, files, options) {
      const entries = Array.isArray(files) ? files : Object.entries(files).map(([path, data]) => ({ path, data }));
      return makeLazyImage(join(dir, `source-${name}`), [entries], {
        target: `${registry.host}/${name}:1`,
        ...options,
      });
    },
    /** The bytes and requests that the registry served during `use`. */
    async traffic(use) {
      const [bytes, requests] = [registry.bytesSent(), registry.log.length];
      await use();
      return { bytes: registry.bytesSent() - bytes, requests: registry.log.length - requests };
    },
    /** The cache's files whose names match. */
    cacheFiles: (pattern) =>
      readdirSync(cacheDir, { recursive: true })
        .filter((path) => pattern.test(path))
        .map((path) => join(cacheDir, path)),
    /** As `du` counts it. */
    cacheBytes: () => Number.parseInt(execFileSync("du", ["-sB1", cacheDir], { encoding: "utf8" }), 10),
  };
}

/** Waits until `condition` holds; the test's timeout bounds it. */
export async function eventually(t, condition) {
  while (!(await condition())) await sleep(20, undefined, { signal: t.signal });
}

/** A registry hook that flips a byte in the middle of the first `times` blob answers that `applies` to. */
export function flipping(times, applies = () => true) {
  let left = times;
  return async (request, { answer }) => {
    if (request.kind !== "blob" || !applies(request) || left-- <= 0) return undefined;
    const usual = await answer();
    const body = Buffer.from(usual.body);
    body[body.length >> 1] ^= 0x10;
    return { ...usual, body };
  };
}
