import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { stringify } from "smol-toml";
import { parseBackend } from "#src/daemon/nydusd/backend.js";
import { readConfig } from "#src/daemon/nydusd/config.js";

const registry = {
  scheme: "http",
  host: "registry.example:5000",
  repo: "team/app",
  auth: btoa("user:pass:word"),
  timeout: 5,
  proxy: { url: "http://127.0.0.1:4001", ping_url: "http://127.0.0.1:4001/ping", use_http: true },
};
const first = (config = registry, type = "registry") => ({
  device: { backend: { type, config }, cache: { type: "blobcache", config: { work_dir: "/cache" } } },
  mode: "direct",
  fs_prefetch: { enable: true, threads_count: 8 },
});
const second = {
  version: 2,
  backend: { type: "registry", registry },
  cache: { type: "filecache", filecache: { work_dir: "/cache" }, prefetch: { enable: true, prefetch_all: true } },
  rafs: { mode: "direct" },
};

function read(config, log = assert.fail) {
  return readConfig(typeof config === "string" ? config : JSON.stringify(config), "c.json", "/image.boot", log);
}

describe("nydusd's configuration", () => {
  const pretty = JSON.stringify(first(), undefined, 2);
  for (const [name, config] of Object.entries({
    "the first generation": first(),
    "the second": second,
    "the second in TOML, with a BOM and CRLF": `\ufeff${stringify(second).replaceAll("\n", "\r\n")}`,
    "a BOM, CRLF and blank lines": `\ufeff\r\n${pretty.replaceAll("\n", " \r\n\r\n")}`,
    "stray spaces and capitals": pretty.replace('"registry"', '" Registry "').replace('"host": "', '"Host": " '),
  })) {
    test(`reads ${name}`, async () => {
      const access = {
        plainHttp: true,
        insecure: false,
        caFiles: [],
        blobProxy: { url: "http://127.0.0.1:4001", fallback: true, useHttp: true },
        credentials: { username: "user", password: "pass:word" },
      };
      const backend = { type: "registry", repository: "registry.example:5000/team/app", access };
      const origin = { bootstrap: "/image.boot", backend };
      assert.deepEqual(await read(config), { origin, cacheDir: "/cache/lazuli", fill: true });
    });
  }

  test("fetches everything by default only in the first generation", async () => {
    assert.equal((await read({ ...second, cache: { prefetch: { enable: true } } })).fill, false);
    assert.equal((await read({ ...first(), fs_prefetch: { prefetch_all: true } })).fill, false);
  });

  test("a bare host name does not become an account on Docker Hub, and skip_verify does not allow HTTP", async () => {
    const { backend } = (await read(first({ host: "registry", repo: "app", skip_verify: true }))).origin;
    assert.equal(backend.repository, "registry:443/app");
    assert.deepEqual([backend.access.insecure, backend.access.plainHttp], [true, false]);
  });

  test("reads the other back ends", () => {
    const parse = (type, settings) => parseBackend(type, JSON.stringify(settings), "--backend-config");
    assert.deepEqual(parse("localfs", { dir: "/a", alt_dirs: ["/b"] }).dirs, ["/a", "/b"]);
    assert.equal(parse("http-proxy", { addr: "/run/proxy.sock" }).address, "/run/proxy.sock");
    const s3 = parse("s3", { region: "r", bucket_name: "b", object_prefix: "p/", access_key_secret: "s" });
    assert.deepEqual([s3.region, s3.bucket, s3.prefix, s3.secretAccessKey], ["r", "b", "p/", "s"]);
  });

  test("names the keys that it does not know", async () => {
    const warnings = [];
    await read({ ...first({ ...registry, mirrors: [{}] }), colour: 1 }, (_, __, { keys }) => warnings.push(keys));
    assert.deepEqual(warnings, ["colour, device.backend.config.mirrors"]);
  });

  for (const [config, message] of [
    [first({}, "oss"), /device\.backend\.type "oss" is not supported/],
    [first({ ...registry, blob_redirected_host: "cdn" }), /config\.blob_redirected_host is not supported/],
    [first({ ...registry, host: " " }), /config\.host is missing/],
    [first({ ...registry, skip_verify: "false" }), /skip_verify must be true or false/],
    [first({ ...registry, auth: "secret" }), /^auth must be the base64 of "user:password"$/],
    [{ ...second, overlay: { upper_dir: "/up" } }, /overlay is not supported/],
    [{ ...second, cache: { type: "fscache" } }, /cache\.type "fscache" is not supported/],
    [{ ...second, cache: { filecache: { enable_encryption: true } } }, /enable_encryption is not supported/],
    [{ ...second, version: 3 }, /version must be 2/],
    [{ ...second, version: "2" }, /version must be 2, without quotes/],
    ['{\n"auth": "secret"\n"host": 1}', /^c\.json is not valid JSON at line 3$/],
    ["", /device is missing/],
  ]) {
    test(`refuses: ${message.source}`, () => assert.rejects(read(config), { code: "USAGE", message }));
  }
});
