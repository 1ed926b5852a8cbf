// TLS, hosts.toml and proxies.
import assert from "node:assert/strict";
import { copyFileSync, mkdirSync, readFileSync } from "node:fs";
import { createServer, request } from "node:http";
import { connect } from "node:net";
import { join } from "node:path";
import { describe, test } from "node:test";
import { proxyFromEnvironment } from "#src/oci/http/proxy.js";
import { readBlob } from "#src/oci/manifest.js";
import { startDockerRegistry } from "#tools/testbed/docker-registry.js";
import { freePort } from "#tools/testbed/scratch.js";
import { needs } from "../support/needs.js";
import {
  certificate,
  dockerLogin,
  IMAGE,
  LOGIN,
  listen,
  scratch,
  serve,
  setEnv,
  source,
  target,
  write,
} from "./support.js";

async function pull(from) {
  assert.deepEqual(await from.readManifest(), IMAGE.manifest);
  assert.deepEqual(await readBlob(from, IMAGE.layer), IMAGE.bytes);
}

async function serveTls(t, { tls, ...options } = {}) {
  const { cert, key } = await certificate(scratch(t), "server");
  return {
    ca: cert,
    ...(await serve(t, { tls: { cert: readFileSync(cert), key: readFileSync(key), ...tls }, ...options })),
  };
}

/** A proxy that sends everything to one loopback port, whatever host is asked for. */
async function startProxy(t, port) {
  const seen = [];
  const note = ({ method, url, headers }) =>
    seen.push(`${method} ${url} ${headers["proxy-authorization"] ?? ""}`.trim());
  const server = createServer((incoming, response) => {
    note(incoming);
    const { pathname, search } = new URL(incoming.url);
    const options = { host: "127.0.0.1", port, path: pathname + search, headers: incoming.headers, agent: false };
    request(options, (reply) => reply.pipe(response.writeHead(reply.statusCode, reply.headers))).end();
  });
  server.on("connect", (incoming, socket) => {
    note(incoming);
    socket.on("error", () => {});
    if (!incoming.headers["proxy-authorization"]) return socket.end("HTTP/1.1 407 Log in\r\n\r\n");
    socket.write("HTTP/1.1 200 OK\r\n\r\n");
    socket.pipe(connect(port, "127.0.0.1").on("error", () => {})).pipe(socket);
  });
  return { seen, server, host: `127.0.0.1:${await listen(t, server)}` };
}

const PROXY_VARIABLES = ["http", "https", "all", "no"].flatMap((name) => [
  `${name}_proxy`,
  `${name.toUpperCase()}_PROXY`,
]);
const setProxies = (t, given) =>
  setEnv(t, { ...Object.fromEntries(PROXY_VARIABLES.map((name) => [name, ""])), ...given });

