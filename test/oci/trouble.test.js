// Reads from a registry that misbehaves, and what reads cost when it does not.
import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { readBlob, readBytes } from "#src/oci/manifest.js";
import { run } from "#tools/testbed/process.js";
import { freePort } from "#tools/testbed/scratch.js";
import { noise } from "../support/images.js";
import { firstOf, IMAGE, serve, source } from "./support.js";

const { digest } = IMAGE.layer;
const PAGE = { "content-type": "text/html" };

async function checkRead(from, offset = 1000, length = 100_000, options = undefined) {
  assert.deepEqual(
    await readBytes(from, digest, offset, length, options),
    IMAGE.bytes.subarray(offset, offset + length),
  );
}

const checkReads = (from, count) => Promise.all(Array.from({ length: count }, (_, i) => checkRead(from, i * 99, 2000)));

async function until(condition) {
  while (!condition()) await sleep(5);
}

/** Sends the headers and half of the body, and then does `rest`. */
const halfThen =
  (rest) =>
  async (_, { answer, response }) => {
    const { status, headers, body } = await answer();
    response.writeHead(status, { ...headers, "content-length": body.length });
    response.write(body.subarray(0, body.length >> 1), () => rest(response));
    return "handled";
  };

const altered =
  (change) =>
  async (_, { answer }) => {
    const usual = await answer();
    return { ...usual, ...change(usual) };
  };

const flipped = altered(({ body }) => ({ body: Buffer.from(body).fill(body[40] ^ 1, 40, 41) }));

const FAULTS = {
  "200 for a range": () => ({ status: 200, body: IMAGE.bytes }),
  "200 with a body of the range's length": altered(({ body }) => ({
    status: 200,
    headers: {},
    body: noise(body.length, 9),
  })),
  "a wrong Content-Range": altered(({ body }) => ({
    headers: { "content-range": `bytes 0-${body.length - 1}/${IMAGE.bytes.length}` },
    body: IMAGE.bytes.subarray(0, body.length),
  })),
  "a body shorter than its range": altered(({ body }) => ({ body: noise(body.length - 1, 9) })),
  "a web page with status 200": () => ({ status: 200, headers: PAGE, body: "<html>Sign in</html>" }),
  "a web page with status 502": () => ({ status: 502, headers: PAGE, body: "<html>Bad gateway</html>" }),
  503: () => ({ status: 503 }),
  "429 with no Retry-After": () => ({ status: 429 }),
  "a reset before the headers": (_, { response }) => response.socket.resetAndDestroy() && "handled",
  "a reset within the body": halfThen((response) => response.destroy()),
  "a stall before the headers": () => "handled",
  "a stall within the body": halfThen(() => {}),
};

describe("a faulty answer", { concurrency: true, timeout: 20_000 }, () => {
  for (const [name, fault] of Object.entries(FAULTS)) {
    test(`${name} is never served, and the read recovers`, async (t) => {
      const { open, count } = await serve(t, { hook: firstOf("blob", 2, fault) });
      await checkRead(await open({ deadlineMs: 2400 }));
      assert.equal(count("blob"), 3);
    });
  }
});

