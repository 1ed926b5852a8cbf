import { writeFileSync } from "node:fs";
import { constants } from "node:os";
import { optimize } from "../container/optimize.js";
import { LazuliError, printable } from "../errors.js";
import { formatRecording } from "../format/recording.js";
import { defineCommand } from "./command.js";
import { containerFlags, containerOptions } from "./container-flags.js";
import { printableJson } from "./json.js";
import { describePack } from "./pack-report.js";
import { cacheFlags, cacheOptions, jsonFlag } from "./shared-flags.js";
import { transferFlags, transferOptions } from "./transfer-flags.js";

const { "all-platforms": _, ...oneImageFlags } = transferFlags;

export default defineCommand({
  operands: "[-- CMD...]",
  flags: {
    ...oneImageFlags,
    platform: { value: "OS/ARCH", help: "The platform to record (default: this host's)" },
    duration: { value: "TIME", help: "Stop recording a server after this long, such as 10s or 2m" },
    until: { value: "REGEX", help: "Stop recording a server when a line of its output matches" },
    "save-recording": { value: "FILE", help: "Also save the recording, for 'convert --recording'" },
    "oci-ref": { help: "If the source is an ordinary image, index its gzip layers rather than convert them" },
    ...containerFlags,
    ...cacheFlags,
    ...jsonFlag,
  },
  async run(values, command) {
    const { source, target, sourceAccess, targetAccess } = transferOptions({
      ...values,
      platform: [],
      "all-platforms": false,
    });
    const stop = new AbortController();
    const interrupt = (name: NodeJS.Signals) => stop.abort(128 + constants.signals[name]);
    for (const name of ["SIGINT", "SIGTERM"] as const) process.once(name, interrupt);
    const running = optimize({
      source,
      target,
      sourceAccess,
      targetAccess,
      platform: values.platform,
      ociRef: values["oci-ref"],
      ...cacheOptions(values),
      ...containerOptions(values, command),
      durationMs: values.duration === undefined ? undefined : parseDuration(values.duration),
      until: values.until === undefined ? undefined : parsePattern(values.until),
      signal: stop.signal,
      onLine: (line) => console.error(line),
      onNote: (note) => console.error(printable(note)),
      onRecorded(recording) {
        if (values["save-recording"]) writeFileSync(values["save-recording"], formatRecording(recording));
      },
    });
    try {
      const result = await running;
      console.log(values.json ? printableJson(result) : describePack(target, result));
      return 0;
    } catch (error) {
      if (stop.signal.aborted) return stop.signal.reason as number;
      throw error;
    }
  },
});

function parseDuration(text: string): number {
  const [, count, unit = "s"] = /^(\d+(?:\.\d+)?)\s*(ms|s|m|h)?$/.exec(text.trim().toLowerCase()) ?? [];
  const ms = Number(count) * ({ ms: 1, s: 1000, m: 60_000, h: 3_600_000 }[unit] ?? 0);
  if (!(ms > 0 && ms < 2 ** 31))
    throw new LazuliError("USAGE", `--duration takes a time such as 10s or 2m, not "${text}"`);
  return ms;
}

function parsePattern(text: string): RegExp {
  try {
    return new RegExp(text);
  } catch (cause) {
    throw new LazuliError("USAGE", `--until: ${(cause as Error).message}`, { cause });
  }
}
