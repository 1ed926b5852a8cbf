import assert from "node:assert/strict";
import { cp, mkdir, readdir, readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { after, before, describe, test } from "node:test";
import { fileURLToPath } from "node:url";
import { run, start } from "#tools/testbed/process.js";
import { removeDir, tempDir } from "#tools/testbed/scratch.js";
import { makeImage, prose } from "../support/images.js";
import { needs } from "../support/needs.js";

const CHECKOUT = fileURLToPath(new URL("../..", import.meta.url));

describe("the packed package, with only its run-time dependencies", { ...needs("fuse"), timeout: 120_000 }, () => {
  let dir;
  let installed;

  before(async () => {
    dir = tempDir();
    // A copy without scripts is packed, since `prepare` would rewrite dist/ under the other tests.
    const { scripts: _, ...manifest } = JSON.parse(await readFile(join(CHECKOUT, "package.json"), "utf8"));
    for (const name of ["dist", "tools"]) await cp(join(CHECKOUT, name), join(dir, "copy", name), { recursive: true });
    await writeFile(join(dir, "copy/package.json"), JSON.stringify(manifest));
    const tarball = await run(["npm", "pack", "--silent", "./copy"], { cwd: dir });
    await run(["tar", "-xf", tarball.trim()], { cwd: dir });
    installed = join(dir, "package");
    await cp(join(CHECKOUT, "package-lock.json"), join(installed, "package-lock.json"));
    await run(["npm", "ci", "--omit=dev", "--ignore-scripts", "--prefer-offline", "--no-audit"], { cwd: installed });
  });
  after(() => removeDir(dir));

  test("ships nothing but dist/", async () => {
    assert.deepEqual((await readdir(installed)).sort(), ["dist", "node_modules", "package-lock.json", "package.json"]);
  });

  test("loads as a library", async () => {
    const script = 'console.log(typeof (await import("lazuli")).convert)';
    assert.equal(await run([process.execPath, "--input-type=module", "-e", script], { cwd: installed }), "function\n");
  });

  test("converts and mounts", async () => {
    const lazuli = (...args) => [
      process.execPath,
      join(installed, "dist/lazuli.cjs"),
      ...args,
      "--cache-dir",
      join(dir, "cache"),
    ];
    const [layout, root, data] = [join(dir, "layout"), join(dir, "root"), prose(3 << 20)];
    const target = `oci:${layout}:lazy`;
    await run(lazuli("convert", "--source", makeImage(layout, [[{ path: "file", data }]]), "--target", target));
    await mkdir(root);
    const mount = start(lazuli("mount", target, root));
    try {
      await mount.printed(/^mounted /);
      assert.ok(data.equals(await readFile(join(root, "file"))));
    } finally {
      await mount.stop();
    }
    assert.equal(await mount.exited, 0);
  });
});
