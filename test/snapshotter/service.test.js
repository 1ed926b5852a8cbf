import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { after, afterEach, before, describe, test } from "node:test";
import { parseFilters } from "#src/snapshotter/filters.js";
import { Journal } from "#src/snapshotter/journal.js";
import { Status } from "#src/snapshotter/rpc.js";
import { SNAPSHOTS } from "#src/snapshotter/service.js";
import { run } from "#tools/testbed/process.js";
import { freePort, removeDir, tempDir } from "#tools/testbed/scratch.js";
import { LAZULI } from "../support/cli.js";
import { needs } from "../support/needs.js";
import { startSnapshotter } from "./node.js";

describe("filters", () => {
  const fields = { name: "a,b", parent: "", "labels/x.y": "sha256:1" };
  const matches = (...filters) => parseFilters(filters)((path) => fields[path.join("/")]);

  test("join selectors by and, and filters by or", () => {
    assert.equal(matches(), true);
    assert.equal(matches('labels."x.y"==sha256:1,parent==""'), true);
    assert.equal(matches('labels."x.y"==sha256:1,parent!=""'), false);
    assert.equal(matches("labels.z", 'name=="a,b"'), true);
    assert.equal(matches("labels.z"), false);
    assert.equal(matches("name~=/^a,/"), true);
  });

  test("that cannot be read are refused", () => {
    for (const filter of ["name=a", 'name=="a" b', "name~=(", ",name"]) {
      assert.throws(() => matches(filter), { code: Status.INVALID_ARGUMENT }, filter);
    }
  });
});

describe("the journal", () => {
  const dir = tempDir();
  const path = join(dir, "journal");
  const reopened = () => {
    const journal = new Journal(path);
    journal.close();
    return [...journal.rows];
  };
  afterEach(() => fs.rmSync(path));
  after(() => removeDir(dir));

  test("cut at any byte, gives the changes before the cut and takes new ones", () => {
    const journal = new Journal(path);
    const states = [[fs.statSync(path).size, []]];
    for (const change of [{ id: 1, text: "é\n" }, { id: 2 }, 1, { id: 2, text: "again" }]) {
      if (typeof change === "number") journal.remove(change);
      else journal.put(change);
      states.push([fs.statSync(path).size, [...journal.rows]]);
    }
    journal.close();
    const whole = fs.readFileSync(path);
    for (let size = states[0][0]; size <= whole.length; size++) {
      fs.writeFileSync(path, whole.subarray(0, size));
      const cut = new Journal(path);
      cut.put({ id: 3 });
      cut.close();
      assert.deepEqual(reopened(), [...states.findLast(([end]) => end <= size)[1], { id: 3 }]);
    }
  });

  test("stays small however often rows come and go", () => {
    const journal = new Journal(path);
    journal.put({ id: 0 });
    for (let id = 1; id <= 200; id++) {
      journal.put({ id });
      journal.remove(id);
    }
    journal.close();
    assert.ok(fs.readFileSync(path, "utf8").split("\n").length < 300);
    assert.deepEqual(reopened(), [{ id: 0 }]);
  });

  test("of another format, or damaged in its middle, is refused and left alone", () => {
    for (const [text, code] of [
      ['{"format":2}\n', "UNSUPPORTED"],
      ['{"format":1}\n\0\0\0\n{"id":1}\n', "MALFORMED"],
    ]) {
      fs.writeFileSync(path, text);
      assert.throws(reopened, { code });
      assert.equal(fs.readFileSync(path, "utf8"), text);
    }
  });
});

