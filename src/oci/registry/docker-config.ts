// Logins from Docker's config.json and the credential helpers that it names.
import { LazuliError } from "../../errors.js";
import { canonicalRegistry, DOCKER_HUB } from "../reference.js";
import { readSettings } from "../settings.js";
import type { Credentials } from "../types.js";
import type { Found } from "./keychain.js";

/** An entry of `auths`. Docker reads its field names in any letter case. */
export function credentialsOfEntry(entry: unknown): Credentials | undefined {
  const text = (name: string) => {
    const value = field(entry, name);
    return typeof value === "string" && value !== "" ? value : undefined;
  };
  // `echo user:password | base64` leaves a newline.
  const login = /^([^:]*):(.*?)[\r\n]*$/s.exec(Buffer.from(text("auth") ?? "", "base64").toString());
  const all = {
    username: login?.[1] ?? text("username"),
    password: login?.[2] ?? text("password"),
    identityToken: text("identitytoken"),
    registryToken: text("registrytoken"),
  };
  const given = Object.entries(all).filter(([, value]) => value);
  return given.length > 0 ? Object.fromEntries(given) : undefined;
}

function field(object: unknown, name: string): unknown {
  return Object.entries(object ?? {}).find(([key]) => key.toLowerCase() === name)?.[1];
}

/** The values whose keys name `registry`, or a part of it that holds `repository`; the most specific first. */
function matching(map: unknown, registry: string, repository: string): unknown[] {
  const pathOf = (key: string) => key.trim().replace(/^(https?:\/\/)?[^/]*\/*(v[12](\/|$))?|\/+$/gi, "");
  return Object.entries(map ?? {})
    .filter(([key]) => canonicalRegistry(key) === registry)
    .map(([key, value]) => ({ path: pathOf(key), value }))
    .filter(({ path }) => path === "" || `${repository}/`.startsWith(`${path}/`))
    .sort((a, b) => b.path.length - a.path.length)
    .map(({ value }) => value);
}

export async function dockerCredentials(file: string, registry: string, repository: string): Promise<Found> {
  const text = readSettings(file);
  let config: unknown;
  try {
    config = JSON.parse(text.trim() || "{}");
  } catch {
    // The parser's own message quotes the text, which holds passwords.
    throw new LazuliError("USAGE", `${file} is not valid JSON`, {
      remedy: "Repair it, or remove it and log in again.",
    });
  }
  const helper = matching(field(config, "credhelpers"), registry, repository)[0] ?? field(config, "credsstore");
  const fromHelper = typeof helper === "string" && helper.trim() ? await askHelper(helper.trim(), registry) : {};
  if (fromHelper.credentials) return fromHelper;
  const [entry] = matching(field(config, "auths"), registry, repository).filter(
    (entry) => field(entry, "auth") || credentialsOfEntry(entry),
  );
  if (!entry) return fromHelper;
  const credentials = credentialsOfEntry(entry);
  if (credentials) return { credentials, note: `the login in ${file}` };
  throw new LazuliError("USAGE", `${file}: the "auth" of ${registry} is not USER:PASSWORD in base64`);
}

async function askHelper(name: string, registry: string): Promise<Found> {
  const program = `docker-credential-${name}`;
  if (name.includes("/")) throw new LazuliError("USAGE", `"${name}" is not the name of a credential helper`);
  const { askProgram } = await import("./program.js");
  const server = registry === DOCKER_HUB ? "https://index.docker.io/v1/" : registry;
  const { reply, problem, missing } = await askProgram(program, ["get"], server);
  if (missing) return { note: `${program} is not installed` };
  if (problem && /credentials not found/i.test(problem)) return {};
  if (problem) throw new LazuliError("DENIED", `${program} gave no login for ${registry}: ${problem}`);
  const [username, secret] = [field(reply, "username"), field(reply, "secret")];
  const entry = username === "<token>" ? { identityToken: secret } : { username, password: secret };
  return { credentials: credentialsOfEntry(entry), note: `the login from ${program}` };
}
