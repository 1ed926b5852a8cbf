import assert from "node:assert/strict";
import { hash } from "node:crypto";
import { statSync } from "node:fs";
import { open, opendir, readFile, stat } from "node:fs/promises";
import { join } from "node:path";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { startHost } from "#src/daemon/host.js";
import { mount } from "#src/daemon/mount.js";
import { copy } from "#src/index.js";
import { finish, run, start } from "#tools/testbed/process.js";
import { mountsUnder } from "#tools/testbed/scratch.js";
import { LAZULI } from "../support/cli.js";
import { noise } from "../support/images.js";
import { needs } from "../support/needs.js";
import { childOf, descriptorsOf, hasEnded, until, useImage, WAYS } from "./sample.js";

const MAPPED = fileURLToPath(new URL("mapped.js", import.meta.url));
const FILES = { a: noise(3 * 2 ** 20, "a"), b: noise(3 * 2 ** 20, "b") };
const NAMES = Array.from({ length: 3000 }, (_, i) => `entry-${i}`).sort();
const LAYER = [
  ...Object.entries(FILES).map(([path, data]) => ({ path, data })),
  { path: "small", data: "small" },
  ...NAMES.map((name) => ({ path: `many/${name}` })),
];

async function killServer(holder) {
  const pid = holder.serverPid;
  process.kill(pid, "SIGKILL");
  await until(() => holder.serverPid && holder.serverPid !== pid);
}

const assertReads = async (path, name) => assert.ok(FILES[name].equals(await readFile(join(path, name))));

