import assert from "node:assert/strict";
import { hash } from "node:crypto";
import { on } from "node:events";
import { existsSync, readFileSync } from "node:fs";
import { connect } from "node:net";
import { join } from "node:path";
import { after, before, describe, test } from "node:test";
import { findKernel, runGuest, startGuest } from "#tools/testbed/guest.js";
import { run, start } from "#tools/testbed/process.js";
import { startRegistry } from "#tools/testbed/registry.js";
import { removeDir, tempDir } from "#tools/testbed/scratch.js";
import { publish, startDaemon } from "../nydusd/client.js";
import { LAZULI } from "../support/cli.js";
import { busyboxLayer, noise, prose } from "../support/images.js";
import { needs } from "../support/needs.js";

const kernel = { met: findKernel(), lacking: "Debian's cloud kernel (node build/testbed/fetch-kernel.js)" };
const MiB = 1 << 20;

/**
 * Run by busybox at the root of a tree, on the host and in the guest. Directories' sizes are the file system's own.
 * Long output is hashed, because the serial console drops bytes when its reader is slow.
 */
const LISTING = `
find . ! -type d | sort | xargs stat -c '%N %f %u %g %s %h %Y %t:%T' | md5sum
find . -type d | sort | xargs stat -c '%n %f %u %g %Y'
find . -type f | sort | xargs md5sum | md5sum`;

const data = [
  { path: "./" },
  { path: "data/", mode: 0o2750, uid: 3_000_000, gid: 5 },
  { path: "data/noise", data: noise(16 * MiB + 1) },
  { path: "data/prose", data: prose(300_000), mode: 0o4755 },
  { path: "data/same", link: "data/prose", mode: 0o4755 },
  { path: "data/empty" },
  { path: "data/null", type: "char", major: 1, minor: 3 },
  { path: "data/many/" },
  ...Array.from({ length: 300 }, (_, i) => ({ path: `data/many/${"n".repeat(i % 50)}${i}`, data: noise(17 * i, i) })),
];

describe("a QEMU guest", {
  ...needs("root", "qemu-system-x86_64", "busybox", "cpio", kernel),
  timeout: 180_000,
}, () => {
  let dir, registry, image, server, socket;

  before(async () => {
    dir = tempDir();
    socket = join(dir, "fs.sock");
    registry = await startRegistry();
    image = await publish(registry, dir, "app", [busyboxLayer(), data]);
    registry.log.length = 0;
    server = start([...LAZULI, "mount", image.reference, "--virtiofs", socket, "--cache-dir", join(dir, "cache")]);
    await server.printed(/virtio-fs/);
  });
  after(async () => {
    await server?.stop();
    await registry.close();
    await removeDir(dir);
  });

  test("with 8 GiB runs a program from a lazy image, and sees the source's tree", async () => {
    assert.ok(registry.bytesSent() < 4 * MiB, "the data is not fetched up front");
    const script = `chroot /mnt /bin/echo it runs; cd /mnt; ${LISTING}`;
    const output = await runGuest({ dir, socket, script, memory: "8G", device: ["num-request-queues=2"] });
    const listing = await run(["busybox", "sh", "-ec", LISTING], { cwd: image.source, env: { PATH: "/bin:/usr/bin" } });
    assert.equal(output, `it runs\n${listing}`);
  });

  test("is followed by the next, which reboots with plain rings, and leaves nothing behind", async () => {
    const eventfds = () => run(["find", `/proc/${server.pid}/fd`, "-lname", "*eventfd*"]);
    const mapsGuest = () => readFileSync(`/proc/${server.pid}/maps`, "utf8").includes("memory-backend");
    await server.until(() => !mapsGuest());
    const before = await eventfds();
    const script = "echo read $(cat /mnt/etc/group | wc -l); reboot -f";
    const guest = await startGuest({ dir, socket, script, device: ["event_idx=off", "indirect_desc=off"] });
    await guest.printed(/read 2.*read 2/s);
    assert.ok(mapsGuest());
    await guest.stop("SIGKILL");
    await server.until(() => !mapsGuest());
    assert.equal(await eventfds(), before);
    await server.stop();
    assert.deepEqual([await server.exited, existsSync(socket)], [0, false]);
  });

  test("sees the daemon's mounts come and go, and may be paused in the middle of a read", async (t) => {
    const small = await publish(registry, dir, "small", [[{ path: "name", data: "small\n" }]]);
    const [device, monitor] = [join(dir, "daemon.sock"), join(dir, "monitor.sock")];
    const daemon = await startDaemon(join(dir, "api.sock"), ["virtiofs", "--sock", device]);
    t.after(() => daemon.stop());
    await daemon.mount("/app", image, image.config(dir));
    const script = `
      echo first $(ls /mnt) $(ls /mnt/pods/small 2>/dev/null)
      until [ -d /mnt/pods/small ]; do sleep 0.02; done
      echo then $(ls /mnt) $(cat /mnt/pods/small/name) $(wc -l </mnt/app/etc/group)
      while [ -d /mnt/pods ]; do sleep 0.02; done
      echo last $(ls /mnt)
      until [ -d /mnt/go ]; do sleep 0.02; done
      md5sum </mnt/app/data/noise`;
    const guest = await startGuest({
      dir,
      socket: device,
      script,
      args: ["-monitor", `unix:${monitor},server,nowait`],
    });
    t.after(() => guest.stop());
    await guest.printed(/first app\n/);
    await daemon.mount("/pods/small", small, small.config(dir));
    await guest.printed(/then app pods small 2\n/);
    await daemon.api("DELETE", "/mount?mountpoint=/pods/small");
    await guest.printed(/last app\n/);

    let asked = false;
    let paused = false;
    registry.options.hook = async () => {
      asked = true;
      await guest.until(() => paused);
    };
    await daemon.mount("/go", small, small.config(dir));
    await guest.until(() => asked);
    const control = connect(monitor).setEncoding("utf8");
    control.write("stop\ninfo status\n");
    for await (const [text] of on(control, "data")) if (text.includes("paused")) break;
    paused = true;
    await guest.until(() => registry.log.every(({ status }) => status !== 0));
    control.end("cont\n");
    await guest.printed(new RegExp(hash("md5", readFileSync(join(image.source, "data/noise")))));
  });
});
