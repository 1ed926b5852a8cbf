import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { describeError } from "#src/errors.js";
import { readBytes } from "#src/oci/manifest.js";
import { dockerCredentials } from "#src/oci/registry/docker-config.js";
import { dockerLogin, IMAGE, LOGIN, scratch, script, serve, setEnv, write } from "./support.js";

const read = async (from) =>
  assert.deepEqual(await readBytes(from, IMAGE.layer.digest, 7, 9), IMAGE.bytes.subarray(7, 16));
const readMany = (from) => Promise.all(Array.from({ length: 32 }, () => read(from)));
const privateRegistry = (t, type, more) => serve(t, { auth: { type, ...LOGIN }, ...more });

describe("tokens and passwords", { timeout: 20_000 }, () => {
  for (const [name, refusal] of [
    ["401", undefined],
    ["a bare 403", { status: 403 }],
    ["Harbor's Basic challenge", { status: 401, headers: { "www-authenticate": 'Basic realm="harbor"' } }],
  ]) {
    test(`a token that expires with ${name} is renewed once for all readers`, async (t) => {
      const { open, registry, count } = await privateRegistry(t, "token");
      const from = await open({ credentials: LOGIN });
      await readMany(from);
      assert.equal(count("token"), 1);
      registry.options.hook = async (_, { answer }) => ((await answer()).status === 401 ? refusal : undefined);
      registry.expireTokens();
      await readMany(from);
      assert.equal(count("token"), 2);
    });
  }

  test("a token is renewed before it expires, whether reads go on or pause", async (t) => {
    const { open, count } = await serve(t, { auth: { type: "token", tokenSeconds: 1 } });
    const from = await open();
    while (count("token") < 2) await read(from).then(() => sleep(20));
    await sleep(1100);
    await read(from);
    assert.deepEqual([count("blob", 401), count("token")], [1, 3]);
  });

  for (const type of ["basic", "token"]) {
    test(`${type}: a rotated password is read again, even if the registry has it first`, async (t) => {
      const { open, registry, dir } = await privateRegistry(t, type);
      dockerLogin(dir, registry.host);
      const from = await open();
      await read(from);
      const rotate = (password) => {
        registry.options.auth.password = password;
        registry.expireTokens();
        return () => dockerLogin(dir, registry.host, { ...LOGIN, password });
      };
      rotate("second")();
      await readMany(from);
      const save = rotate("third");
      write(join(dir, "config.json"), '{"auths": {');
      await Promise.all([readMany(from), sleep(200).then(save)]);
    });

    test(`${type}: a refused login says whose it was, and what to do`, async (t) => {
      const { open, registry, dir } = await privateRegistry(t, type);
      const failure = async () => (await open()).readManifest().then(assert.fail, describeError);
      assert.match(await failure(), /^127\S+ refused .* without a login\. .*'docker login 127\S+'\.$/);
      dockerLogin(dir, registry.host, { ...LOGIN, password: "hunter2" });
      const message = await failure();
      assert.match(message, /refused .* with the login in \S+config.json\. /);
      assert.doesNotMatch(message, /hunter2/);
      assert.ok(registry.log.length <= 6);
    });

    test(`${type}: a redirect's host is told no secret`, async (t) => {
      const { open, registry, dir } = await privateRegistry(t, type, { redirectSeconds: 60 });
      write(join(dir, registry.host, "hosts.toml"), '[header]\nx-secret = "s"');
      await read(await open({ credentials: LOGIN, hostsDirs: [dir] }));
      const last = (kind) => registry.log.findLast((request) => request.kind === kind).headers;
      assert.equal(last("blob")["x-secret"], "s");
      assert.deepEqual([last("storage").authorization, last("storage")["x-secret"]], [undefined, undefined]);
    });
  }

  test("a challenge from a redirect's host is not answered", async (t) => {
    const { open, registry, count } = await serve(t, { redirectSeconds: 60 });
    const headers = { "www-authenticate": `Bearer realm="http://${registry.host}/token"` };
    registry.options.hook = ({ kind }) => (kind === "storage" ? { status: 401, headers } : undefined);
    await assert.rejects(read(await open({ credentials: LOGIN })), { code: "DENIED" });
    assert.equal(count("token"), 0);
  });

  test("an identity token is exchanged, and a registry token is sent as it is", async (t) => {
    const { open, registry, count } = await privateRegistry(t, "token");
    await read(await open({ credentials: { identityToken: LOGIN.password } }));
    assert.equal(registry.log[1].method, "POST");
    const registryToken = registry.log.at(-1).headers.authorization.replace("Bearer ", "");
    await read(await open({ credentials: { registryToken } }));
    assert.equal(count("token"), 1);
  });

  test("the scope tells logins apart, and takes no request", async (t) => {
    const { open, registry, dir } = await privateRegistry(t, "basic");
    const scope = async (access) => (await open(access)).scope();
    const anonymous = await open();
    assert.equal(await anonymous.scope(), "public");
    dockerLogin(dir, registry.host);
    assert.match(await scope(), /^[a-f\d]{64}$/);
    assert.equal(await scope({ credentials: LOGIN }), await scope());
    assert.notEqual(await scope({ credentials: { ...LOGIN, password: "other" } }), await scope());
    assert.equal(registry.log.length, 0);
    await assert.rejects(read(anonymous), { code: "DENIED" }, "what is declared public is never read with a login");
  });
});

