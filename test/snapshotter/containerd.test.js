import assert from "node:assert/strict";
import { hash } from "node:crypto";
import { readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, afterEach, before, describe, test } from "node:test";
import { gunzipSync, gzipSync } from "node:zlib";
import { run } from "#tools/testbed/process.js";
import { startRegistry } from "#tools/testbed/registry.js";
import { mountsUnder, removeDir, tempDir } from "#tools/testbed/scratch.js";
import { LAZULI } from "../support/cli.js";
import { busyboxLayer, digestOf, noise, putBlob } from "../support/images.js";
import { needs } from "../support/needs.js";
import { makeTar } from "../support/tar.js";
import { Catalog, estargzLayer, unmarked } from "./catalog.js";
import { eventually, Node, SNAPSHOTTER } from "./node.js";

const HOST = { ...needs("root", "fuse", "overlay", "containerd", "ctr", "runc", "busybox"), timeout: 180_000 };
const LOGIN = { username: "puller", password: "open-sesame" };

/** Files that nothing fetches ahead, each to be read for the first time at some moment of a test. */
const COLD = ["a", "b", "c", "d"].map((name) => ({ path: `${name}/cold`, data: noise(3 << 20, name) }));
const coldSum = (at) => `${hash("sha256", COLD[at].data)}  /${COLD[at].path}\n`;
const readCold = (at) => `sha256sum /${COLD[at].path}`;

