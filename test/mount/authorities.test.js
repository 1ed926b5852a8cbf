import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { startHost } from "#src/daemon/host.js";
import { startRegistry } from "#tools/testbed/registry.js";
import { certificate, scratch, setEnv } from "../oci/support.js";
import { makeLazyImage } from "../support/images.js";
import { needs } from "../support/needs.js";

const OPTIONS = { ...needs("openssl"), timeout: 20_000 };

test("the server trusts NODE_EXTRA_CA_CERTS without having Node load it at the start", OPTIONS, async (t) => {
  const dir = scratch(t);
  const { cert, key } = await certificate(dir, "server");
  const registry = await startRegistry({ tls: { cert: readFileSync(cert), key: readFileSync(key) } });
  t.after(() => registry.close());
  const reference = await makeLazyImage(join(dir, "layout"), [[{ path: "a", data: "a" }]], {
    target: `${registry.host}/app:1`,
    targetAccess: { caFiles: [cert] },
    config: { Cmd: ["a"] },
  });
  setEnv(t, { NODE_EXTRA_CA_CERTS: cert });
  const host = await startHost();
  try {
    const image = await host.open({ origin: { reference }, cacheDir: join(dir, "cache") });
    assert.deepEqual((await image.config()).config.Cmd, ["a"]);
    assert.doesNotMatch(readFileSync(`/proc/${host.serverPid}/environ`, "utf8"), /NODE_EXTRA_CA_CERTS/);
  } finally {
    await host.close();
  }
});
