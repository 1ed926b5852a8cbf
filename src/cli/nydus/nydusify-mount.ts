import { mkdir } from "node:fs/promises";
import { defineCommand } from "../command.js";
import mount from "../mount.js";
import { imageFlags } from "../shared-flags.js";
import { nydusifyFlags } from "./nydusify-flags.js";

export default defineCommand({
  flags: nydusifyFlags({
    target: { value: "REF", required: true, help: "The image to mount" },
    "mount-path": { value: "DIR", help: "Where to mount it (default: ./image-fs)" },
    prefetch: { help: "Fetch the whole image in the background" },
    platform: imageFlags.platform,
  }),
  async run(values) {
    const { target, platform, "mount-path": dir = "./image-fs" } = values;
    await mkdir(dir, { recursive: true });
    const switches = { fill: values.prefetch, insecure: values["target-insecure"], "plain-http": values["plain-http"] };
    const given = Object.entries({ ...switches, platform }).filter(([, value]) => value !== undefined);
    return mount("lazuli mount", "", [...given.map(([name, value]) => `--${name}=${value}`), "--", target, dir]);
  },
});
