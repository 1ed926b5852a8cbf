// Only lower bounds on time are checked: a busy machine can make a link slower, never faster.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { after, before, describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { startLink } from "#tools/testbed/link.js";

describe("the slowed link", { timeout: 30_000 }, () => {
  const content = Buffer.from(Uint32Array.from({ length: 1 << 22 }, (_, index) => index).buffer);
  const server = createServer((request, response) => response.end(content.subarray(0, Number(request.url.slice(1)))));
  let link;
  const get = async (bytes) => Buffer.from(await (await fetch(`http://${link.host}/${bytes}`)).arrayBuffer());

  before(async () => {
    await once(server.listen(0, "127.0.0.1"), "listening");
    link = await startLink(server.address().port, { megabits: 40, roundTripMs: 40 });
  });
  after(async () => {
    await link.stop();
    server.close();
  });

  test("charges a new connection two round trips, and shares its bandwidth", async () => {
    const began = performance.now();
    const bodies = await Promise.all([get(500_000), get(500_000)]);
    assert.ok(performance.now() - began > 2 * 40 + 200 - 5);
    for (const body of bodies) assert.ok(body.equals(content.subarray(0, 500_000)));
    const { bytes, requests, connections } = await link.takeTraffic();
    assert.deepEqual([Math.floor(bytes / 1000), requests.length, connections], [1000, 2, 2]);
  });

  test("lets a small answer pass a large one, and stops sending what was abandoned", async () => {
    const large = await fetch(`http://${link.host}/${content.length}`);
    await get(1000);
    await large.body.cancel();
    await sleep(400);
    assert.ok((await link.takeTraffic()).bytes < content.length / 2);
    await sleep(100);
    assert.equal((await link.takeTraffic()).bytes, 0);
  });
});
