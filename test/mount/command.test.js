import assert from "node:assert/strict";
import { chownSync, cpSync, realpathSync, writeFileSync } from "node:fs";
import { readFile, statfs } from "node:fs/promises";
import { join } from "node:path";
import { describe, test } from "node:test";
import { fileURLToPath } from "node:url";
import { ociDigest } from "#src/native/digest.js";
import { finish, run, start } from "#tools/testbed/process.js";
import { mountsUnder } from "#tools/testbed/scratch.js";
import { LAZULI } from "../support/cli.js";
import { makeImage } from "../support/images.js";
import { needs } from "../support/needs.js";
import { childOf, hasEnded, until, useImage } from "./sample.js";

const LAYER = [
  { path: "hello", data: "hello\n" },
  { path: "secret", data: "secret", mode: 0o600 },
];

/** Runs `script` with mounts of its own, and a /dev that holds only null. */
const isolated = (script, ...args) => [
  ...["unshare", "--mount", "sh", "-ec"],
  `mount -t tmpfs -o mode=755 dev /dev; mknod -m 666 /dev/null c 1 3; ${script}`,
  ...["sh", ...args],
];

describe("lazuli mount", { ...needs("root", "fuse"), timeout: 60_000 }, () => {
  const sample = useImage(() => [LAYER]);
  const command = (path, ...flags) => [
    ...LAZULI,
    "mount",
    "--cache-dir",
    sample.folder(),
    ...flags,
    sample.reference,
    path,
  ];

  async function mounting(t, path, ...flags) {
    const holder = start(command(path, ...flags));
    t.after(() => holder.stop());
    await holder.printed(/\n/);
    return holder;
  }

  async function assertRefused(argv, pattern) {
    const child = start(argv);
    await assert.rejects(finish(child));
    assert.match(child.log(), /^lazuli: [^\n]+\. [^\n]+\n$/);
    assert.match(child.log(), pattern);
  }

  for (const signal of ["SIGINT", "SIGTERM"]) {
    test(`prints one line, and unmounts on ${signal}`, async (t) => {
      const path = sample.folder();
      const holder = await mounting(t, path);
      const server = childOf(holder.pid);
      assert.equal(await readFile(join(path, "hello"), "utf8"), "hello\n");
      await holder.stop(signal);
      assert.equal(await holder.exited, 0);
      assert.match(holder.log(), /^mounted \S+ on \S+ \((erofs|fuse)\)\n$/);
      assert.deepEqual([mountsUnder(path), hasEnded(server)], [[], true]);
    });
  }

  test("ends on a signal while it waits for the registry", async (t) => {
    t.after(sample.stall());
    const holder = start(command(sample.folder()));
    await until(() => sample.stalled > 0);
    const server = childOf(holder.pid);
    await holder.stop("SIGINT");
    assert.deepEqual([await holder.exited, holder.log(), hasEnded(server)], [0, "", true]);
  });

  test("names what is wrong with the mount point", async (t) => {
    const path = sample.folder();
    await assertRefused(command(join(path, "missing")), /does not exist/);
    writeFileSync(join(path, "file"), "");
    await assertRefused(command(join(path, "file")), /not a folder/);
    await mounting(t, path);
    await assertRefused(command(path), /already a mount point.*umount/);
    assert.equal(mountsUnder(path).length, 1);
  });

  const mountOf = (reference) => [...LAZULI, "mount", "--cache-dir", sample.folder(), reference, sample.folder()];

  test("names an image that is missing or not lazy, and a refused login", async (t) => {
    await assertRefused(mountOf(`${sample.registry.host}/sample:missing`), /does not exist.*Check the name/);
    await assertRefused(mountOf(makeImage(sample.folder(), [LAYER])), /ordinary image.*lazuli convert/);
    sample.registry.options.auth = { type: "basic", username: "me", password: "secret" };
    t.after(() => delete sample.registry.options.auth);
    await assertRefused(mountOf(sample.reference), /refused access.*docker login/);
  });

  test("refuses a manifest with a flipped byte, by tag and by digest", async (t) => {
    const { host, options } = sample.registry;
    const digest = ociDigest(Buffer.from(await (await fetch(`http://${host}/v2/sample/manifests/lazy`)).arrayBuffer()));
    options.hook = async ({ kind }, { answer }) => {
      if (kind !== "manifest") return undefined;
      const honest = await answer();
      const body = Buffer.from(honest.body);
      // The last digit of the configuration's size, so that it is still a manifest.
      body[/(?<="size":\d*)\d\D/.exec(String(body)).index] ^= 1;
      return { ...honest, body };
    };
    t.after(() => delete options.hook);
    for (const reference of [sample.reference, `${host}/sample@${digest}`]) {
      await assertRefused(mountOf(reference), new RegExp(`should have the digest ${digest}.*push the image again`));
    }
    assert.deepEqual(mountsUnder(sample.dir), []);
  });

  test("replaces a FUSE mount whose processes were both killed", async (t) => {
    const path = sample.folder();
    const holder = await mounting(t, path, "--driver", "fuse");
    const server = childOf(holder.pid);
    await holder.stop("SIGKILL");
    process.kill(server, "SIGKILL");
    await until(() => statfs(path).then(() => false, Boolean));
    await mounting(t, path);
    assert.equal(await readFile(join(path, "hello"), "utf8"), "hello\n");
    assert.equal(mountsUnder(path).length, 1);
  });

  test("falls back to FUSE where the kernel refuses EROFS, as in a user namespace", async (t) => {
    const [path, confined] = [sample.folder(), ["unshare", "--map-root-user", "--mount"]];
    await assertRefused([...confined, ...command(path, "--driver", "erofs")], /did not mount EROFS.*--driver fuse/);
    const holder = start([...confined, ...command(path)]);
    t.after(() => holder.stop());
    await holder.printed(/\(fuse\)\n/);
    assert.equal(
      await run(["nsenter", "-t", `${holder.pid}`, "-U", "-m", "--preserve-credentials", "cat", join(path, "hello")]),
      "hello\n",
    );
  });

  test("says that the host has no FUSE", async () => {
    await assertRefused(isolated('exec "$@"', ...command(sample.folder())), /no FUSE.*modprobe fuse/);
    const doctor = start(isolated('exec "$@"', ...LAZULI, "doctor", "--json", "--cache-dir", sample.folder()));
    await assert.rejects(finish(doctor));
    const { ok, remedy } = JSON.parse(doctor.stdout()).find(({ name }) => name === "fuse");
    assert.deepEqual([ok, /modprobe fuse/.test(remedy)], [false, true]);
  });

  test("has a doctor that passes this host", async () => {
    assert.match(await run([...LAZULI, "doctor", "--cache-dir", sample.folder()]), /^ok +fuse /m);
  });

  test("works for a user who is not root", needs("fusermount3"), async () => {
    // The checkout may lie where that user cannot read.
    const home = sample.folder();
    for (const part of [
      "package.json",
      "dist",
      "node_modules/koffi",
      "node_modules/@koromix",
      "node_modules/proxy-from-env",
    ]) {
      cpSync(realpathSync(fileURLToPath(new URL(`../../${part}`, import.meta.url))), join(home, part), {
        recursive: true,
      });
    }
    cpSync(process.execPath, join(home, "node"));
    chownSync(home, 65534, 65534);
    const script = `mkdir m; mkfifo ready
      ./node dist/lazuli.cjs mount --cache-dir cache "$0" m > ready & head -1 ready
      cat m/hello; cat m/secret 2>&1; kill $!; wait $!; echo "status $?"; ls m`;
    const asNobody = 'mknod -m 666 /dev/fuse c 10 229; exec setpriv --reuid=65534 --regid=65534 --clear-groups "$@"';
    const output = await run(isolated(asNobody, "sh", "-c", script, sample.reference), {
      cwd: home,
      env: { PATH: process.env.PATH, HOME: home },
      timeoutMs: 30_000,
    });
    assert.match(output, /^mounted .*\(fuse\)\nhello\ncat: m\/secret: Permission denied\nstatus 0\n$/);
  });
});