describe("a mount's processes", { ...needs("root", "fuse"), timeout: 120_000 }, () => {
  const sample = useImage(() => [LAYER]);

  for (const way of WAYS) {
    describe(`with ${way.name}`, needs(...way.needs), () => {
      test("answer the requests that a killed server had taken", async (t) => {
        const mounted = await mount(sample.spec(), sample.folder(), way.options);
        t.after(mounted.close);
        const file = await open(join(mounted.path, "a"));
        t.after(() => file.close());
        await stat(join(mounted.path, "b"));
        const listing = await opendir(join(mounted.path, "many"));
        const names = [(await listing.read()).name];

        const release = sample.stall();
        t.after(release);
        const reading = file.readFile();
        const mapping = start([process.execPath, MAPPED, join(mounted.path, "b")]);
        await mapping.printed(/mapped/);
        await until(() => sample.stalled > 0);
        for (let kills = 0; kills < 2; kills++) {
          await sleep(30);
          const asked = sample.stalled;
          await killServer(mounted);
          await until(() => sample.stalled > asked);
        }
        const mapped = finish(mapping);
        release();

        assert.ok(FILES.a.equals(await reading));
        assert.equal(await mapped, `mapped\n${hash("sha256", FILES.b)}\n`);
        for await (const { name } of listing) names.push(name);
        assert.deepEqual(names.sort(), NAMES);
      });

      test("hand a mount to the next holder, which replaces the server", async (t) => {
        const stateDir = join(sample.folder(), "d".repeat(120));
        const [first, path] = [await startHost({ stateDir }), sample.folder()];
        t.after(first.close);
        await (await first.open(sample.spec())).mount(path, way.options);
        await stat(join(path, "b"));
        const unmounted = await first.open(sample.spec());
        await assert.rejects(startHost({ stateDir }), { code: "BUSY" });
        assert.equal(statSync(join(stateDir, "server.sock")).mode & 0o777, 0o600);
        assert.equal(unmounted.mounted, undefined);
        const oldServer = first.serverPid;
        await first.detach();
        await assertReads(path, "a");

        const release = sample.stall();
        t.after(release);
        const reading = assertReads(path, "b");
        await until(() => sample.stalled > 0);
        const second = await startHost({ stateDir });
        t.after(second.close);
        release();
        await reading;
        assert.ok(hasEnded(oldServer));
        assert.deepEqual(
          second.images.map((image) => image.mounted),
          [{ path, driver: way.options.driver }],
        );
        await killServer(second);
        assert.equal(await readFile(join(path, "small"), "utf8"), "small");
        await second.close();
        assert.deepEqual(mountsUnder(path), []);
      });
    });
  }

  for (const { name, options, needs: needed } of WAYS.slice(0, 2)) {
    test(`serve on when the holder is killed, until the ${name} mount is gone`, needs(...needed), async (t) => {
      const path = sample.folder();
      const flags = ["--driver", options.driver, "--cache-dir", sample.folder()];
      const holder = start([...LAZULI, "mount", ...flags, sample.reference, path]);
      t.after(() => holder.stop());
      await holder.printed(/\n/);
      const server = childOf(holder.pid);
      await holder.stop("SIGKILL");
      await assertReads(path, "a");
      await run(["umount", path]);
      await until(() => hasEnded(server));
    });

    test(`return to where they were after 200 ${name} mounts at once, and 200 in turn`, needs(...needed), async (t) => {
      const host = await startHost();
      t.after(host.close);
      const spec = sample.spec();
      async function use(path) {
        const image = await host.open(spec);
        await image.mount(path, options);
        assert.equal(await readFile(join(path, "small"), "utf8"), "small");
        return image;
      }
      const paths = Array.from({ length: 200 }, () => sample.folder());
      const first = await use(paths[0]);
      spec.origin = first.pinned.origin;
      await first.close();
      const counts = () => [descriptorsOf(process.pid), descriptorsOf(host.serverPid)];
      const [before, server] = [counts(), host.serverPid];

      const images = await Promise.all(paths.map(use));
      assert.equal(mountsUnder(sample.dir).length, 200);
      await Promise.all(images.map((image) => image.close()));
      for (let cycle = 0; cycle < 200; cycle++) await (await use(paths[0])).close();

      assert.deepEqual([mountsUnder(sample.dir), host.images, host.serverPid], [[], [], server]);
      await until(() => counts().every((count, i) => count <= before[i]));
    });
  }

  test("keep one image's reads going while another cannot be reopened", async (t) => {
    const host = await startHost();
    t.after(host.close);
    const [kept, lost] = [sample.spec(), sample.spec()];
    const [keptPath, lostPath] = [sample.folder(), sample.folder()];
    await (await host.open(kept)).mount(keptPath, { driver: "fuse" });
    await (await host.open(lost)).mount(lostPath, { driver: "fuse" });
    const direct = (path) => run(["dd", `if=${join(path, "small")}`, "iflag=direct", "bs=4096", "status=none"]);
    assert.equal(await direct(keptPath), "small");

    process.kill(host.serverPid, "SIGSTOP");
    await run(["rm", "-rf", lost.cacheDir]);
    sample.registry.options.hook = () => ({ status: 404 });
    t.after(() => delete sample.registry.options.hook);
    await killServer(host);
    const waiting = direct(lostPath);
    assert.equal(await direct(keptPath), "small");
    assert.equal(await Promise.race([waiting, sleep(100, "waits")]), "waits");
    sample.registry.options.hook = undefined;
    assert.equal(await waiting, "small");
  });

  /** Aborts the server whenever it asks for the culprit, a second name of the sample. Other answers come after that. */
  async function crashOnCulprit(t, host) {
    const reference = `${sample.registry.host}/culprit:lazy`;
    await copy({ source: sample.reference, target: reference });
    const culprit = { spec: sample.spec({ origin: { reference } }), signal: "SIGABRT", crashed: new Set() };
    culprit.arm = () => {
      sample.registry.options.hook = ({ path }) => {
        if (!path.includes("/culprit/")) return sleep(100);
        if (!host.serverPid || culprit.crashed.has(host.serverPid)) return "handled";
        culprit.crashed.add(host.serverPid);
        process.kill(host.serverPid, culprit.signal);
        return "handled";
      };
    };
    t.after(() => delete sample.registry.options.hook);
    return culprit;
  }

  test("refuse an image whose opening crashes the server, and not one that is opened beside it", async (t) => {
    const host = await startHost();
    t.after(host.close);
    const culprit = await crashOnCulprit(t, host);
    await host.open(sample.spec());
    culprit.arm();
    const refusal = { code: "LIMIT", message: /culprit:lazy is refused.* 3 times while opening it \(SIGABRT\)/ };
    const [, beside] = await Promise.all([assert.rejects(host.open(culprit.spec), refusal), host.open(sample.spec())]);
    await assert.rejects(host.open(culprit.spec), refusal);
    assert.equal(culprit.crashed.size, 3);
    await beside.mount(sample.folder());
    assert.equal(await readFile(join(beside.mounted.path, "small"), "utf8"), "small");
  });

  for (const { name, options, needs: needed } of WAYS.slice(0, 2)) {
    test(`end the ${name} mount whose reopening crashes the server, but not for kills`, needs(...needed), async (t) => {
      const errors = [];
      const host = await startHost({ log: (level, _, fields) => level === "error" && errors.push(fields.cause) });
      t.after(host.close);
      const culprit = await crashOnCulprit(t, host);
      const [keptPath, lostPath] = [sample.folder(), sample.folder()];
      await (await host.open(sample.spec())).mount(keptPath, options);
      await (await host.open(culprit.spec)).mount(lostPath, options);

      process.kill(host.serverPid, "SIGSTOP");
      await run(["rm", "-rf", culprit.spec.cacheDir]);
      culprit.signal = "SIGKILL";
      culprit.arm();
      await killServer(host);
      await until(() => culprit.crashed.size > 3);
      assert.equal(host.images.length, 2);

      const kills = culprit.crashed.size;
      culprit.signal = "SIGABRT";
      const failing = assert.rejects(readFile(join(lostPath, "a")));
      await until(() => mountsUnder(lostPath).length === 0);
      await Promise.all([failing, assertReads(keptPath, "a")]);
      assert.deepEqual([culprit.crashed.size - kills, host.images.length], [3, 1]);
      assert.match(errors.join(), /culprit:lazy .* is refused/);
    });
  }

  test("say how to clear the EROFS mount that both left when they were killed", needs("erofs"), async (t) => {
    const path = sample.folder();
    const flags = ["--driver", "erofs", "--cache-dir", sample.folder()];
    const holder = start([...LAZULI, "mount", ...flags, sample.reference, path]);
    t.after(() => holder.stop());
    await holder.printed(/\n/);
    const [server, inUse] = [childOf(holder.pid), await open(path)];
    t.after(() => inUse.close());
    await holder.stop("SIGKILL");
    process.kill(server, "SIGKILL");
    await until(() => hasEnded(server));

    const { code, message, remedy } = await mount(sample.spec(), path).catch((error) => error);
    assert.match(`${code} ${message}`, /^BUSY .* mount point \(erofs\), which is dead if/);
    await run(/'(.*)'/.exec(remedy)[1].split(" "));
    t.after((await mount(sample.spec(), path)).close);
    await assertReads(path, "a");
  });

  test("give up on a server that cannot start, and say so", async (t) => {
    const { NODE_OPTIONS = "" } = process.env;
    process.env.NODE_OPTIONS = "--require ./no-such-module";
    t.after(() => Object.assign(process.env, { NODE_OPTIONS }));
    await assert.rejects(mount(sample.spec(), sample.folder()), { code: "HOST", message: /keeps ending \(status 1\)/ });
  });
});
