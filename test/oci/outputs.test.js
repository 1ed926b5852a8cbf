// What a command that fails or is interrupted leaves of its output, and of what was there before.
import assert from "node:assert/strict";
import { chmodSync, lstatSync, readdirSync, readFileSync, rmSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { copy } from "#src/oci/copy.js";
import { run, start } from "#tools/testbed/process.js";
import { eventually } from "../image/bed.js";
import { LAZULI } from "../support/cli.js";
import { blobPath, findTag, makeImage, makeLazyImage, readJson } from "../support/images.js";
import { IMAGE, scratch, serve, write } from "./support.js";

const FILES = [[{ path: "file", data: "content" }]];
const partials = (dir) => readdirSync(dir, { recursive: true }).filter((name) => name.includes(".partial-"));

describe("outputs", { timeout: 20_000 }, () => {
  for (const [command, transport, signal] of [
    ["copy", "oci-archive", "SIGINT"],
    ["copy", "oci", "SIGHUP"],
    ["convert", "oci-archive", "SIGTERM"],
  ]) {
    test(`${signal} leaves no part of a ${command} to ${transport}:`, async (t) => {
      const { registry, dir } = await serve(t);
      const stalled = new Promise((resolve) => {
        registry.options.hook = ({ path }) => (path.includes(IMAGE.layer.digest) ? new Promise(resolve) : undefined);
      });
      const places = ["--source", `${registry.host}/app`, "--target", `${transport}:${dir}/out`, "--hosts-dir", dir];
      const child = start([...LAZULI, command, ...places], { env: { ...process.env, LAZULI_CACHE_DIR: dir } });
      await stalled;
      await eventually(t, () => partials(dir).length > 0);
      child.process.kill(signal);
      await child.exited;
      assert.deepEqual([child.process.signalCode, partials(dir)], [signal, []]);
    });
  }

  test("a tag in an archive does not cost it another image, such as the source", async (t) => {
    const dir = scratch(t);
    makeImage(join(dir, "layout"), FILES);
    const write = (name) => copy({ source: `oci:${dir}/layout`, target: `oci-archive:${dir}/${name}` });
    await write("a.tar:v1");
    await write("a.tar:v1");
    const before = readFileSync(join(dir, "a.tar"));
    await assert.rejects(write("a.tar:v2"), { code: "BUSY", message: /holds another image \(v1\)/ });
    assert.deepEqual(readFileSync(join(dir, "a.tar")), before);

    symlinkSync("a.tar", join(dir, "link"));
    await write("link");
    assert.notDeepEqual(readFileSync(join(dir, "a.tar")), before);
    await run(["mkfifo", join(dir, "fifo")]);
    await assert.rejects(write("fifo"), { code: "USAGE", message: /not a regular file/ });
    assert.deepEqual(readdirSync(dir).sort(), ["a.tar", "fifo", "layout", "link"]);
  });

  test("a suffix goes on the tag, and an empty one does not make the source the target", async (t) => {
    const dir = scratch(t);
    const layout = join(dir, "layout");
    makeImage(layout, FILES);
    const before = findTag(layout, "latest");
    const command = [...LAZULI, "nydusify", "convert", "--source", `oci:${layout}`, "--target-suffix"];
    const convert = (suffix) => run([...command, suffix], { env: { LAZULI_CACHE_DIR: dir } });
    await assert.rejects(convert(""), /either --target or --target-suffix/);
    await convert("-lazy");
    assert.ok(findTag(layout, "latest-lazy"));
    assert.deepEqual(findTag(layout, "latest"), before);
  });

  test("a folder that is no layout, or a file that cannot be read, is named before any work", async (t) => {
    const dir = scratch(t);
    const source = makeImage(join(dir, "layout"), FILES);
    write(join(dir, "site/index.json"), { pages: [] });
    await assert.rejects(copy({ source, target: `oci:${dir}/site` }), { message: /site\/index\.json has a missing/ });
    assert.deepEqual(readdirSync(join(dir, "site")), ["index.json"]);
    await assert.rejects(run([...LAZULI, "nydus-image", "check", join(dir, "site")]), /site cannot be read \(EISDIR\)/);
  });

  test("unpack replaces its output only with a whole tar, and keeps it private", async (t) => {
    const dir = scratch(t);
    const layout = join(dir, "layout");
    const reference = await makeLazyImage(layout, FILES);
    const out = write(join(dir, "out.tar"), "old");
    chmodSync(out, 0o600);
    const unpack = (cache) => run([...LAZULI, "unpack", reference, "--output", out, "--cache-dir", join(dir, cache)]);
    await unpack("first");
    const whole = readFileSync(out);
    assert.deepEqual([whole.includes("content"), lstatSync(out).mode & 0o777], [true, 0o600]);
    rmSync(blobPath(layout, readJson(layout, findTag(layout, "lazy")).layers[0].digest));
    await assert.rejects(unpack("second"), /lacks the blob/);
    assert.deepEqual([readFileSync(out), partials(dir)], [whole, []]);
  });
});
