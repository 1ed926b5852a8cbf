// Flags of the commands that read one image and write another.
import type { Values } from "./command.js";
import { accessFlags, accessOptions } from "./shared-flags.js";

export const transferFlags = {
  source: { value: "REF", required: true, help: "The image to read" },
  target: { value: "REF", required: true, help: "Where to write it" },
  platform: { value: "OS/ARCH", multiple: true, help: "Platforms to take, with commas between (default: this host's)" },
  "all-platforms": { help: "Take every platform of an index" },
  ...accessFlags,
  "source-insecure": { help: "Do not verify the source registry's certificate" },
  "target-insecure": { help: "Do not verify the target registry's certificate" },
} as const;

export function transferOptions(values: Values<typeof transferFlags>) {
  const access = accessOptions(values);
  return {
    source: values.source,
    target: values.target,
    sourceAccess: { ...access, insecure: values.insecure || values["source-insecure"] },
    targetAccess: { ...access, insecure: values.insecure || values["target-insecure"] },
    platforms: values.platform.flatMap((list) => list.split(",")).filter((platform) => platform.trim()),
    allPlatforms: values["all-platforms"],
  };
}
