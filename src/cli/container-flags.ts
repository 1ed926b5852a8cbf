// The flags of commands that run a container. They are spelled as Docker's.
import type { ContainerOptions, Volume } from "../container/types.js";
import { LazuliError } from "../errors.js";
import type { Values } from "./command.js";

export const containerFlags = {
  env: { value: "NAME[=VALUE]", short: "e", multiple: true, help: "Set a variable, or pass on this shell's" },
  volume: { value: "SOURCE:TARGET[:ro]", short: "v", multiple: true, help: "Share a file or folder of the host" },
  user: { value: "USER[:GROUP]", short: "u", help: "Run as this user, by name or number" },
  workdir: { value: "DIR", short: "w", help: "Start in this folder" },
  entrypoint: { value: "PROGRAM", help: "Replace the image's entry point" },
  runtime: { value: "PROGRAM", help: "The OCI runtime (default: crun, else runc)" },
} as const;

export function containerOptions(values: Values<typeof containerFlags>, command: string[]): ContainerOptions {
  const { user, workdir, entrypoint, runtime } = values;
  return {
    command,
    entrypoint: entrypoint === undefined ? undefined : [entrypoint].filter(Boolean),
    env: values.env.flatMap(parseVariable),
    volumes: values.volume.map(parseVolume),
    user,
    workdir,
    runtime,
  };
}

function parseVariable(text: string): string[] {
  const [, name, value] = /^\s*([^=\s]+)(?:\s*$|=(.*))/s.exec(text) ?? [];
  if (!name) throw new LazuliError("USAGE", `--env takes NAME=VALUE or NAME, not "${text}"`);
  const chosen = value ?? process.env[name];
  return chosen === undefined ? [] : [`${name}=${chosen}`];
}

function parseVolume(text: string): Volume {
  const [, source, target, mode] = /^([^:]+):([^:]+)(?::(ro|rw))?$/i.exec(text.trim()) ?? [];
  if (!source) throw new LazuliError("USAGE", `--volume takes SOURCE:TARGET or SOURCE:TARGET:ro, not "${text}"`);
  return { source, target, readOnly: mode?.toLowerCase() === "ro" };
}