describe("TLS", { ...needs("openssl", "docker-registry"), timeout: 20_000 }, () => {
  test("a private authority is trusted only when it is named", async (t) => {
    const { open, ca, dir, registry } = await serveTls(t, { auth: { type: "token" }, redirectSeconds: 60 });
    await assert.rejects(pull(await open()), {
      code: "DENIED",
      message: /not trusted \(self.signed/,
      remedy: /--ca-file/,
    });
    await pull(await open({ caFiles: [ca] }));
    await pull(await open({ insecure: true }));
    mkdirSync(join(dir, registry.host));
    copyFileSync(ca, join(dir, registry.host, "ca.crt"));
    await pull(await open({ hostsDirs: [dir] }));
    write(join(dir, registry.host, "hosts.toml"), "skip_verify = true");
    await pull(await open({ hostsDirs: [dir] }));
    await assert.rejects(pull(await open({ caFiles: [write(join(dir, "x"), "x")] })), {
      code: "USAGE",
      message: /PEM/,
    });
  });

  test("the host's own authorities count beside a named one", async (t) => {
    const { open, ca, dir } = await serveTls(t);
    setEnv(t, { SSL_CERT_FILE: ca });
    await pull(await open({ caFiles: [(await certificate(dir, "other")).cert] }));
  });

  test("docker-registry accepts the authority and the client certificate of hosts.toml", async (t) => {
    const dir = scratch(t);
    const [server, client] = [await certificate(dir, "server"), await certificate(dir, "client")];
    const port = await freePort();
    const http = {
      addr: `127.0.0.1:${port}`,
      tls: { certificate: server.cert, key: server.key, clientcas: [client.cert] },
    };
    const registry = await startDockerRegistry(join(dir, "data"), { port, config: { http } });
    t.after(() => registry.stop());
    const reference = `${registry.host}/app`;
    const stranger = await source(t, reference, { caFiles: [server.cert] });
    await assert.rejects(stranger.readManifest(), { code: "DENIED", message: /client certificate/ });

    write(
      join(dir, `127.0.0.1_${port}_/hosts.toml`),
      'ca = "../server.crt"\nclient = [["../client.crt", "../client.key"]]',
    );
    const to = await target(t, reference, { hostsDirs: [dir] });
    for (const bytes of [IMAGE.bytes, IMAGE.config.bytes]) await to.writeBlob([bytes]);
    await to.commit(IMAGE.manifest);
    const from = await source(t, reference, { hostsDirs: [dir] });
    await pull(from);
    assert.notEqual(await from.scope(), "public");
  });

  test("no login goes from an HTTPS registry to a plain HTTP realm", async (t) => {
    const realm = (await serve(t)).registry;
    const hook = () => ({ status: 401, headers: { "www-authenticate": `Bearer realm="http://${realm.host}/token"` } });
    const { open, ca } = await serveTls(t, { hook });
    await assert.rejects(pull(await open({ caFiles: [ca], credentials: LOGIN })), {
      code: "DENIED",
      message: /plain HTTP/,
    });
    assert.equal(realm.log.length, 0);
  });

  test("HTTPS_PROXY gets a tunnel, and its refusal is reported", async (t) => {
    const { registry, ca } = await serveTls(t);
    const proxy = await startProxy(t, registry.port);
    setProxies(t, { HTTPS_PROXY: `me:p%40ss@${proxy.host}` });
    await pull(await source(t, "registry.test/app", { caFiles: [ca] }));
    assert.deepEqual(proxy.seen, [`CONNECT registry.test:443 Basic ${btoa("me:p@ss")}`]);
    await assert.rejects(pull(await source(t, "other.test/app", { caFiles: [ca] })), {
      message: /not trusted \(Hostname/,
    });
    process.env.HTTPS_PROXY = proxy.host;
    await assert.rejects(pull(await source(t, "registry.test/app")), { code: "DENIED", message: /proxy .* 407/ });
  });
});

describe("proxies", { timeout: 20_000 }, () => {
  test("HTTP_PROXY is sent whole URLs, except for loopback and NO_PROXY", async (t) => {
    const { registry, open } = await serve(t);
    const proxy = await startProxy(t, registry.port);
    setProxies(t, {
      HTTP_PROXY: `http://${proxy.host}`,
      HTTPS_PROXY: proxy.host,
      NO_PROXY: "a.test, .inner.test,b.test:81,10.0.0.0/8,fd00::/8, ::2,192.0.2.0/99",
    });
    await pull(await source(t, "registry.test/app", { plainHttp: true }));
    await pull(await open());
    const paths = ["manifests/latest", `blobs/${IMAGE.layer.digest}`];
    assert.deepEqual(
      proxy.seen,
      paths.map((path) => `GET http://registry.test/v2/app/${path}`),
    );
    const proxied = (host) => proxyFromEnvironment(new URL(`http://${host}`)) !== undefined;
    const exempt = [
      "a.test",
      "x.a.test",
      "x.inner.test",
      "b.test:81",
      "x.b.test:81",
      "10.9.8.7:5",
      "[fd12::1]",
      "[::2]",
    ];
    const others = ["b.test", "aa.test", "11.0.0.1", "192.0.2.1", "[fe00::1]"];
    assert.deepEqual([...exempt, ...others].filter(proxied), others);
  });

  test("a blob proxy carries blobs only, and the origin stands in for it if allowed", async (t) => {
    const { registry, open } = await serve(t, { auth: { type: "token" } });
    const proxy = await startProxy(t, registry.port);
    const through = (fallback) => open({ blobProxy: { url: proxy.host, fallback }, deadlineMs: 1500 });
    await pull(await through(true));
    assert.deepEqual(proxy.seen, [`GET http://${registry.host}/v2/app/blobs/${IMAGE.layer.digest}`]);
    proxy.server.close().closeAllConnections();
    await pull(await through(true));
    await assert.rejects(pull(await through(false)), { code: "UNAVAILABLE", message: new RegExp(proxy.host) });
  });
});

describe("mirrors", { timeout: 20_000 }, () => {
  test("are tried in order with their own logins and headers, and the registry stands in", async (t) => {
    const origin = await serve(t, { auth: { type: "basic", ...LOGIN } });
    const own = { username: "mirror", password: "m" };
    const queries = [];
    const hook = (_, { incoming }) => void queries.push(incoming.url.split("?")[1]);
    const { registry: mirror, dir } = await serve(t, { auth: { type: "basic", ...own }, hook });
    const hosts = `\uFEFF[host."http://127.0.0.1:${await freePort()}"]\r\n\r\n[host."http://${mirror.host}/"]\r\n  capabilities = ["Pull"]\r\n  [host."http://${mirror.host}/".header]\r\n  X-Zone = ["a", "b"]\r\n`;
    write(join(dir, "_default/hosts.toml"), hosts);
    const open = () => origin.open({ hostsDirs: [join(dir, "absent"), dir], credentials: LOGIN });

    await pull(await open());
    assert.deepEqual(
      mirror.log.map(({ kind, headers }) => [kind, headers.authorization]),
      [["blob", undefined]],
    );
    assert.equal(origin.count("blob", 206), 1);

    dockerLogin(dir, mirror.host, own);
    const from = await open();
    await pull(from);
    assert.equal(origin.count("blob"), 1);
    assert.deepEqual(
      [mirror.log.at(-1).headers["x-zone"], queries.at(-1)],
      ["a, b", `ns=127.0.0.1%3A${origin.registry.port}`],
    );

    mirror.options.hook = () => ({ status: 503 });
    const before = mirror.log.length;
    for (let i = 0; i < 3; i++) await pull(from);
    assert.equal(mirror.log.length, before + 1, "a mirror that failed is left alone for a while");
  });

  test("server and override_path move the registry itself", async (t) => {
    const { registry, dir } = await serve(t);
    const to = await target(t, `${registry.host}/cache/app`);
    await to.writeBlob([IMAGE.bytes]);
    write(join(dir, "registry.test/hosts.toml"), `server = "http://${registry.host}/v2/cache"\noverride_path = true`);
    assert.deepEqual(
      await readBlob(await source(t, "registry.test/app", { hostsDirs: [dir] }), IMAGE.layer),
      IMAGE.bytes,
    );
    assert.equal(registry.log.at(-1).path, `/v2/cache/app/blobs/${IMAGE.layer.digest}`);
  });

  test("a wrong hosts.toml is named, with its defect and none of its text", async (t) => {
    const { open, dir } = await serve(t);
    for (const [text, message] of [
      ["[header]\nauthorization = Basic secret", /hosts.toml is not valid TOML at line 2, column \d+$/],
      ['skip_verify = "yes"', /hosts.toml: skip_verify should be true or false/],
      ['[host."ftp://x"]', /http:\/\/ or https:\/\//],
      ['capabilities = ["push"]', /no host .* can pull/],
    ]) {
      write(join(dir, "_default/hosts.toml"), text);
      await assert.rejects(open({ hostsDirs: [dir] }), { code: "USAGE", message });
    }
  });
});
