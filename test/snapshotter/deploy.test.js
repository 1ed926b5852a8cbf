import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { after, before, describe, test } from "node:test";
import { fileURLToPath } from "node:url";
import { parse } from "smol-toml";
import { DEFAULT_ADDRESS, DEFAULT_ROOT } from "#src/snapshotter/defaults.js";
import { run } from "#tools/testbed/process.js";
import { removeDir, tempDir } from "#tools/testbed/scratch.js";

const DEPLOY = fileURLToPath(new URL("../../deploy", import.meta.url));
const read = (...path) => fs.readFileSync(join(...path), "utf8");

test("containerd's configurations name the snapshotter's default socket and root", () => {
  const plugins = ["1.6", "1.7", "2"].map((version) => parse(read(DEPLOY, `containerd-${version}.toml`)).proxy_plugins);
  for (const { nydus } of plugins) assert.equal(nydus.address, DEFAULT_ADDRESS);
  assert.equal(plugins[2].nydus.exports.root, DEFAULT_ROOT);
});

test("the unit spares the serving process and shares the host's mounts", () => {
  const unit = read(DEPLOY, "lazuli-snapshotter.service");
  assert.match(unit, /^KillMode=process$/m);
  assert.doesNotMatch(unit, /^(Private|Protect|Mount|Bind|ReadOnly|ReadWrite|Inaccessible|RuntimeDirectory)\w*=/m);
});

describe("the node installer", { timeout: 20_000 }, () => {
  let dir, host;

  /** Returns the commands that it ran on the node, where all succeed but those that hold `failing`. */
  async function install(build, { flags = "", failing = "nothing" } = {}) {
    const log = join(dir, "commands");
    fs.writeFileSync(log, "");
    fs.writeFileSync(join(dir, "staged/BUILD"), build);
    const nsenter = `#!/bin/sh\nshift 4\necho "$*" >>${log}\ncase "$*" in *${failing}*) exit 1;; esac\n`;
    fs.writeFileSync(join(dir, "nsenter"), nsenter, { mode: 0o755 });
    const env = { PATH: `${dir}:${process.env.PATH}`, LAZULI_FLAGS: flags };
    await run([join(dir, "staged/deploy/install-node.sh"), host], { env });
    return read(log);
  }

  before(() => {
    dir = tempDir();
    host = join(dir, "host");
    fs.cpSync(DEPLOY, join(dir, "staged/deploy"), { recursive: true });
  });
  after(() => removeDir(dir));

  test("restarts the unit for a new build or new flags, and not for a new pod", async () => {
    assert.match(await install("one"), /systemctl restart/);
    assert.doesNotMatch(await install("one"), /systemctl restart/);
    assert.match(await install("one", { flags: "--fill" }), /systemctl restart/);
    assert.equal(read(host, "etc/default/lazuli"), "LAZULI_FLAGS=--fill\n");
    assert.match(await install("two", { flags: "--fill" }), /systemctl restart/);
    assert.deepEqual(fs.readdirSync(join(host, "opt/lazuli")), ["two"]);
  });

  test("keeps the operator's other settings", async () => {
    fs.appendFileSync(join(host, "etc/default/lazuli"), "HTTPS_PROXY=http://ann:$ecret@proxy\n");
    await install("two", { flags: "--driver fuse" });
    assert.equal(read(host, "etc/default/lazuli"), "HTTPS_PROXY=http://ann:$ecret@proxy\nLAZULI_FLAGS=--driver fuse\n");
    assert.equal(fs.statSync(join(host, "etc/default/lazuli")).mode & 0o777, 0o600);
    assert.doesNotMatch(await install("two", { flags: "--driver fuse" }), /systemctl restart/);
  });

  test("keeps the old build if the new one cannot run, and retries a restart that failed", async () => {
    await assert.rejects(install("three", { failing: "doctor" }));
    assert.match(read(host, "usr/local/bin/lazuli"), /\/opt\/lazuli\/two\/node/);
    await assert.rejects(install("three", { failing: "restart" }));
    assert.match(await install("three"), /systemctl restart/);
  });
});
