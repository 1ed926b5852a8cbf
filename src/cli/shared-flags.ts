// Flags that several commands take, and the options that they stand for.
import type { ImageSpec } from "../image/types.js";
import type { AccessOptions } from "../oci/types.js";
import { parseSize } from "../units.js";
import type { Values } from "./command.js";

export const jsonFlag = { json: { help: "Print JSON" } } as const;

export const accessFlags = {
  "plain-http": { help: "Allow plain HTTP to a registry that is not on loopback" },
  insecure: { help: "Do not verify the registry's certificate" },
  "ca-file": { value: "FILE", multiple: true, help: "Also trust this certificate authority" },
  "hosts-dir": {
    value: "DIR",
    multiple: true,
    help: "Read mirrors and certificates from containerd's hosts.toml here",
  },
} as const;

export function accessOptions(values: Values<typeof accessFlags>): AccessOptions {
  return {
    plainHttp: values["plain-http"],
    insecure: values.insecure,
    caFiles: values["ca-file"],
    hostsDirs: values["hosts-dir"].length > 0 ? values["hosts-dir"] : undefined,
  };
}

export const cacheFlags = {
  "cache-dir": { value: "DIR", help: "Where fetched data is kept (or LAZULI_CACHE_DIR)" },
  "cache-limit": { value: "SIZE", help: "The most that the cache holds, such as 20G (or LAZULI_CACHE_LIMIT)" },
} as const;

export function cacheOptions(values: Values<typeof cacheFlags>) {
  const limit = values["cache-limit"];
  return { cacheDir: values["cache-dir"], cacheLimit: limit === undefined ? limit : parseSize(limit, "--cache-limit") };
}

/** For commands that open one image. */
export const imageFlags = {
  platform: { value: "OS/ARCH", help: "The platform to pick from an index (default: this host's)" },
  ...accessFlags,
  ...cacheFlags,
} as const;

export function imageSpec(reference: string, values: Values<typeof imageFlags>): ImageSpec {
  return { origin: { reference, access: accessOptions(values), platform: values.platform }, ...cacheOptions(values) };
}
