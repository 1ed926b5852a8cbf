// Kubelet credential providers: programs that hand out short-lived logins for the images that match their patterns.
import { readdirSync, statSync } from "node:fs";
import { join } from "node:path";
import { parse } from "yaml";
import { LazuliError } from "../../errors.js";
import { readSettings } from "../settings.js";
import { credentialsOfEntry } from "./docker-config.js";
import type { Found } from "./keychain.js";
import { askProgram } from "./program.js";

interface Provider {
  name: string;
  matchImages: string[];
  apiVersion?: string;
  defaultCacheDuration?: string;
  args?: string[];
  env?: { name: string; value: string }[];
}

interface Response {
  cacheKeyType?: string;
  cacheDuration?: string;
  auth?: Record<string, unknown>;
}

interface Answer {
  auth: Record<string, unknown>;
  expires: number;
}

/** By provider, and the image, registry or nothing that the answer holds for. */
const answers = new Map<string, Answer>();
const running = new Map<string, Promise<Answer>>();

/** Kubelet's rule: `*` stands for a part of one label of the host, the ports are equal, and the path is a prefix. */
export function matchesImage(pattern: string, image: string): boolean {
  const split = (text: string) => /^(?:https?:\/\/)?([^/]*)(.*)$/s.exec(text.trim()) as RegExpExecArray;
  const [[, glob, prefix], [, host, path]] = [split(pattern), split(image)];
  const expression = glob.replace(/[^\w*]/g, "\\$&").replace(/\*+/g, "[^.:]*");
  return new RegExp(`^${expression}$`, "i").test(host) && path.startsWith(prefix);
}

/** A duration as Go writes it, such as `1h30m`, in milliseconds. */
function parseDuration(text: unknown): number {
  const units: Record<string, number> = { ms: 1, s: 1000, m: 60_000, h: 3_600_000 };
  const parts = [...String(text).matchAll(/([\d.]+)(ms|s|m|h)/g)];
  return parts.reduce((sum, [, count, unit]) => sum + Number(count) * units[unit], 0);
}

/** `config` is a file, or a folder of them. */
function readProviders(config: string): Provider[] {
  if (statSync(config, { throwIfNoEntry: false })?.isDirectory()) {
    const names = readdirSync(config).filter((name) => /\.(json|ya?ml)$/.test(name));
    return names.sort().flatMap((name) => readProviders(join(config, name)));
  }
  const text = readSettings(config);
  let providers: Provider[] | undefined;
  try {
    providers = parse(text, { logLevel: "error" })?.providers;
  } catch {
    throw new LazuliError("USAGE", `${config} is neither valid YAML nor JSON`);
  }
  const isValid = (provider: Provider | null) =>
    /^\w[\w.-]*$/.test(provider?.name ?? "") &&
    [provider?.matchImages, provider?.args ?? [], provider?.env ?? []].every(Array.isArray);
  if (Array.isArray(providers) && providers.every(isValid)) return providers;
  throw new LazuliError("USAGE", `${config} should list "providers", each with a "name" and "matchImages"`);
}

async function run(provider: Provider, binDir: string, image: string, keys: Record<string, string>): Promise<Answer> {
  const { name, args = [], env = [], apiVersion = "credentialprovider.kubelet.k8s.io/v1" } = provider;
  const request = JSON.stringify({ apiVersion, kind: "CredentialProviderRequest", image });
  const variables = { ...process.env, ...Object.fromEntries((env ?? []).map((entry) => [entry.name, entry.value])) };
  const { reply, problem } = await askProgram(join(binDir, name), (args ?? []).map(String), request, variables);
  if (problem)
    throw new LazuliError("DENIED", `the credential provider ${name} gave no login for ${image}: ${problem}`);
  const { auth, cacheDuration, cacheKeyType = "Image" } = (reply ?? {}) as Response;
  const now = Date.now();
  const answer = { auth: auth ?? {}, expires: now + parseDuration(cacheDuration ?? provider.defaultCacheDuration) };
  for (const [key, { expires }] of answers) if (expires <= now) answers.delete(key);
  answers.set(Object.hasOwn(keys, cacheKeyType) ? keys[cacheKeyType] : keys.Image, answer);
  return answer;
}

/** With `refused`, what was remembered is not used. */
export async function providedCredentials(
  { config, binDir }: { config: string; binDir: string },
  registry: string,
  repository: string,
  refused: boolean,
): Promise<Found> {
  const image = `${registry}/${repository}`;
  for (const provider of readProviders(config)) {
    if (!provider.matchImages.some((pattern) => matchesImage(String(pattern), image))) continue;
    const keyFor = (subject: string) => JSON.stringify([binDir, provider, subject]);
    const keys = { Image: keyFor(image), Registry: keyFor(registry), Global: keyFor("") };
    if (refused) for (const key of Object.values(keys)) answers.delete(key);
    let answer = Object.values(keys)
      .map((key) => answers.get(key))
      .find((known) => known && known.expires > Date.now());
    if (!answer) {
      const asked = running.get(keys.Image) ?? run(provider, binDir, image, keys);
      running.set(keys.Image, asked);
      answer = await asked.finally(() => running.delete(keys.Image));
    }
    // In reverse order, longer paths come before shorter ones and names before wildcards.
    const patterns = Object.keys(answer.auth).filter((pattern) => matchesImage(pattern, image));
    const credentials = credentialsOfEntry(answer.auth[patterns.sort().at(-1) ?? ""]);
    if (credentials) return { credentials, note: `the login from ${provider.name}`, expires: answer.expires };
  }
  return {};
}