describe("a registry in trouble", { concurrency: true, timeout: 20_000 }, () => {
  test("a read resumes at the first byte that it lacks", async (t) => {
    const { open, registry } = await serve(t, {
      hook: firstOf(
        "blob",
        1,
        halfThen((response) => response.socket.end()),
      ),
    });
    await checkRead(await open());
    assert.deepEqual(
      registry.log.map(({ range }) => range),
      ["bytes=1000-100999", "bytes=51000-100999"],
    );
  });

  test("without ranges, a range fails with the cause while a whole blob resumes", async (t) => {
    const cut = firstOf(
      "blob",
      1,
      halfThen((response) => response.socket.end()),
    );
    const { open } = await serve(t, { hook: (...args) => cut(...args) ?? { status: 200, body: IMAGE.bytes } });
    assert.deepEqual(Buffer.concat(await collect((await open()).openBlob(IMAGE.layer))), IMAGE.bytes);
    await assert.rejects(checkRead(await open()), { code: "UNSUPPORTED", message: /200, not 206/ });
  });

  test("Retry-After holds back every reader", async (t) => {
    const times = [];
    const hook = () => (times.push(Date.now()) === 1 ? { status: 429, headers: { "retry-after": "1" } } : undefined);
    const { open } = await serve(t, { hook });
    const [one, other] = [await open(), await open()];
    await assert.rejects(checkRead(one, 0, 10, { background: true }), { message: /429/ });
    await Promise.all([checkReads(one, 4), checkReads(other, 4)]);
    assert.ok(times[1] - times[0] >= 990, `${times[1] - times[0]} ms`);
  });

  test("through an outage, readers wait with few requests and all recover", async (t) => {
    const { open, registry, count } = await serve(t, { hook: () => ({ status: 503 }) });
    const from = await open();
    const reads = checkReads(from, 200);
    await until(() => count("blob") >= 200);
    await sleep(1500);
    assert.ok(count("blob") < 230, `${count("blob")} requests`);
    assert.ok(registry.connections <= 64, `${registry.connections} connections`);
    await registry.stop();
    await sleep(1000);
    registry.options.hook = undefined;
    await registry.resume();
    await reads;
  });

  test("past the deadline a read fails with the cause, and later ones work", async (t) => {
    const { open, registry } = await serve(t, { hook: () => ({ status: 503 }) });
    const from = await open({ deadlineMs: 300 });
    await assert.rejects(checkRead(from), { code: "UNAVAILABLE", message: /answered 503 for the blob sha256/ });
    registry.options.hook = undefined;
    await checkRead(await open());
  });

  test("a gateway's 404 is waited out, but a registry's is final", async (t) => {
    const { open, registry } = await serve(t);
    const from = await open();
    await checkRead(from);
    registry.options.hook = firstOf("blob", 2, () => ({ status: 404, headers: PAGE }));
    await checkRead(from);
    await assert.rejects(readBytes(from, `sha256:${"0".repeat(64)}`, 0, 1), { code: "NOT_FOUND" });
  });

  test("a background read gives up at once, except on a connection that had gone stale", async (t) => {
    const { open, registry, count } = await serve(t, { hook: firstOf("blob", 1, FAULTS[503]) });
    const from = await open();
    await assert.rejects(checkRead(from, 0, 10, { background: true }), { code: "UNAVAILABLE" });
    assert.equal(count("blob"), 1);
    registry.options.hook = firstOf("blob", 1, (_, { response }) => response.destroy() && "handled");
    await checkRead(from, 0, 10, { background: true });
  });

  test("a signal, a close and a throwing reader each end a read", async (t) => {
    const { open, registry, count } = await serve(t, { hook: FAULTS["a stall within the body"] });
    const from = await open();
    const thrown = new Error("enough");
    await assert.rejects(
      from.readRange(digest, 0, 9000, () => assert.fail(thrown)),
      thrown,
    );
    assert.equal(count("blob"), 1);
    await assert.rejects(checkRead(from, 0, 9000, { signal: AbortSignal.timeout(50) }), { name: "TimeoutError" });
    registry.options.hook = FAULTS[503];
    const read = checkRead(from);
    await until(() => count("blob") > 5);
    from.close();
    await assert.rejects(read, { message: /was closed/ });
  });

  test("a flipped byte in a blob or a manifest is fetched again, and never served", async (t) => {
    const { open, registry } = await serve(t, { hook: firstOf("blob", 1, flipped) });
    const from = await open();
    assert.deepEqual(await readBlob(from, IMAGE.layer), IMAGE.bytes);
    registry.options.hook = firstOf("manifest", 1, flipped);
    assert.deepEqual(await from.readManifest(), IMAGE.manifest);
    registry.options.hook = flipped;
    await assert.rejects(readBlob(from, IMAGE.layer), { code: "DIGEST_MISMATCH" });
    await assert.rejects(collect(from.openBlob(IMAGE.layer)), { code: "DIGEST_MISMATCH" });
    await assert.rejects(from.readManifest(), { code: "DIGEST_MISMATCH" });
    registry.options.hook = () => ({ status: 200, body: `${IMAGE.manifest.bytes} ` });
    await assert.rejects(from.readManifest(IMAGE.manifest.descriptor.digest), { code: "DIGEST_MISMATCH" });
  });

  test("an endless manifest is refused", async (t) => {
    const { open } = await serve(t, { hook: () => ({ status: 200, body: Buffer.alloc(9 * 2 ** 20, " ") }) });
    await assert.rejects((await open()).readManifest(), { code: "LIMIT" });
  });

  test("a first request to a closed port does not wait out the deadline", async (t) => {
    const from = await source(t, `127.0.0.1:${await freePort()}/app`);
    await assert.rejects(from.readManifest(), {
      code: "UNAVAILABLE",
      message: /refused the connection/,
      remedy: /running/,
    });
  });

  test("a signed URL is reused, and resolved again when it expires", async (t) => {
    const { open, count } = await serve(t, { redirectSeconds: 1 });
    const from = await open();
    assert.equal(await from.blobSize(digest), IMAGE.bytes.length);
    await checkRead(from);
    assert.equal(count("blob"), 1);
    await sleep(1050);
    await checkRead(from, 5, 10, { background: true });
    assert.deepEqual([count("blob"), count("storage", 403)], [2, 1]);
  });

  test("no message holds a signed URL", async (t) => {
    const { open } = await serve(t, { redirectSeconds: 0 });
    await assert.rejects(
      checkRead(await open()),
      ({ message }) => /403 \(AccessDenied\)/.test(message) && !/expires/.test(message),
    );
  });
});

