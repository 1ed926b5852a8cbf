import assert from "node:assert/strict";
import { readdirSync, readFileSync, readlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { afterEach, before, describe, test } from "node:test";
import { startContainer } from "#src/container/start.js";
import { openImage } from "#src/image/open.js";
import { imageHandler } from "#src/mount/fuse/image.js";
import { mountHandler } from "#src/mount/in-process.js";
import { finish, start } from "#tools/testbed/process.js";
import { mountsUnder } from "#tools/testbed/scratch.js";
import { until, useImage } from "../mount/sample.js";
import { LAZULI } from "../support/cli.js";
import { busyboxLayer } from "../support/images.js";
import { needs } from "../support/needs.js";

const APP = [
  {
    path: "etc/real-passwd",
    data: "# users\r\nroot:x:0:0::/root:/bin/sh\r\n\r\napp:x:1000:1001::/home/app:/bin/sh\r\n",
  },
  { path: "etc/passwd", target: "/etc/real-passwd" },
  { path: "etc/group", data: "root:x:0:\napp:x:1001:\nextra:x:50:other,app\n" },
  { path: "home/app/", uid: 1000 },
  { path: "zero", type: "char", major: 1, minor: 5, mode: 0o666 },
];
const config = {
  Entrypoint: ["sh", "-c"],
  Cmd: ['echo "$(id) $PWD $HOME $A $B"'],
  Env: ["PATH=/bin", "A=image", "B=image"],
  User: "app",
  WorkingDir: "/home/app",
};

describe("lazuli run", { ...needs("root", "fuse", "overlay", "runc", "busybox"), timeout: 90_000 }, () => {
  const sample = useImage(() => [busyboxLayer(), APP], { config });
  let env;
  before(() => {
    env = { ...process.env, TMPDIR: sample.folder("odd, name:"), LAZULI_CACHE_DIR: sample.folder(), PASSED: "on" };
  });
  afterEach(() => assert.deepEqual([readdirSync(env.TMPDIR), mountsUnder(sample.dir)], [[], []]));

  const argv = (flags, ...command) => [...LAZULI, "run", ...flags, sample.reference, "--", ...command];
  const begin = (flags, command, input) =>
    start(argv(flags, ...[command ?? []].flat()), { env, input, timeoutMs: 30_000 });
  const output = (...args) => finish(begin(...args));

  async function failure(...args) {
    const child = begin(...args);
    await assert.rejects(finish(child));
    return `${await child.exited} ${child.log()}`;
  }

  for (const driver of ["fuse", "auto"]) {
    test(`follows the image's configuration, with the ${driver} driver`, async () => {
      assert.equal(
        await output(["--driver", driver, "-e", "B=flag"]),
        "uid=1000(app) gid=1001(app) groups=50(extra),1001(app) /home/app /home/app image flag\n",
      );
    });
  }

  test("takes a user, a folder, variables, volumes and standard input", async () => {
    const shared = sample.folder();
    writeFileSync(join(shared, "in"), "from the host\n");
    const flags = ["-i", "-u", "0:extra", "-w", "/rw", "-e", "PASSED", "-v", `${shared}:/rw`, "-v", `${shared}:/ro:ro`];
    const script = "cat /ro/in; cat > out; id -g; echo $PASSED; touch /ro/x 2>&1; true";
    assert.equal(await output(flags, script, "typed"), "from the host\n50\non\ntouch: /ro/x: Read-only file system\n");
    assert.equal(readFileSync(join(shared, "out"), "utf8"), "typed");
  });

  test("confines root, on a writable overlay and the host's network", async () => {
    const script = `echo $$; echo new > /etc/group; cat /etc/group; grep CapEff /proc/self/status
      head -c1 /zero 2>&1; mknod /dev/z c 1 5 2>&1; wc -c < /proc/timer_list; readlink /proc/self/ns/net; cat /etc/hosts`;
    const lines = [
      ...["1", "new", "CapEff:\t00000000a00425fb", "head: /zero: Permission denied"],
      ...["mknod: /dev/z: Operation not permitted", "0", readlinkSync("/proc/self/ns/net")],
    ];
    assert.equal(await output(["-u", "root"], script), `${lines.join("\n")}\n${readFileSync("/etc/hosts", "utf8")}`);
  });

  test("exits with the command's status, and prints statistics", async () => {
    assert.match(await failure(["--stats"], "exit 7"), /^7 fetched .* requests\nwaited /);
  });

  test("says why a container cannot start", async () => {
    assert.match(await failure(["--entrypoint", "nothing"]), /^127 .*not found/);
    assert.match(await failure(["-u", "ghost"]), /^1 lazuli: the image's \/etc\/passwd has no user "ghost"/);
    assert.match(await failure(["--runtime", "nothing"]), /^1 lazuli: this host has no container runtime/);
    assert.match(await failure(["-v", "/no/such:/x"]), /^1 lazuli: the volume \/no\/such does not exist/);
  });

  test("gives a terminal", needs("script"), async () => {
    const line = argv(["-it"], "tty").map((word) => `'${word}'`);
    assert.match(await finish(start(["script", "-qec", line.join(" "), "/dev/null"], { env })), /\/dev\/pts\/0/);
  });

  test("refuses to give a terminal where there is none", async () => {
    for (const flag of ["-t", "-it"]) {
      assert.match(await failure([flag], "tty"), /^2 lazuli: -t needs a terminal[^\n]+Leave out -t\.\n$/);
    }
  });

  test("passes signals on", async () => {
    const child = begin([], "trap 'exit 9' TERM; echo ready; sleep 20 & wait");
    await child.printed(/ready/);
    await child.stop("SIGTERM");
    assert.equal(await child.exited, 9);
  });

  test("kills a container that ignores three interrupts", async () => {
    const child = begin([], "trap 'echo ignored' INT; echo ready; while :; do sleep 20 & wait; done");
    for (const pattern of [/ready/, /ignored/, /ignored\nignored/]) {
      await child.printed(pattern);
      child.process.kill("SIGINT");
    }
    assert.equal(await child.exited, 137);
  });

  test("runs on a mount that this process serves, line by line, until it is stopped", async (t) => {
    const image = await openImage(sample.spec());
    t.after(() => image.close());
    const mounted = await mountHandler(imageHandler(image), sample.folder(), { rootfs: true });
    const lines = [];
    const container = await startContainer(mounted.path, await image.config(), {
      command: ["echo out > /dev/stdout; echo err >&2; sleep 20"],
      onLine: (line, stream) => lines.push(`${stream} ${line}`),
    });
    await until(() => lines.length === 2).finally(() => container.kill("SIGKILL"));
    assert.equal(await container.exited.finally(mounted.close), 137);
    assert.deepEqual(lines.sort(), ["stderr err", "stdout out"]);
  });
});