describe("Docker's configuration", { timeout: 20_000 }, () => {
  const lookUp = async (dir, config, registry = "r.test", repository = "team/app") =>
    (await dockerCredentials(write(join(dir, "config.json"), config), registry, repository)).credentials;

  test("is read however it was saved", async (t) => {
    const dir = scratch(t);
    const auth = btoa("ada:a:b\n");
    for (const key of ["r.test", "https://R.test/v1/", " http://r.test/v2 ", "r.test/team"]) {
      const text = `\uFEFF\r\n{"Auths": {"r.test/other": {"auth": "eDp5"},\r\n "${key}": {"Auth": " ${auth} "}}}\r\n`;
      assert.deepEqual(await lookUp(dir, text), { username: "ada", password: "a:b" });
    }
    assert.deepEqual(await lookUp(dir, { auths: { "https://index.docker.io/v1/": LOGIN } }, "docker.io"), LOGIN);
    assert.equal(await lookUp(dir, { auths: { "r.test:5000": LOGIN, "r.test/te": LOGIN, "r.test": {} } }), undefined);
    assert.equal(await lookUp(dir, ""), undefined);
    await assert.rejects(lookUp(dir, '{"auth": hunter2'), ({ message }) =>
      /config.json is not valid JSON$/.test(message),
    );
    await assert.rejects(lookUp(dir, { auths: { "r.test": { auth: btoa("ada") } } }), { message: /USER:PASSWORD/ });
  });

  test("names helpers, for one registry or for all", async (t) => {
    const dir = scratch(t);
    setEnv(t, { PATH: `${dir}:${process.env.PATH}` });
    script(join(dir, "docker-credential-echo"), `printf '{"Username":"%s","Secret":"%s"}' "$1" "$(cat)"`);
    script(join(dir, "docker-credential-token"), `echo '{"Username":"<token>","Secret":"t"}'`);
    script(join(dir, "docker-credential-empty"), "echo credentials not found in native keychain; exit 1");
    script(join(dir, "docker-credential-locked"), "echo the keyring is locked; exit 1");
    const config = { credsStore: "echo", credHelpers: { "r.test": "token" } };
    assert.deepEqual(await lookUp(dir, config), { identityToken: "t" });
    assert.deepEqual(await lookUp(dir, config, "docker.io"), {
      username: "get",
      password: "https://index.docker.io/v1/",
    });
    assert.deepEqual(await lookUp(dir, { credsStore: "empty", auths: { "r.test": LOGIN } }), LOGIN);
    await assert.rejects(lookUp(dir, { credsStore: "locked" }), { code: "DENIED", message: /keyring is locked/ });
  });

  test("a helper that is not installed stops no public pull, and is named when a login is needed", async (t) => {
    const { open, registry, dir } = await serve(t, { auth: { type: "token" } });
    write(join(dir, "config.json"), { credsStore: "absent" });
    await read(await open());
    registry.options.auth = { type: "token", ...LOGIN };
    await assert.rejects(read(await open()), { message: /docker-credential-absent is not installed/ });
  });
});

test("a kubelet provider is asked once for as long as it says, and again when its login is refused", async (t) => {
  const { open, registry, dir } = await privateRegistry(t, "basic");
  const config = write(
    join(dir, "providers.yaml"),
    `providers:
      - { name: unrelated, matchImages: ["*.example.org"] }
      - name: cloud
        apiVersion: credentialprovider.kubelet.k8s.io/v1
        matchImages: ["127.0.*.1:${registry.port}"]
        defaultCacheDuration: 1h30m
        args: ["${dir}/reply"]
        env: [{ name: CALLS, value: "${dir}/calls" }]`,
  );
  script(join(dir, "cloud"), 'cat >>"$CALLS"; echo >>"$CALLS"; cat "$1"');
  const answer = (password, cacheDuration) => {
    registry.options.auth.password = password;
    const auth = { "*.0.0.1": { username: "no" }, [registry.host]: { ...LOGIN, password } };
    write(join(dir, "reply"), { cacheKeyType: "Registry", cacheDuration, auth });
  };
  const calls = () => readFileSync(join(dir, "calls"), "utf8").trim().split("\n").map(JSON.parse);
  const access = { credentialProviders: { config, binDir: dir } };

  answer("first");
  const from = await open(access);
  await Promise.all([readMany(from), read(await open(access))]);
  await read(await open(access));
  assert.deepEqual(
    calls().map(({ kind, image }) => [kind, image]),
    [["CredentialProviderRequest", `${registry.host}/app`]],
  );
  answer("second", "0s");
  await readMany(from);
  assert.equal(calls().length, 2);
  await read(await open(access));
  assert.equal(calls().length, 3);

  // A pull secret that came from the provider is used as it is while it works.
  const pulled = await open({ ...access, credentials: { ...LOGIN, password: "second" } });
  await read(pulled);
  assert.equal(calls().length, 3);
  answer("third");
  await read(pulled);
  assert.equal(calls().length, 4);
});
