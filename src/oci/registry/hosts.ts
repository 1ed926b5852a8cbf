// Which servers stand for a registry, and how each is reached.
import { existsSync } from "node:fs";
import { isLoopback, type Trust } from "../http/socket.js";
import { DOCKER_HUB } from "../reference.js";
import type { AccessOptions } from "../types.js";

const DEFAULT_HOSTS_DIRS = ["/etc/containerd/certs.d", "/etc/docker/certs.d"];

export type Capability = "pull" | "resolve" | "push";

export interface Host {
  /** The root of the API, with no slash at its end. Where there are two, the first that answers is used. */
  roots: string[];
  isMirror: boolean;
  capabilities: Capability[];
  trust: Trust;
  headers: Record<string, string>;
}

function defaultHost(registry: string, { plainHttp, insecure = false, caFiles = [] }: AccessOptions): Host {
  const authority = registry === DOCKER_HUB ? "registry-1.docker.io" : registry;
  const schemes = plainHttp || isLoopback(new URL(`https://${authority}`).hostname) ? ["http", "https"] : ["https"];
  if (registry === DOCKER_HUB || registry.endsWith(":443") || (caFiles.length > 0 && !plainHttp)) schemes.reverse();
  return {
    roots: schemes.map((scheme) => `${scheme}://${authority}/v2`),
    isMirror: false,
    capabilities: ["pull", "resolve", "push"],
    trust: { insecure, caFiles, clientCertificates: [] },
    headers: {},
  };
}

/** The mirrors of `registry` in order, then the registry itself. */
export async function hostsOf(registry: string, access: AccessOptions): Promise<Host[]> {
  const host = defaultHost(registry, access);
  const names = [registry.replace(/:(\d+)$/, "_$1_"), registry, "_default"];
  const folder = (access.hostsDirs ?? DEFAULT_HOSTS_DIRS)
    .flatMap((dir) => names.map((name) => `${dir}/${name}`))
    .find((path) => existsSync(path));
  return folder ? (await import("./hosts-file.js")).readHostsFolder(folder, host) : [host];
}
