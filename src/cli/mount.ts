import { mount } from "../daemon/mount.js";
import { printable } from "../errors.js";
import { defineCommand } from "./command.js";
import { mountFlags, mountSpec, stderrLog } from "./mount-flags.js";

export default defineCommand({
  operands: "REF DIR",
  flags: mountFlags,
  async run(values, [reference, dir]) {
    const stop = new AbortController();
    const { signal } = stop;
    const stopped = new Promise((resolve) => signal.addEventListener("abort", resolve));
    const mounting = mount(mountSpec(reference, values), dir, {
      driver: values.driver,
      log: stderrLog(values),
      signal,
    });
    for (const name of ["SIGINT", "SIGTERM", "SIGHUP"]) process.on(name, () => stop.abort());
    const mounted = await mounting.catch((error) => (signal.aborted ? undefined : Promise.reject(error)));
    if (!mounted) return;
    console.log(printable(`mounted ${reference} on ${mounted.path} (${mounted.driver})`));
    await Promise.race([stopped, mounted.ended]);
    await mounted.close();
  },
});