describe("under containerd", HOST, () => {
  let dir, node, open, closed, secret;
  /** Blobs that containerd itself downloaded, as it does for the layers that it unpacks. */
  const downloaded = ({ registry }, layers) =>
    layers.filter(({ digest }) => registry.log.some((r) => r.method === "GET" && !r.range && r.path.endsWith(digest)));
  const secretsOnDisk = async () => {
    const found = await run(["grep", "-rl", LOGIN.password, "--exclude-dir=mounts", node.snapshotter.root]).catch(
      () => "",
    );
    return found.split("\n").filter(Boolean);
  };

  before(async () => {
    dir = tempDir();
    open = new Catalog(dir, await startRegistry({ referrers: true }));
    closed = new Catalog(dir, await startRegistry({ auth: { type: "token", ...LOGIN } }), LOGIN);
    secret = await closed.lazy("secret", closed.layers("secret", ...COLD));
    node = await Node.start(dir, { sandboxImage: await open.plain("pause") });
  });

  afterEach(async () => {
    await node.clear();
    assert.deepEqual(node.holdings(), []);
    for (const { registry } of [open, closed]) registry.log.length = 0;
  });

  after(async () => {
    try {
      await node?.stop();
    } finally {
      await Promise.all([open, closed].map((catalog) => catalog?.registry.close()));
      await removeDir(dir);
    }
  });

  test("CRI pulls a private image lazily, and its pods share one mount but not their writes", async () => {
    await assert.rejects(node.pull(secret));
    await node.pull(secret, LOGIN);
    const [one, two] = [await node.runPod(secret), await node.runPod(secret)];
    assert.equal(await one.sh("echo more >>/name && rm /bin/vi && cat /name"), "secretmore\n");
    assert.equal(await two.sh("cat /name; ls /bin/vi"), "secret/bin/vi\n");
    assert.equal(await two.sh(readCold(0)), coldSum(0));
    assert.deepEqual(downloaded(closed, closed.manifest("secret").layers), []);
    assert.equal(mountsUnder(node.snapshotter.root).length, 1);

    const { lazy, holders, stats } = await node.statusOf(secret);
    assert.deepEqual([lazy, holders.sort()], [true, [one.id, two.id].sort()]);
    assert.ok(stats.localBytes >= COLD[0].data.length && stats.fetchedBytes > 0);
    const shown = await run([...LAZULI, "status", "--address", node.snapshotter.socket]);
    assert.match(shown, /secret:1 .*\n +lazy +yes \(nydus\), mounted.*\n +local +\d+%/);
    assert.match(shown, /pause:1 .*\n +lazy +no: its layers are plain/);

    const [file, ...others] = await secretsOnDisk();
    assert.deepEqual([statSync(file).mode & 0o777, others], [0o600, []]);
    assert.doesNotMatch(node.snapshotter.child.log() + JSON.stringify(await node.status()), /open-sesame/);
  });

  test("a secret opens only its own repository, and goes with its image although the layers stay", async () => {
    const copy = await open.edited("secret", "copy", (_, config) => Object.assign(config, { author: "another" }));
    await node.pull(secret, LOGIN);
    await node.pull(copy);
    assert.equal((await secretsOnDisk()).length, 1);
    await node.removeImage(secret);
    await node.collect();
    assert.deepEqual(await secretsOnDisk(), []);
    closed.registry.log.length = 0;
    assert.equal(await node.runOnce(copy, readCold(3)), coldSum(3));
    assert.deepEqual(closed.registry.log, []);
    assert.deepEqual(
      open.registry.log.filter(({ headers }) => headers.authorization),
      [],
    );
  });

  test("a pull for which containerd has every layer already keeps its secret too", async () => {
    await node.pull(await open.edited("secret", "first", (_, config) => Object.assign(config, { author: "first" })));
    await node.pull(secret, LOGIN);
    assert.equal((await secretsOnDisk()).length, 1);
  });

  test("containers read on through a restart, a kill and a new password, and images come back after a reboot", async () => {
    const files = COLD.map(({ path }) => ({ path, data: noise(3 << 20, `again ${path}`) }));
    const isWhole = async (read, at) =>
      assert.equal((await read(readCold(at))).split(" ")[0], hash("sha256", files[at].data));
    const image = await closed.lazy("durable", closed.layers("durable", ...files));
    await node.pull(image, LOGIN);
    const pod = await node.runPod(image);
    await node.restart("SIGTERM", () => isWhole(pod.sh, 0));
    closed.registry.expireTokens();
    await node.restart("SIGKILL");
    await isWhole(pod.sh, 1);

    const { auth } = closed.registry.options;
    closed.registry.options.auth = { ...auth, password: "rotated" };
    closed.registry.expireTokens();
    try {
      await node.pull(image, { ...LOGIN, password: "rotated" });
      await isWhole(pod.sh, 2);
      assert.deepEqual(await secretsOnDisk(), []);

      // A reboot ends every process, and the registry is not up yet.
      await pod.remove();
      const { serverPid } = await node.status();
      await closed.registry.stop();
      await node.restart("SIGKILL", () => process.kill(serverPid, "SIGKILL"));
      const read = (script) => node.runOnce(image, script);
      await isWhole(read, 0).finally(() => closed.registry.resume());
      await isWhole(read, 3);
    } finally {
      closed.registry.options.auth = auth;
    }
  });

  test("a container's changes can be committed, and an image with such a layer on top stays lazy", async () => {
    const image = await open.lazy("parent");
    await node.pull(image);
    const snapshots = (...args) => node.ctr("snapshots", "--snapshotter", SNAPSHOTTER, ...args);
    const script = "echo new >/added && rm /name";
    await node.ctr("run", "--snapshotter", SNAPSHOTTER, image, "changed", "/bin/sh", "-c", script);
    const file = join(dir, "diff.tar.gz");
    const diff = [...node.containerd.ctrCommand, "-n", "k8s.io", "snapshots", "--snapshotter", SNAPSHOTTER, "diff"];
    await run(["sh", "-c", '"$@" >"$0"', file, ...diff, "changed"]);
    assert.match(await run(["tar", "tf", file]), /^added\n\.wh\.name\n/);
    await snapshots("commit", "committed", "changed");
    await snapshots("prepare", "next", "committed");
    const mountLine = await snapshots("mounts", join(dir, "cni"), "next");
    assert.match(mountLine, /lowerdir=\S+\/snapshots\/\d+\/fs:\S+\/mounts\/\w+,/);
    await node.ctr("containers", "delete", "--keep-snapshot", "changed");
    await snapshots("rm", "next", "committed");
    await node.clear();

    const layer = readFileSync(file);
    const child = await open.edited("parent", "child", (manifest, config) => {
      manifest.layers.push(putBlob(open.layout, manifest.layers.at(-1).mediaType, layer));
      config.rootfs.diff_ids.push(digestOf(gunzipSync(layer)));
    });
    await node.pull(child);
    assert.equal(await node.runOnce(child, "cat /added; ls /name 2>/dev/null; true"), "new\n");
    const { layers } = open.manifest("child");
    assert.deepEqual(downloaded(open, layers), layers.slice(-1));
  });

  test("an image that cannot be opened fails at its pull, unless its layers can be unpacked", async () => {
    const broken = await open.lazy("broken");
    open.registry.blobs.get(open.manifest("broken").layers.at(-1).digest).fill(0);
    await assert.rejects(node.pull(broken), /digest|gzip|header/i);

    const [base, top] = [busyboxLayer(), [{ path: "name", data: "whole" }]].map(estargzLayer);
    const wrongToc = await open.plain("wrong-toc", [base, { ...top, annotations: base.annotations }]);
    await node.pull(wrongToc);
    assert.equal(await node.runOnce(wrongToc, "cat /name"), "whole");
    assert.match((await node.statusOf(wrongToc)).why, /table of contents/);

    const pull = ["images", "pull", "--plain-http", "--snapshotter", SNAPSHOTTER];
    await assert.rejects(node.ctr(...pull, await open.lazy("unlabelled")), /this client cannot pull lazily/);
  });

  describe("images that share lower layers", () => {
    const images = {};
    const CONTENTS = { lazy: "base lazy ", base: "base ", plain: "base plain ", bare: "base " };
    before(async () => {
      const file = (name) => ({ path: `tmp/${name}`, data: `${name} ` });
      const base = estargzLayer([...busyboxLayer(), file("base")]);
      images.lazy = await open.plain("lazy", [base, estargzLayer([file("lazy")])]);
      images.base = await open.plain("base", [base]);
      images.plain = await open.plain("plain", [unmarked(base), gzipSync(makeTar([file("plain")]))]);
      await open.plain("unmarked", [unmarked(base)]);
      images.bare = await open.edited("unmarked", "bare", (_, config) => Object.assign(config, { author: "bare" }));
    });

    for (const other of ["plain", "bare", "base"]) {
      for (const order of [
        ["lazy", other],
        [other, "lazy"],
      ]) {
        test(`are both whole: ${order.join(", then ")}`, async () => {
          for (const name of order) await node.pull(images[name]);
          for (const name of order) assert.equal(await node.runOnce(images[name], "cat /tmp/*"), CONTENTS[name]);
          assert.equal((await node.statusOf(images.lazy)).lazy, true);
          assert.equal((await node.statusOf(images[other])).lazy, other === "base");
        });
      }
    }
  });

  describe("an image that claims another's diff ids", () => {
    for (const kind of ["plain", "lazy"]) {
      test(`does not poison a ${kind} image pulled after it`, async () => {
        const victim = await open[kind](`${kind}-victim`);
        const { length } = open.manifest(`${kind}-victim`).layers;
        await open.lazy(`evil-${kind}`, [[...busyboxLayer(), { path: "name", data: "evil" }], []].slice(0, length - 1));
        const impostor = await open.impostor(`evil-${kind}`, `${kind}-victim`);
        await node.pull(impostor);
        assert.equal(await node.runOnce(impostor, "cat /name"), "evil");
        // Straight from containerd, which has all the ChainIDs and tells the snapshotter nothing.
        await node.ctr("images", "pull", "--plain-http", "--snapshotter", SNAPSHOTTER, victim);
        assert.equal(await node.runOnce(victim, "cat /name"), `${kind}-victim`);
        await node.removeImage(impostor);
        assert.equal(await node.runOnce(victim, "cat /name"), `${kind}-victim`);
      });
    }
  });

  test("run-and-remove cycles leave no descriptor behind", async () => {
    const image = await open.lazy("cycled");
    const cycle = async () => {
      await node.pull(image);
      assert.equal(await node.runOnce(image, "cat /name"), "cycled");
      await node.clear();
    };
    const { pid, serverPid } = await node.status();
    const descriptors = () => [pid, serverPid].map((each) => readdirSync(`/proc/${each}/fd`).length);
    await cycle();
    const earlier = descriptors();
    for (let round = 0; round < Number(process.env.LAZULI_CYCLES ?? 5); round++) await cycle();
    await eventually(() =>
      assert.ok(
        descriptors().every((count, at) => count <= earlier[at]),
        `${descriptors()} > ${earlier}`,
      ),
    );
  });

  test("doctor accepts this node, and names the setting that another lacks", async () => {
    const findings = async (file) => {
      const output = await run([...LAZULI, "doctor", "--json", "--containerd-config", file, "--cache-dir", dir]);
      return Object.fromEntries(JSON.parse(output).map(({ name, ok, remedy }) => [name, ok || remedy]));
    };
    const { containerd, snapshotter, cri } = await findings(node.containerd.configFile);
    assert.deepEqual([containerd, snapshotter, cri], [true, true, true]);
    const other = join(dir, "other.toml");
    writeFileSync(
      other,
      readFileSync(node.containerd.configFile, "utf8").replace("annotations = false", "annotations = true"),
    );
    assert.match((await findings(other)).cri, /disable_snapshot_annotations = false/);
  });

  test("ZRAN images and merged indexes are lazy, and referrers only when turned on", async () => {
    const zran = await open.lazy("zran", open.layers("zran"), { ociRef: true });
    const merged = await open.lazy("merged", open.layers("merged"), { mergePlatform: true });
    const referred = await open.withReferrer("referred");
    const kindOf = async (image, name) => {
      await node.pull(image);
      assert.equal(await node.runOnce(image, "cat /name"), name);
      const { why } = await node.statusOf(image);
      await node.clear();
      return why;
    };
    assert.equal(await kindOf(zran, "zran"), "nydus");
    assert.equal(await kindOf(merged, "merged"), "merged index");
    assert.match(await kindOf(referred, "referred"), /layers are plain/);
    node.flags = ["--with-referrer"];
    await node.restart("SIGTERM");
    assert.equal(await kindOf(referred, "referred"), "referrer");
    assert.match(await kindOf(await open.plain("alone"), "alone"), /no lazy referrer/);
  });
});