describe("the Snapshots service", { ...needs("root", "overlay"), timeout: 30_000 }, () => {
  let dir, snapshotter, metrics;
  const call = (name, request) => snapshotter.client.call(SNAPSHOTS[name], request);
  const names = async (...filters) =>
    (await snapshotter.client.list(SNAPSHOTS.list, { filters })).flatMap(({ info }) => info.map(({ name }) => name));

  async function withMounted({ mounts: [{ type, source, options }] }, work) {
    const path = fs.mkdtempSync(join(dir, "mount-"));
    await run(["mount", ...(type === "bind" ? [] : ["-t", type]), "-o", options.join(), source, path]);
    try {
      return work(path);
    } finally {
      await run(["umount", path]);
    }
  }

  async function layer(name, parent, work) {
    await withMounted(await call("prepare", { key: `${name}-key`, parent }), work);
    await call("commit", { name, key: `${name}-key`, labels: { layer: name } });
  }

  before(async () => {
    dir = tempDir();
    metrics = `127.0.0.1:${await freePort()}`;
    snapshotter = await startSnapshotter(dir, ["--metrics-address", metrics]);
    await layer("base", "", (path) => {
      fs.writeFileSync(join(path, "big"), Buffer.alloc(1 << 20, 1));
      fs.linkSync(join(path, "big"), Buffer.from([...Buffer.from(`${path}/`), 0xff]));
      fs.writeFileSync(join(path, "gone"), "");
    });
    await layer("top", "base", (path) => {
      fs.rmSync(join(path, "gone"));
      fs.writeFileSync(join(path, "new"), "");
    });
  });

  after(async () => {
    snapshotter.client.close();
    await snapshotter.child.stop();
    await removeDir(dir);
  });

  test("keeps its socket and its root to their owner", () => {
    assert.deepEqual(
      [snapshotter.socket, snapshotter.root].map((path) => fs.statSync(path).mode & 0o777),
      [0o600, 0o700],
    );
  });

  test("stacks layers in a view that cannot be written", async () => {
    await withMounted(await call("view", { key: "view", parent: "top" }), (path) => {
      assert.deepEqual(fs.readdirSync(path, "latin1").sort(), ["big", "new", "\xff"]);
      assert.throws(() => fs.writeFileSync(join(path, "more"), ""), { code: "EROFS" });
    });
  });

  test("reports the usage that du does", async () => {
    const [{ source }] = (await call("view", { key: "view of base", parent: "base" })).mounts;
    const du = async (flag) => Number.parseInt(await run(["du", "-s", flag, source]), 10);
    assert.deepEqual(await call("usage", { key: "base" }), { size: await du("-B1"), inodes: await du("--inodes") });
  });

  test("answers each misuse with the code that containerd expects", async () => {
    await call("prepare", { key: "active", parent: "top" });
    for (const [name, request, code] of [
      ["prepare", { key: "top" }, Status.ALREADY_EXISTS],
      ["prepare", { key: "new", parent: "absent" }, Status.NOT_FOUND],
      ["prepare", { key: "new", parent: "active" }, Status.INVALID_ARGUMENT],
      ["commit", { name: "top", key: "active" }, Status.ALREADY_EXISTS],
      ["commit", { name: "new", key: "top" }, Status.FAILED_PRECONDITION],
      ["mounts", { key: "top" }, Status.FAILED_PRECONDITION],
      ["remove", { key: "base" }, Status.FAILED_PRECONDITION],
      ["update", { info: { name: "top" }, mask: { paths: ["parent"] } }, Status.INVALID_ARGUMENT],
    ]) {
      await assert.rejects(call(name, request), { code }, `${name} ${JSON.stringify(request)}`);
    }
  });

  test("gives a mapped container a root that it owns", async () => {
    const labels = {
      "containerd.io/snapshot/uidmapping": "0:5000:10",
      "containerd.io/snapshot/gidmapping": "0:6000:10",
    };
    const [{ options }] = (await call("prepare", { key: "mapped", parent: "top", labels })).mounts;
    const { uid, gid } = fs.statSync(options.find((option) => option.startsWith("upperdir=")).slice(9));
    assert.deepEqual([uid, gid, ...options.slice(0, 2)], [5000, 6000, "uidmap=0:5000:10", "gidmap=0:6000:10"]);
  });

  test("fails a lazy layer at its pull if neither the client nor containerd names the image", async () => {
    const labels = { "containerd.io/snapshot.ref": "sha256:1", "containerd.io/snapshot/nydus-blob": "true" };
    await assert.rejects(call("prepare", { key: "default/1/extract", labels }), (error) => {
      assert.match(error.message, /--containerd-address.*disable_snapshot_annotations = false/);
      return true;
    });
  });

  test("counts calls for Prometheus", async () => {
    const text = await (await fetch(`http://${metrics}/metrics`)).text();
    assert.match(text, /^lazuli_snapshots\{kind="committed"\} 2$/m);
    assert.match(text, /^lazuli_calls_total\{method="Commit"\} \d+$/m);
  });

  test("refuses a root or a socket that another snapshotter has", async () => {
    const second = (root, address) =>
      run([...LAZULI, "snapshotter", "--root", root, "--address", address, "--containerd-address", join(dir, "none")]);
    await assert.rejects(second(snapshotter.root, join(dir, "other.sock")), /another snapshotter uses/);
    await assert.rejects(second(join(dir, "other"), snapshotter.socket), /another process serves/);
  });

  test("remembers everything through SIGKILL", async () => {
    await call("update", { info: { name: "top", labels: { a: "1", b: "2" } }, mask: { paths: ["labels.a"] } });
    const state = () => Promise.all([names(), call("stat", { key: "top" }), call("mounts", { key: "active" })]);
    const earlier = await state();
    assert.deepEqual(earlier[1].info.labels, { layer: "top", a: "1" });
    snapshotter.client.close();
    await snapshotter.child.stop("SIGKILL");
    snapshotter = await startSnapshotter(dir);
    assert.deepEqual(await state(), earlier);
    assert.deepEqual(await names("kind==committed,labels.a"), ["top"]);
  });

  test("leaves no file once all are removed", async () => {
    for (const key of await names()) await call("remove", { key });
    await call("cleanup", {});
    assert.deepEqual(fs.readdirSync(join(snapshotter.root, "snapshots")), []);
  });
});