describe("connections", { timeout: 20_000 }, () => {
  test("nothing is asked before the manifest, and warm connections carry later reads", async (t) => {
    const { open, registry } = await serve(t);
    const from = await open();
    from.warmUp(8);
    await until(() => registry.connections === 8);
    assert.equal(await from.scope(), "public");
    await from.readManifest();
    for (let round = 0; round < 3; round++) await checkReads(from, 8);
    assert.deepEqual([registry.log[0].kind, registry.log.length, registry.connections], ["manifest", 25, 8]);
  });

  test("the storage behind a redirect is warmed too", async (t) => {
    const { open, registry } = await serve(t, { redirectSeconds: 60 });
    const from = await open();
    from.warmUp(4);
    await checkRead(from);
    await until(() => registry.connections === 8);
    await checkReads(from, 4);
    assert.equal(registry.connections, 8);
  });

  test("idle ones do not keep a process alive", async (t) => {
    const { registry } = await serve(t);
    const program = `
      const source = await (await import("${import.meta.resolve("#src/oci/open.js")}")).openSource("${registry.host}/app", { hostsDirs: [] });
      source.warmUp(4);
      console.log((await source.readManifest()).descriptor.digest);`;
    const printed = await run([process.execPath, "--input-type=module", "-e", program], { timeoutMs: 10_000 });
    assert.equal(printed.trim(), IMAGE.manifest.descriptor.digest);
  });

  test("a whole blob waits for a slow reader, and stops with it", async (t) => {
    const responses = [];
    const { open, registry } = await serve(t, { hook: (_, { response }) => void responses.push(response) });
    const bytes = noise(48 * 2 ** 20);
    const blob = { digest: registry.putBlob("app", bytes), size: bytes.length };
    for await (const _ of (await open({ deadlineMs: 300 })).openBlob(blob)) {
      await sleep(400);
      assert.deepEqual([responses[0].writableFinished, registry.log.length], [false, 1]);
      break;
    }
    await until(() => responses[0].closed);
  });
});

async function collect(pieces) {
  const all = [];
  for await (const piece of pieces) all.push(piece);
  return all;
}
