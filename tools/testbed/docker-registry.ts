// Debian's docker-registry, on a free loopback port.
import { mkdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { run, start } from "./process.js";
import { accepts, freePort } from "./scratch.js";

export interface DockerRegistry {
  /** "127.0.0.1:PORT" */
  host: string;
  port: number;
  /** The configuration file, for `docker-registry garbage-collect`. */
  configFile: string;
  stop(): Promise<void>;
}

export interface DockerRegistryOptions {
  /** To come back on the port of a registry that was stopped. */
  port?: number;
  /** More top-level sections of the configuration, such as `auth`. */
  config?: object;
}

/** Serves, and keeps, the images in `dir`. */
export async function startDockerRegistry(dir: string, options: DockerRegistryOptions = {}): Promise<DockerRegistry> {
  const port = options.port ?? (await freePort());
  const host = `127.0.0.1:${port}`;
  const configFile = join(dir, "config.yml");
  await mkdir(dir, { recursive: true });
  await writeFile(
    configFile,
    JSON.stringify({
      version: 0.1,
      log: { level: "error", accesslog: { disabled: true } },
      storage: { filesystem: { rootdirectory: dir }, delete: { enabled: true } },
      http: { addr: host },
      ...options.config,
    }),
  );
  const child = start(["docker-registry", "serve", configFile]);
  await child.until(() => accepts(port));
  return { host, port, configFile, stop: () => child.stop() };
}

/** Copies `source`, in skopeo's spelling ("oci:DIR:TAG"), to a reference in a plain HTTP registry. */
export async function pushImage(source: string, reference: string): Promise<void> {
  const flags = ["--preserve-digests", "--src-tls-verify=false", "--dest-tls-verify=false"];
  await run(["skopeo", "--insecure-policy", "copy", ...flags, source, `docker://${reference}`]);
}
