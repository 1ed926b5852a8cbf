import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { open, readdir, readFile, stat, statfs, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { after, before, describe, test } from "node:test";
import { mount } from "#src/daemon/mount.js";
import { openImage } from "#src/image/open.js";
import { run } from "#tools/testbed/process.js";
import { mountsUnder } from "#tools/testbed/scratch.js";
import { noise } from "../support/images.js";
import { needs } from "../support/needs.js";
import { makeTar } from "../support/tar.js";
import { assertSameTree, describeTree } from "../support/tree.js";
import { childOf, hasEnded, until, useImage, WAYS } from "./sample.js";

/** user::rw-, user:1234:r--, group::---, mask::r--, other::--- */
const ACL = Buffer.from(
  ["02000000", "01000600ffffffff", "02000400d2040000", "04000000ffffffff", "10000400ffffffff", "20000000ffffffff"].join(
    "",
  ),
  "hex",
);
const BIG = noise(5 * 2 ** 20 + 123, "big");
const LOWER = [
  { path: "./" },
  { path: "big", data: BIG },
  { path: "empty" },
  { path: "secret", data: "secret", mode: 0o600 },
  { path: "shared", data: "shared", mode: 0o640, xattrs: { "system.posix_acl_access": ACL } },
  { path: "setuid", data: "x", mode: 0o4755, uid: 3_000_000, gid: 4_000_000_000, mtime: "4102444800.123456789" },
  { path: "labelled", data: "x", xattrs: { "user.binary": Buffer.of(0, 255, 10), "user.empty": "" } },
  { path: "twin", link: "labelled" },
  { path: "long-link", target: "t".repeat(4095) },
  { path: "n".repeat(255), data: "longest name" },
  { path: Buffer.of(0x21, 0xff), data: "not UTF-8, and before the dot" },
  { path: "fifo", type: "fifo" },
  { path: "null", type: "char", major: 1, minor: 3, mode: 0o666 },
  { path: "disk", type: "block", major: 259, minor: 70_000 },
];
const UPPER = [
  { path: "many/" },
  ...Array.from({ length: 400 }, (_, i) => ({ path: `many/${i}`, data: noise(i * 13, i) })),
];

const asUser = (uid, ...argv) => run(["setpriv", `--reuid=${uid}`, `--regid=${uid}`, "--clear-groups", ...argv]);
const optionsOf = (path) =>
  readFileSync("/proc/self/mountinfo", "utf8")
    .split("\n")
    .find((line) => line.includes(` ${path} `));

describe("mounting", { ...needs("root", "fuse", "tar"), timeout: 120_000 }, () => {
  const sample = useImage(() => [LOWER, UPPER]);
  let expected;
  before(async () => {
    const [archive, unpacked] = [join(sample.dir, "all.tar"), sample.folder()];
    await writeFile(archive, makeTar([...LOWER, ...UPPER]));
    await run(["tar", "-xf", archive, "-C", unpacked, "--numeric-owner", "--xattrs", "--xattrs-include=*"]);
    expected = await describeTree(unpacked);
  });

  for (const way of WAYS) {
    describe(`with ${way.name}`, needs(...way.needs), () => {
      let mounted;
      const at = (name) => join(mounted.path, name);
      before(async () => {
        mounted = await mount(sample.spec(), sample.folder("with space,"), way.options);
      });
      after(() => mounted.close());

      test("shows the tree that tar unpacks", async () => {
        assert.equal(mounted.driver, way.options.driver);
        await assertSameTree(mounted.path, expected);
        assert.equal((await statfs(mounted.path)).bsize, 4096);
        await assert.rejects(stat(at("missing")), { code: "ENOENT" });
        await assert.rejects(stat(at("n".repeat(256))), { code: "ENAMETOOLONG" });
      });

      test("enforces modes and ACLs", async () => {
        assert.equal(await asUser(1234, "cat", at("shared")), "shared");
        await assert.rejects(asUser(1235, "cat", at("shared")), /Permission denied/);
        await assert.rejects(asUser(1234, "cat", at("secret")), /Permission denied/);
      });

      test("is read-only, with dead device nodes", async () => {
        await assert.rejects(writeFile(at("new"), ""), { code: "EROFS" });
        await assert.rejects(open(at("null")), { code: "EACCES" });
      });

      test("gives a container's root its devices and set-user-id bits", async (t) => {
        const root = await mount(sample.spec(), sample.folder(), { ...way.options, rootfs: true });
        t.after(root.close);
        assert.doesNotMatch(optionsOf(root.path), /nosuid/);
        assert.equal(await readFile(join(root.path, "null"), "utf8"), "");
      });

      test("serves an open file after it is closed, and then ends", async () => {
        const other = await mount(sample.spec(), sample.folder(), way.options);
        const [file, server] = [await open(join(other.path, "big")), other.serverPid];
        await other.close();
        assert.deepEqual(await readdir(other.path), []);
        assert.ok(BIG.equals(await file.readFile()));
        await file.close();
        await until(() => hasEnded(server));
      });

      test("reads sealed blobs without the server, and still notices an unmount", async (t) => {
        const spec = sample.spec({ fill: true });
        const filling = await mount(spec, sample.folder(), way.options);
        t.after(filling.close);
        await untilSealed(spec);
        const sealed = await mount(spec, sample.folder(), way.options);
        t.after(sealed.close);
        await assertSameTree(sealed.path, expected);
        const { readBytes, misses } = await sealed.stats();
        assert.deepEqual([readBytes < BIG.length, misses], [way.options.driver === "erofs", 0]);
        await run(["umount", sealed.path]);
        await sealed.ended;
        assert.equal(sealed.serverPid, undefined);
      });

      test("fails a read with EIO, and logs why, when the registry refuses", async (t) => {
        const logged = [];
        const origin = { reference: sample.reference, access: { deadlineMs: 200 } };
        const log = (level, _, fields) => level === "error" && logged.push(fields?.cause);
        const other = await mount(sample.spec({ origin }), sample.folder(), { ...way.options, log });
        t.after(other.close);
        await stat(join(other.path, "big"));
        sample.registry.options.hook = () => ({ status: 503 });
        try {
          await assert.rejects(readFile(join(other.path, "big")), { code: "EIO" });
        } finally {
          sample.registry.options.hook = undefined;
        }
        await until(() => logged.some((cause) => /503/.test(cause)));
        await until(async () => (await readFile(join(other.path, "big")).catch(() => undefined))?.equals(BIG));
      });
    });
  }

  test("leaves no mount and no process behind", () => {
    assert.deepEqual(mountsUnder(sample.dir), []);
    assert.equal(childOf(process.pid), 0);
  });
});

async function untilSealed(spec) {
  await until(async () => {
    const image = await openImage(spec);
    const sealed = image.sealedFiles().every(Boolean);
    await image.close();
    return sealed;
  });
}
