import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { ociDigest } from "#src/native/digest.js";
import { makeDocument } from "#src/oci/manifest.js";
import { MEDIA } from "#src/oci/media.js";
import { deferred } from "#src/oci/stream.js";
import { noise } from "../support/images.js";
import { firstOf, IMAGE, LOGIN, serve, source, target } from "./support.js";

const BYTES = noise(9 * 2 ** 20 + 5);
const BLOB = { digest: ociDigest(BYTES), size: BYTES.length };

/** Yields one buffer again and again, as the converter does. */
async function* produce(midway) {
  const buffer = Buffer.alloc(700_000);
  for (let at = 0; at < BYTES.length; at += buffer.length) {
    yield buffer.subarray(0, BYTES.copy(buffer, 0, at));
    if (at === buffer.length * 3) await midway?.();
  }
}

const onPatch = (times, fault) => {
  const hook = firstOf("upload", times, fault);
  return (request, context) => (request.method === "PATCH" ? hook(request, context) : undefined);
};

describe("a push", { concurrency: true, timeout: 20_000 }, () => {
  test("sends a blob while it is produced", async (t) => {
    const arrived = deferred();
    const { registry } = await serve(t, { hook: onPatch(1, arrived.resolve) });
    const to = await target(t, `${registry.host}/new`);
    assert.deepEqual(await to.writeBlob(produce(() => arrived.promise)), BLOB);
    assert.deepEqual([await to.hasBlob(BLOB.digest), await to.hasBlob(IMAGE.layer.digest)], [true, false]);
  });

  for (const [name, fault] of Object.entries({
    "a reset": (_, { incoming }) => incoming.once("data", () => incoming.socket.destroy()) && "handled",
    "an early 503": () => ({ status: 503 }),
    "a late 500": (_, { answer }) => answer().then(() => ({ status: 500 })),
    "a forgotten upload": () => ({ status: 404 }),
    "a stall": () => "handled",
  })) {
    test(`survives ${name} with a producer that runs once`, async (t) => {
      const { registry } = await serve(t, { hook: onPatch(1, fault) });
      assert.deepEqual(
        await (await target(t, `${registry.host}/new`, { deadlineMs: 6000 })).writeBlob(produce()),
        BLOB,
      );
      assert.ok(registry.blobs.get(BLOB.digest).equals(BYTES));
    });
  }

  test("survives a token that expires under it", async (t) => {
    const { registry, count } = await serve(t, { auth: { type: "token", ...LOGIN } });
    registry.options.hook = onPatch(1, () => registry.expireTokens());
    assert.deepEqual(
      await (await target(t, `${registry.host}/new`, { credentials: LOGIN })).writeBlob(produce()),
      BLOB,
    );
    assert.equal(count("token"), 2);
  });

  test("turns to chunks where a large body is refused", async (t) => {
    const tooLarge = ({ headers }) => headers["transfer-encoding"] || headers["content-length"] > 5 * 2 ** 20;
    const hook = async (request, { answer }) => {
      if (request.method !== "POST") return tooLarge(request) ? { status: 413 } : undefined;
      const usual = await answer();
      return { ...usual, headers: { ...usual.headers, "oci-chunk-min-length": 5 * 2 ** 20 } };
    };
    const [{ registry }, origin] = [await serve(t, { hook }), await serve(t)];
    origin.registry.putBlob("app", BYTES);
    await (await target(t, `${registry.host}/written`)).writeBlob(produce());
    await (await target(t, `${registry.host}/copied`)).copyBlob(await origin.open(), BLOB);
    const ranges = ["0-5242879", "5242880-9437188"];
    assert.deepEqual(
      registry.log.flatMap(({ headers }) => headers["content-range"] ?? []),
      [...ranges, ...ranges],
    );
  });

  test("fails with its producer's error, and stores nothing", async (t) => {
    const { registry } = await serve(t);
    const broken = new Error("the layer is cut short");
    await assert.rejects(
      (await target(t, `${registry.host}/new`)).writeBlob(produce(() => Promise.reject(broken))),
      broken,
    );
    assert.equal(registry.blobs.size, 2);
  });

  test("stops its producer when it is refused", async (t) => {
    const { registry } = await serve(t, { auth: { type: "basic", ...LOGIN } });
    const stopped = deferred();
    async function* endless() {
      try {
        for (;;) yield await new Promise((resolve) => setTimeout(resolve, 5, Buffer.alloc(10)));
      } finally {
        stopped.resolve();
      }
    }
    const to = await target(t, `${registry.host}/new`, { credentials: {} });
    await assert.rejects(to.writeBlob(endless()), { code: "DENIED", message: /a push to .* without a login/ });
    await stopped.promise;
  });

  test("mounts a blob of the same registry, or copies it if mounts are refused", async (t) => {
    const { registry, open } = await serve(t, { auth: { type: "token" } });
    const downloads = () =>
      registry.log.filter(({ method, kind, status }) => method === "GET" && kind === "blob" && status === 200);
    const copyTo = async (name) => {
      const to = await target(t, `${registry.host}/${name}`);
      await to.copyBlob(await open(), IMAGE.layer);
      assert.ok(await to.hasBlob(IMAGE.layer.digest));
      return downloads().length;
    };
    assert.equal(await copyTo("mounted"), 0);
    registry.options.hook = (_, { incoming }) => (incoming.url.includes("mount=") ? { status: 405 } : undefined);
    assert.equal(await copyTo("copied"), 1);
    assert.equal(await copyTo("copied"), 1);
  });

  test("follows the pages of a list of referrers", async (t) => {
    const page = (descriptor, link) => ({
      status: 200,
      headers: link ? { link } : {},
      body: makeDocument(MEDIA.ociIndex, { schemaVersion: 2, manifests: [descriptor] }).bytes,
    });
    const hook = (_, { incoming }) =>
      incoming.url.endsWith("?n=2") ? page(IMAGE.config.descriptor) : page(IMAGE.layer, '<?n=2>; rel="next"');
    const { registry } = await serve(t, { hook });
    const from = await source(t, `${registry.host}/app`);
    assert.deepEqual(await from.referrers(BLOB.digest), [IMAGE.layer, IMAGE.config.descriptor]);
  });
});
