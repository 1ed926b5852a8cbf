import { diagnose, hostChecks } from "../container/doctor.js";
import { printable } from "../errors.js";
import { containerdChecks } from "../snapshotter/doctor.js";
import { defineCommand } from "./command.js";
import { printableJson } from "./json.js";
import { cacheFlags, jsonFlag } from "./shared-flags.js";

export default defineCommand({
  flags: {
    "cache-dir": cacheFlags["cache-dir"],
    "containerd-config": { value: "FILE", help: "containerd's configuration, if not in its default place" },
    ...jsonFlag,
  },
  async run(values) {
    const findings = await diagnose([
      ...hostChecks({ cacheDir: values["cache-dir"] }),
      ...(await containerdChecks(values["containerd-config"])),
    ]);
    const width = Math.max(...findings.map(({ name }) => name.length));
    const lines = findings.map(({ ok, name, detail, neededFor, remedy = "" }) => {
      const text = ok ? detail : `${detail} (needed for ${neededFor}). ${remedy}`.trim();
      return `${ok ? "ok     " : "missing"}  ${name.padEnd(width)}  ${printable(text)}`;
    });
    console.log(values.json ? printableJson(findings, 2) : lines.join("\n"));
    return findings.some(({ ok, essential }) => essential && !ok) ? 1 : 0;
  },
});
