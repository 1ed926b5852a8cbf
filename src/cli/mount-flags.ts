// What `mount` and `run` share.
import { printable } from "../errors.js";
import type { ImageSpec } from "../image/types.js";
import { LOG_LEVELS, type Log } from "../log.js";
import type { Values } from "./command.js";
import { imageFlags, imageSpec } from "./shared-flags.js";

export const mountFlags = {
  driver: { value: "NAME", choices: ["auto", "erofs", "fuse"], help: "Who serves the tree (default: auto)" },
  fill: { help: "Fetch the whole image in the background" },
  "prefetch-path": { value: "PATH", multiple: true, help: "Fetch this file or folder in the background" },
  ...imageFlags,
  "log-level": { value: "LEVEL", choices: LOG_LEVELS, help: "What to print on stderr (default: warn)" },
} as const;

export function mountSpec(reference: string, values: Values<typeof mountFlags>): ImageSpec {
  return { ...imageSpec(reference, values), fill: values.fill, prefetchPaths: values["prefetch-path"] };
}

export function stderrLog(values: Values<typeof mountFlags>): Log {
  return (level, message, fields = {}) => {
    if (LOG_LEVELS.indexOf(level) < LOG_LEVELS.indexOf(values["log-level"] ?? "warn")) return;
    const details = Object.entries(fields).map(([name, value]) => ` ${name}=${JSON.stringify(value)}`);
    process.stderr.write(`lazuli: ${printable(message + details.join(""))}\n`);
  };
}
