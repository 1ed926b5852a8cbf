// docker-registry as the judge of our tokens, mounts and chunks.
import assert from "node:assert/strict";
import { sign, X509Certificate } from "node:crypto";
import { readFileSync } from "node:fs";
import { createServer, request } from "node:http";
import { join } from "node:path";
import { describe, test } from "node:test";
import { readBlob } from "#src/oci/manifest.js";
import { startDockerRegistry } from "#tools/testbed/docker-registry.js";
import { noise } from "../support/images.js";
import { needs } from "../support/needs.js";
import { certificate, IMAGE, LOGIN, listen, scratch, source, target } from "./support.js";

async function judge(t, makeConfig) {
  let registry;
  t.after(() => registry.stop());
  const dir = scratch(t);
  registry = await startDockerRegistry(join(dir, "data"), { config: await makeConfig?.(dir) });
  return registry;
}

/** A token server that grants `LOGIN` exactly what it asks for, and others nothing. */
async function tokenAuth(t, dir) {
  const { cert, key } = await certificate(dir, "issuer");
  const encode = (value) => Buffer.from(JSON.stringify(value)).toString("base64url");
  const header = encode({ alg: "ES256", x5c: [new X509Certificate(readFileSync(cert)).raw.toString("base64")] });
  const login = `Basic ${Buffer.from(`${LOGIN.username}:${LOGIN.password}`).toString("base64")}`;
  const server = createServer(({ url, headers }, response) => {
    const query = new URLSearchParams(url.split("?")[1]);
    const scopes = headers.authorization === login ? query.getAll("scope").map((scope) => scope.split(":")) : [];
    const access = scopes.map(([type, name, actions]) => ({ type, name, actions: actions.split(",") }));
    const text = `${header}.${encode({ iss: "issuer", aud: query.get("service"), exp: 2 ** 32, access })}`;
    const signature = sign("sha256", Buffer.from(text), { key: readFileSync(key), dsaEncoding: "ieee-p1363" });
    response.end(JSON.stringify({ token: `${text}.${signature.toString("base64url")}` }));
  });
  const realm = `http://127.0.0.1:${await listen(t, server)}/token`;
  return { auth: { token: { realm, service: "judge", issuer: "issuer", rootcertbundle: cert } } };
}

describe("docker-registry", { ...needs("docker-registry", "openssl"), timeout: 20_000 }, () => {
  test("accepts our tokens for a push, a mount and a pull", async (t) => {
    const { host } = await judge(t, (dir) => tokenAuth(t, dir));
    const access = { credentials: LOGIN };
    await (await target(t, `${host}/first`, access)).writeBlob([IMAGE.bytes]);
    const stranger = await source(t, `${host}/first`);
    await assert.rejects(readBlob(stranger, IMAGE.layer), { code: "DENIED" });
    // This source cannot read the blob, so only a mount brings it over.
    await (await target(t, `${host}/second`, access)).copyBlob(stranger, IMAGE.layer);
    assert.deepEqual(await readBlob(await source(t, `${host}/second`, access), IMAGE.layer), IMAGE.bytes);
  });

  test("takes a blob through a gateway that limits bodies and breaks off in one", async (t) => {
    const { port } = await judge(t);
    let patches = 0;
    const gateway = createServer((incoming, response) => {
      const { method, url: path, headers } = incoming;
      if (headers["transfer-encoding"]) return response.writeHead(411).end();
      const onward = request({ host: "127.0.0.1", port, method, path, headers, agent: false }, (reply) =>
        reply.pipe(response.writeHead(reply.statusCode, reply.headers)),
      );
      incoming.pipe(onward.on("error", () => response.destroy()));
      if (method === "PATCH" && ++patches === 2) incoming.once("data", () => onward.end().socket?.end());
    });
    const reference = `127.0.0.1:${await listen(t, gateway)}/app`;
    const bytes = noise(9 * 2 ** 20);
    const blob = await (await target(t, reference)).writeBlob([bytes]);
    assert.ok((await readBlob(await source(t, reference), blob)).equals(bytes));
    assert.ok(patches > 3);
  });
});
