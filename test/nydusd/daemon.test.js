import assert from "node:assert/strict";
import { once } from "node:events";
import { closeSync, existsSync, mkdirSync, readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { open, readFile } from "node:fs/promises";
import { connect, createServer } from "node:net";
import { join } from "node:path";
import { after, afterEach, before, beforeEach, describe, test } from "node:test";
import { accept, listenUnix, receive } from "#src/native/sockets.js";
import { processTree } from "#tools/bench/measure.js";
import { run, start } from "#tools/testbed/process.js";
import { startRegistry } from "#tools/testbed/registry.js";
import { mountsUnder, removeDir, tempDir } from "#tools/testbed/scratch.js";
import { LAZULI } from "../support/cli.js";
import { noise } from "../support/images.js";
import { needs } from "../support/needs.js";
import { assertSameTree } from "../support/tree.js";
import { publish, startDaemon } from "./client.js";

const MiB = 1 << 20;
const big = noise(24 * MiB);
const layerOf = (name) => [
  { path: "./" },
  { path: "etc/" },
  { path: "etc/name", data: name, mode: 0o640, uid: 7 },
  { path: "etc/link", target: "name" },
];

describe("lazuli daemon", { ...needs("root", "erofs"), timeout: 120_000 }, () => {
  let top, registry, one, two, large, dir, mnt, socket, daemons;

  async function daemonOn(args, state, api = socket) {
    daemons.push(await startDaemon(api, ["fuse", "--mountpoint", mnt, ...args], state));
    return daemons.at(-1);
  }

  function dedicated(image, more) {
    writeFileSync(join(dir, "config.json"), image.config(dir, more));
    return ["--config", join(dir, "config.json"), "--bootstrap", image.bootstrap];
  }

  /** Reads a part of the large file that nothing has fetched yet. */
  async function assertReads(file, part) {
    const { buffer } = await file.read(Buffer.alloc(4096), 0, 4096, part * 5 * MiB);
    assert.ok(buffer.equals(big.subarray(part * 5 * MiB).subarray(0, 4096)));
  }

  before(async () => {
    top = tempDir();
    registry = await startRegistry();
    one = await publish(registry, top, "one", [layerOf("one")]);
    two = await publish(registry, top, "two", [layerOf("two")]);
    large = await publish(registry, top, "large", [[{ path: "big", data: big }]]);
  });
  beforeEach(() => {
    dir = tempDir(top);
    [mnt, socket, daemons] = [join(dir, "mnt"), join(dir, "api.sock"), []];
    mkdirSync(mnt);
  });
  afterEach(async () => {
    registry.options.auth = undefined;
    for (const daemon of daemons) await daemon.stop();
    assert.deepEqual(mountsUnder(dir), []);
  });
  after(async () => {
    await registry.close();
    await removeDir(top);
  });

  test("mounts a bootstrap with nydus-snapshotter's flags, reports on it, and unmounts at SIGTERM", async () => {
    const flags = ["--thread-num", "4", "--failover-policy", "resend", "--log-file", join(dir, "log")];
    const daemon = await daemonOn([...dedicated(one, { auth: btoa("me:hunter2") }), ...flags]);
    await assertSameTree(mnt, one.source);
    assert.equal(statSync(socket).mode & 0o777, 0o600);

    const { json: info } = await daemon.api("GET", "/daemon");
    assert.deepEqual(Object.keys(info.backend_collection), ["/"]);
    assert.doesNotMatch(JSON.stringify(info), new RegExp(`hunter2|${btoa("me:hunter2")}`));
    assert.equal(/Git Commit:\s*(.+)/.exec(await run([...LAZULI, "daemon", "--version"]))[1], info.version.git_commit);
    assert.ok((await daemon.api("GET", "/metrics")).json.data_read >= 3);
    assert.ok((await daemon.api("GET", "/metrics/backend?id=/")).json.read_count > 0);
    assert.equal((await daemon.api("GET", "/metrics/blobcache")).json.store_path, join(dir, "lazuli"));

    await daemon.api("GET", "/metrics/files");
    assert.equal((await daemon.api("PUT", "/daemon", { log_level: "debug" })).status, 204);
    assert.equal((await daemon.api("GET", "/metrics/pattern")).status, 501);
    assert.deepEqual(readFileSync(join(dir, "log.log"), "utf8").match(/metrics\/\w+/g), ["metrics/pattern"]);

    const idle = connect(socket).resume();
    await once(idle, "connect");
    await daemon.stop();
    assert.equal(await daemon.exited, 0);
    assert.ok(!existsSync(socket));
    idle.destroy();
  });

  test("serves a folder of blobs, fetches the listed files, and ends when it is unmounted", async () => {
    writeFileSync(join(dir, "list"), "\ufeff\r\n /big \r\n");
    const flags = ["-M", mnt, "-B", large.bootstrap, "-D", large.blobs, "--prefetch-files", join(dir, "list")];
    const daemon = await startDaemon(socket, flags, "RUNNING", { LAZULI_CACHE_DIR: dir });
    daemons.push(daemon);
    await daemon.until(async () => (await daemon.api("GET", "/metrics/blobcache")).json.data_all_ready);
    await run(["umount", mnt]);
    assert.equal(await daemon.exited, 0);
  });

  test("mounts, remounts and unmounts through the API", async () => {
    const daemon = await daemonOn([]);
    const mount = async (path, image, method) => (await daemon.mount(path, image, image.config(dir), method)).status;
    assert.deepEqual(await Promise.all([mount("/1", one), mount("/deep/2", two)]), [204, 204]);
    await assertSameTree(join(mnt, "1"), one.source);
    await assertSameTree(join(mnt, "deep/2"), two.source);
    assert.equal((await daemon.api("GET", "/metrics?id=/deep/2")).json.id, "/deep/2");

    assert.equal(await mount("/1", one), 204, "the same image again");
    for (const path of ["/1", "/1/etc", "/deep", "/", "/../out", "relative"]) {
      assert.equal(await mount(path, two), 400, path);
    }
    assert.equal(await mount("/3", two, "PUT"), 404);
    assert.equal(await mount("/3", { ...two, bootstrap: "/missing" }), 404);
    assert.equal(await mount("/1", { ...two, bootstrap: join(two.source, "etc/name") }, "PUT"), 500);
    assert.equal(await readFile(join(mnt, "1/etc/name"), "utf8"), "one", "a failed remount changes nothing");
    assert.equal(await mount("/1", two, "PUT"), 204);
    assert.equal(await readFile(join(mnt, "1/etc/name"), "utf8"), "two");

    assert.equal((await daemon.api("DELETE", "/mount?mountpoint=/deep/2")).status, 204);
    assert.deepEqual(readdirSync(mnt), ["1"]);
    const { status, json } = await daemon.api("DELETE", "/mount?mountpoint=/deep/2");
    assert.deepEqual([status, json.message], [404, "nothing is mounted at /deep/2"]);
  });

  test("takes a rotated password through the API", async () => {
    registry.options.auth = { type: "basic", username: "me", password: "old" };
    const daemon = await daemonOn(dedicated(large, { auth: btoa("me:old") }));
    registry.options.auth = { type: "basic", username: "me", password: "new" };
    assert.equal((await daemon.api("PUT", "/config?id=/", { registry_auth: btoa("me:new") })).status, 204);
    assert.ok((await readFile(join(mnt, "big"))).equals(big));
  });

  for (const driver of ["fuse", "erofs"]) {
    test(`an open file outlives the death of the server and of the daemon (${driver})`, async () => {
      const flags = [...dedicated(large), "--driver", driver];
      const first = await daemonOn(flags);
      const file = await open(join(mnt, "big"));
      process.kill((await processTree(first.pid))[1], "SIGKILL");
      await assertReads(file, 1);
      const rival = start([...LAZULI, "daemon", "--mountpoint", mnt, ...flags]);
      assert.equal(await rival.exited, 1);
      await first.stop("SIGKILL");
      await assertReads(file, 2);
      await daemonOn(flags);
      await assertReads(file, 3);
      assert.equal((await file.stat()).dev, statSync(mnt).dev, "it is still the same mount");
      await file.close();
    });
  }

  test("goes through a supervisor's upgrade and failover", async () => {
    const path = join(dir, "supervisor.sock");
    const flags = ["--supervisor", path, "--id", "d"];
    const order = async (daemon, route) => assert.equal((await daemon.api("PUT", `/daemon/${route}`)).status, 204);
    const old = await daemonOn(flags);
    await old.mount("/1", large, large.config(dir));
    const file = await open(join(mnt, "1/big"));

    const listener = listenUnix(path);
    await order(old, "fuse/sendfd");
    const [connection, state] = [accept(listener), Buffer.alloc(100)];
    const { length, fds } = receive(connection, state);
    assert.equal(fds.length, 1);
    for (const fd of [listener, connection, ...fds]) closeSync(fd);
    await run(["rm", path]);
    let parked = "the state of another program";
    const supervisor = createServer((peer) => peer.end(parked)).listen(path);
    supervisor.unref();

    const next = await daemonOn([...flags, "--upgrade"], "INIT", join(dir, "api1.sock"));
    assert.equal((await next.api("PUT", "/daemon/start")).status, 400);
    assert.equal((await next.api("PUT", "/daemon/fuse/takeover")).status, 501);
    parked = state.subarray(0, length);
    await order(next, "fuse/takeover");
    await order(old, "exit");
    assert.equal(await old.exited, 0);
    await assertReads(file, 1);
    await order(next, "start");
    assert.equal((await next.mount("/1", large, large.config(dir))).status, 204);
    await assertReads(file, 2);

    await next.stop("SIGKILL");
    const last = await daemonOn(flags, "INIT", join(dir, "api1.sock"));
    await order(last, "fuse/takeover");
    await order(last, "start");
    await assertReads(file, 3);
    assert.deepEqual(Object.keys((await last.api("GET", "/daemon")).json.backend_collection), ["/1"]);
    await file.close();
    supervisor.close();
  });

  test("refuses what it does not support, by name", async () => {
    for (const [args, message] of [
      [["--mountpoint", mnt, "--shared-dir", dir], /--shared-dir is not supported/],
      [["singleton", "--apisock", socket], /"singleton" is not supported/],
      [["--mountpoint", mnt, "--bootstrap", one.bootstrap], /needs either --config or --localfs-dir/],
      [["--mountpoint", join(dir, "absent"), "--apisock", socket], /mount point cannot be reached/],
    ]) {
      await assert.rejects(run([...LAZULI, "daemon", ...args]), message);
    }
  });
});
