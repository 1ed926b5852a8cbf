import { mount } from "../daemon/mount.js";
import { LazuliError, printable } from "../errors.js";
import { defineCommand, type Values } from "./command.js";
import { mountFlags, mountSpec, stderrLog } from "./mount-flags.js";

const SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP"];

async function serveGuests(reference: string, socket: string, values: Values<typeof mountFlags>): Promise<void> {
  const { mountVirtiofs } = await import("../mount/virtio/mount.js");
  const device = await mountVirtiofs(mountSpec(reference, values), socket, { log: stderrLog(values) });
  await new Promise((resolve) => {
    for (const name of SIGNALS) process.on(name, resolve);
    console.log(printable(`serving ${reference} on ${socket} (virtio-fs)`));
  });
  await device.close();
}

export default defineCommand({
  operands: "REF [DIR]",
  flags: { ...mountFlags, virtiofs: { value: "SOCKET", help: "Serve it to virtual machines here, in place of DIR" } },
  async run(values, [reference, dir]) {
    if (values.virtiofs !== undefined) {
      if (dir !== undefined || values.driver) throw new LazuliError("USAGE", "--virtiofs takes no DIR and no --driver");
      return serveGuests(reference, values.virtiofs, values);
    }
    if (dir === undefined) throw new LazuliError("USAGE", "DIR is missing", { remedy: "See 'lazuli mount --help'." });
    const stop = new AbortController();
    const { signal } = stop;
    const stopped = new Promise((resolve) => signal.addEventListener("abort", resolve));
    const mounting = mount(mountSpec(reference, values), dir, {
      driver: values.driver,
      log: stderrLog(values),
      signal,
    });
    for (const name of SIGNALS) process.on(name, () => stop.abort());
    const mounted = await mounting.catch((error) => (signal.aborted ? undefined : Promise.reject(error)));
    if (!mounted) return;
    console.log(printable(`mounted ${reference} on ${mounted.path} (${mounted.driver})`));
    await Promise.race([stopped, mounted.ended]);
    await mounted.close();
  },
});
