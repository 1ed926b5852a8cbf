// The ways to name an image: a registry reference as Docker reads it, or a local transport as skopeo spells it.
import { LazuliError } from "../errors.js";

export interface RegistryReference {
  transport: "registry";
  /** Host and port, in lower case. Docker Hub is `docker.io`. */
  registry: string;
  repository: string;
  /** `latest` when the text gave neither a tag nor a digest. */
  tag?: string | undefined;
  digest?: string | undefined;
}

export interface LocalReference {
  transport: "oci" | "oci-archive" | "docker-archive";
  path: string;
  /** The image's name inside the layout or archive. It may be left out where there is only one. */
  tag?: string | undefined;
  digest?: string | undefined;
}

export type Reference = RegistryReference | LocalReference;

export const DOCKER_HUB = "docker.io";

const HOST = /^(?:[a-z\d](?:[a-z\d._-]*[a-z\d])?|\[[a-f\d:]+\])(?::\d{1,5})?$/;
const COMPONENT = /^[a-z\d]+(?:(?:[._]|__|-+)[a-z\d]+)*$/;
const TAG = /^\w[\w.-]{0,127}$/;
/** The OCI image specification's grammar for `org.opencontainers.image.ref.name`. */
const LAYOUT_NAME = /^[a-z\d]+(?:(?:[-._:@+/]|--)[a-z\d]+)*$/i;

/** Whether `text` is a well-formed digest, and so safe in a file name or a URL. */
export function isDigest(text: unknown): text is string {
  return typeof text === "string" && /^(?:sha256:[a-f\d]{64}|sha512:[a-f\d]{128})$/.test(text);
}

/** What follows the algorithm in a digest. It is also Nydus's blob id. */
export function digestHex(digest: string): string {
  if (!isDigest(digest)) throw new LazuliError("MALFORMED", `"${digest}" is not a digest`);
  return digest.slice(7);
}

/** The one name of a registry that may be written as a URL, in capitals or, for Docker Hub, in three ways. */
export function canonicalRegistry(text: string): string {
  const host = text
    .trim()
    .toLowerCase()
    .replace(/^https?:\/\//, "")
    .split("/")[0];
  return host === "index.docker.io" || host === "registry-1.docker.io" ? DOCKER_HUB : host;
}

export function parseReference(text: string): Reference {
  const invalid = (problem: string) => new LazuliError("USAGE", `"${text}" is not an image reference: ${problem}`);
  const [, name, digest] = /^(.*?)(?:@(sha\d+:[^/]*))?$/s.exec(text.trim()) as RegExpExecArray;
  if (digest !== undefined && !isDigest(digest)) throw invalid("a digest is sha256: and 64 lower-case hex digits");

  const local = /^(oci|oci-archive|docker-archive):([^:]*)(?::(.*))?$/s.exec(name);
  if (local) {
    const [, transport, path, tag] = local;
    if (!path) throw invalid("the path is missing");
    if (tag === "") throw invalid("the tag after the last colon is missing");
    return { transport: transport as LocalReference["transport"], path, tag, digest };
  }

  if (/^https?:\/\//i.test(name)) throw invalid("leave out the scheme (--plain-http allows HTTP)");
  const [, path, tag] = /^(?:docker:\/\/)?(.*?)(?::([^:/]*))?$/s.exec(name) as RegExpExecArray;
  const components = path.split("/");
  const hasHost = components.length > 1 && /[.:A-Z]|^localhost$/.test(components[0]);
  const registry = hasHost ? canonicalRegistry(components.shift() as string) : DOCKER_HUB;
  if (!HOST.test(registry) || !URL.canParse(`https://${registry}`)) {
    throw invalid("a directory is written oci:DIR, an archive oci-archive:FILE, and a registry HOST[:PORT]/NAME");
  }
  if (path.length > 512 || !components.every((component) => COMPONENT.test(component))) {
    throw invalid("a repository's name holds lower-case letters and digits, joined by . _ - or /");
  }
  if (tag !== undefined && !TAG.test(tag)) throw invalid("a tag holds 1 to 128 letters, digits and . _ -");
  if (registry === DOCKER_HUB && components.length === 1) components.unshift("library");
  const repository = components.join("/");
  return { transport: "registry", registry, repository, tag: tag ?? (digest ? undefined : "latest"), digest };
}

/** Refuses a name that other tools could not find in a layout. Sources are read whatever their names. */
export function checkLayoutName(tag: string): void {
  if (LAYOUT_NAME.test(tag)) return;
  throw new LazuliError("USAGE", `"${tag}" cannot name an image in an OCI layout`, {
    remedy: "Use letters and digits, joined by one of . _ - -- : @ + /",
  });
}

/** The full spelling of a reference, which `parseReference` reads back. */
export function formatReference(reference: Reference): string {
  const { tag, digest } = reference;
  const place =
    reference.transport === "registry"
      ? `${reference.registry}/${reference.repository}`
      : `${reference.transport}:${reference.path}`;
  return `${place}${tag ? `:${tag}` : ""}${digest ? `@${digest}` : ""}`;
}
