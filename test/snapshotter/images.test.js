// The snapshotter's lazy images on a real mount host, without containerd.
import assert from "node:assert/strict";
import { mkdirSync, readFileSync, rmdirSync } from "node:fs";
import { open, readFile } from "node:fs/promises";
import { join } from "node:path";
import { describe, test } from "node:test";
import { startHost } from "#src/daemon/host.js";
import { silent } from "#src/log.js";
import { Images } from "#src/snapshotter/images.js";
import { run } from "#tools/testbed/process.js";
import { mountsUnder } from "#tools/testbed/scratch.js";
import { useImage } from "../mount/sample.js";
import { needs } from "../support/needs.js";

describe("a node's lazy image", { ...needs("root", "fuse"), timeout: 30_000 }, () => {
  const sample = useImage(() => [[{ path: "name", data: "sample" }]]);

  async function setUp(t) {
    const [root, host] = [sample.folder(), await startHost()];
    t.after(host.close);
    const images = new Images(root, host, { cacheDir: sample.folder() }, silent);
    const image = images.ensure("default", sample.reference, { kind: "nydus", depth: 2, identity: "sample" });
    const manifest = await fetch(`http://${sample.registry.host}/v2/sample/manifests/lazy`);
    const [layer] = (await manifest.json()).layers;
    return { root, images, image, layer, record: join(root, "images", `${image.id}.json`) };
  }

  test("is mounted again if someone unmounted it under a container", async (t) => {
    const { images, image } = await setUp(t);
    const path = await images.mount(image);
    const file = await open(join(path, "name"));
    try {
      await run(["umount", "--lazy", path]);
      assert.equal(await readFile(join(await images.mount(image), "name"), "utf8"), "sample");
      assert.equal(await file.readFile("utf8"), "sample");
    } finally {
      await file.close();
    }
  });

  test("is not mounted once it is removed, as nothing would unmount it", async (t) => {
    const { root, images, image } = await setUp(t);
    await images.remove(image, () => false);
    await assert.rejects(images.mount(image), { code: "NOT_FOUND" });
    assert.deepEqual(mountsUnder(root), []);
  });

  test("keeps a working secret until another one can read its blobs", async (t) => {
    const { images, image, layer, record } = await setUp(t);
    const [working, wrong] = ["right", "wrong"].map((password) => ({ username: "ann", password }));
    const { options } = sample.registry;
    t.after(() => Object.assign(options, { auth: undefined, hook: undefined }));
    const inUse = () => [JSON.parse(readFileSync(record)).credentials, image.served.pinned.origin.access.credentials];
    options.auth = { type: "token", ...working };
    await images.setCredentials(image, working, layer);
    const path = await images.mount(image);

    await images.setCredentials(image, wrong, layer);
    assert.deepEqual(inUse(), [working, working]);
    assert.equal(await readFile(join(path, "name"), "utf8"), "sample");

    options.auth = { type: "token", ...wrong };
    options.hook = ({ kind }) => (kind === "blob" ? { status: 403 } : undefined);
    await images.setCredentials(image, wrong, layer);
    assert.deepEqual(inUse(), [working, working]);

    options.hook = undefined;
    await images.setCredentials(image, wrong, layer);
    assert.deepEqual(inUse(), [wrong, wrong]);
  });

  test("gets its record and its secret at the next try, if the disk refused them", async (t) => {
    const { images, image, layer, record } = await setUp(t);
    const credentials = { username: "ann", password: "rotated" };
    const stored = () => JSON.parse(readFileSync(record, "utf8"));
    async function atSecondTry(step) {
      mkdirSync(`${record}.new`);
      await assert.rejects(step(), { code: "EISDIR" });
      rmdirSync(`${record}.new`);
      await step();
    }
    await atSecondTry(() => images.open(image));
    assert.equal(stored().pinned.origin.reference, sample.reference);
    await atSecondTry(() => images.setCredentials(image, credentials, layer));
    assert.deepEqual([stored().credentials, image.served.pinned.origin.access.credentials], [credentials, credentials]);
  });
});
