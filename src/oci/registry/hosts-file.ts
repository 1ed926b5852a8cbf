// One registry's folder: containerd's hosts.toml, or else certificates named as Docker names them.
import { existsSync, readdirSync } from "node:fs";
import { join, resolve } from "node:path";
import { LazuliError } from "../../errors.js";
import { readSettings } from "../settings.js";
import type { Capability, Host } from "./hosts.js";

type Table = Record<string, unknown>;

const CAPABILITIES = ["pull", "resolve", "push"];

/** `fallback` is how the registry is reached where the folder says nothing. */
export async function readHostsFolder(folder: string, fallback: Host): Promise<Host[]> {
  const file = join(folder, "hosts.toml");
  if (!existsSync(file)) {
    const files = readdirSync(folder).sort();
    const ca = files.filter((name) => name.endsWith(".crt"));
    const client = files.filter((name) => name.endsWith(".cert")).map((name) => [name, name.replace(/cert$/, "key")]);
    return [readHost(file, undefined, { ca, client }, fallback)];
  }
  const { parse, TomlError } = await import("smol-toml");
  let top: Table;
  try {
    top = parse(readSettings(file));
  } catch (error) {
    if (!(error instanceof TomlError)) throw error;
    // The parser's own message quotes the lines around, which may hold a header with a secret.
    throw new LazuliError("USAGE", `${file} is not valid TOML at line ${error.line}, column ${error.column}`);
  }
  const mirrors = Object.entries(table(file, "host", top.host)).map(([address, settings]) => ({
    ...readHost(file, address, table(file, `host."${address}"`, settings), fallback),
    isMirror: true,
  }));
  return [...mirrors, readHost(file, texts(file, "server", top.server)[0], top, fallback)];
}

const wrong = (file: string, key: string, expected: string) =>
  new LazuliError("USAGE", `${file}: ${key} should be ${expected}`);

function table(file: string, key: string, value: unknown = {}): Table {
  if (typeof value !== "object" || Array.isArray(value)) throw wrong(file, key, "a table");
  return value as Table;
}

/** A string, or a list of them. */
function texts(file: string, key: string, value: unknown = []): string[] {
  const list: unknown[] = [value].flat();
  if (!list.every((item) => typeof item === "string")) throw wrong(file, key, "a string or a list of strings");
  return list.map((item) => item.trim());
}

function flag(file: string, key: string, value: unknown = false): boolean {
  if (typeof value !== "boolean") throw wrong(file, key, "true or false");
  return value;
}

function readHost(file: string, address: string | undefined, given: Table, fallback: Host): Host {
  const settings = Object.fromEntries(Object.entries(given).map(([key, value]) => [key.toLowerCase(), value]));
  const path = (name: string) => resolve(file, "..", name);
  const capabilities = texts(file, "capabilities", settings.capabilities).map((name) => name.toLowerCase());
  if (!capabilities.every((name) => CAPABILITIES.includes(name))) {
    throw wrong(file, "capabilities", `among ${CAPABILITIES.join(", ")}`);
  }
  const clientCertificates = [settings.client ?? []].flat().map((pair) => {
    const [cert, key] = texts(file, "client", pair);
    if (!cert) throw wrong(file, "client", "a file, or pairs of certificate and key");
    return { cert: path(cert), key: path(key || cert) };
  });
  const headers = Object.entries(table(file, "header", settings.header)).map(([name, value]) => [
    name.toLowerCase(),
    texts(file, `header.${name}`, value).join(", "),
  ]);
  const overridePath = flag(file, "override_path", settings.override_path);
  return {
    roots: address ? [apiRoot(file, address, overridePath)] : fallback.roots,
    isMirror: false,
    capabilities: capabilities.length > 0 ? (capabilities as Capability[]) : fallback.capabilities,
    trust: {
      insecure: flag(file, "skip_verify", settings.skip_verify) || fallback.trust.insecure,
      caFiles: [...texts(file, "ca", settings.ca).map(path), ...fallback.trust.caFiles],
      clientCertificates,
    },
    headers: Object.fromEntries(headers),
  };
}

function apiRoot(file: string, address: string, overridePath: boolean): string {
  const text = address.includes("://") ? address.trim() : `https://${address.trim()}`;
  if (!/^https?:/i.test(text) || !URL.canParse(text)) throw wrong(file, "a host", "an http:// or https:// address");
  const { origin, pathname } = new URL(text);
  const path = pathname.replace(/\/+$/, "");
  const root = `${origin}${path}${overridePath || path.endsWith("/v2") ? "" : "/v2"}`;
  // Configurations often give Docker Hub's name where its server's is meant.
  return root.replace("://docker.io/", "://registry-1.docker.io/");
}
