// What reading from and writing to a registry have in common: its servers, and requests for documents.
import { hasCode, LazuliError } from "../../errors.js";
import { LIMITS } from "../../format/limits.js";
import { Failover } from "../http/failover.js";
import { Transient } from "../http/failure.js";
import { Lifetime } from "../http/lifetime.js";
import { type Attempt, DEFAULT_DEADLINE_MS, retry } from "../http/retry.js";
import { documentOf } from "../manifest.js";
import { MEDIA } from "../media.js";
import { formatReference, isDigest, type RegistryReference } from "../reference.js";
import type { AccessOptions, Document } from "../types.js";
import { Endpoint } from "./endpoint.js";
import { type Capability, hostsOf } from "./hosts.js";

/** A server that has never answered is more likely mistyped than restarting. */
const FIRST_CONTACT_MS = 1500;
/** Someone is waiting for a pull or a command, and can try again. */
const DOCUMENT_DEADLINE_MS = 30_000;
const DOCUMENT_TRIES = 3;

const ACCEPT = [MEDIA.ociManifest, MEDIA.ociIndex, MEDIA.dockerManifest, MEDIA.dockerIndex].join(", ");

export class Repository {
  readonly reference: RegistryReference;
  /** The registry and the repository, with no tag. */
  readonly name: string;
  readonly lifetime: Lifetime;
  readonly endpoints: Endpoint[] = [];
  readonly #deadlineMs: number | undefined;
  readonly #failovers = new Map<Capability, Failover<Endpoint>>();

  static async open(reference: RegistryReference, access: AccessOptions, actions: "pull" | "pull,push") {
    const repository = new Repository(reference, access.deadlineMs);
    for (const host of await hostsOf(reference.registry, access)) {
      repository.endpoints.push(new Endpoint(host, reference, access, repository.lifetime, actions));
    }
    return repository;
  }

  private constructor(reference: RegistryReference, deadlineMs: number | undefined) {
    this.reference = reference;
    this.name = `${reference.registry}/${reference.repository}`;
    this.lifetime = new Lifetime(this.name);
    this.#deadlineMs = deadlineMs;
  }

  /** The servers that can do this, best first. Never none. */
  able(capability: Capability): Endpoint[] {
    const endpoints = this.endpoints.filter(({ host }) => host.capabilities.includes(capability));
    if (endpoints.length > 0) return endpoints;
    throw new LazuliError("USAGE", `no host in the hosts.toml of ${this.reference.registry} can ${capability}`);
  }

  /** Runs `work` with retries, on one server after another. `brief` gives up as soon as on a server that is down. */
  ask<T>(
    capability: Capability,
    work: (endpoint: Endpoint, attempt: Attempt) => Promise<T>,
    brief = false,
  ): Promise<T> {
    // The parts of a push must all go to one server.
    const endpoints = this.able(capability).slice(capability === "push" ? -1 : 0);
    const failover = this.#failovers.get(capability) ?? new Failover(endpoints);
    this.#failovers.set(capability, failover);
    const patience = this.#deadlineMs ?? (capability === "push" ? DEFAULT_DEADLINE_MS : DOCUMENT_DEADLINE_MS);
    const reached = () => endpoints.some(({ client }) => client.reached);
    const policy = {
      server: endpoints[endpoints.length - 1].url.host,
      lifetime: this.lifetime,
      deadlineMs: patience,
      firstContactMs: () => (reached() && !brief ? undefined : FIRST_CONTACT_MS),
    };
    return retry(policy, (attempt) => failover.run((endpoint) => work(endpoint, attempt)));
  }

  /** The document under a tag or a digest. */
  readDocument(name: string, { forPush = false, brief = false } = {}): Promise<Document> {
    const pinned = isDigest(name) ? name : undefined;
    const what = formatReference({ ...this.reference, tag: pinned ? undefined : name, digest: pinned });
    const read = async (endpoint: Endpoint, { stallMs, failures }: Attempt) => {
      const reply = await endpoint.fetch(`manifests/${name}`, { headers: { accept: ACCEPT }, stallMs });
      if (!reply.ok) {
        const error = await endpoint.failure(reply, what);
        if (reply.status !== 404) throw error;
        const remedy = "Check the name and the tag, or push the image first.";
        throw new LazuliError("NOT_FOUND", `the image ${what} does not exist`, { remedy, cause: error });
      }
      const bytes = await reply.bytes(LIMITS.documentBytes);
      const claimed = reply.headers["docker-content-digest"];
      // Schema 1 has a digest that is not of its bytes; it is refused for what it is.
      const isSigned = reply.headers["content-type"]?.includes("prettyjws");
      try {
        return documentOf(bytes, pinned ?? (isDigest(claimed) && !isSigned ? claimed : undefined));
      } catch (error) {
        if (!(error instanceof LazuliError) || !hasCode(error, "DIGEST_MISMATCH", "MALFORMED")) throw error;
        const message = `${what}: ${reply.isHtml ? `${reply.url.host} sent a web page, not a manifest` : error.message}`;
        if (failures + 1 < DOCUMENT_TRIES) throw new Transient(message);
        const remedy = "Check any proxy or mirror on the way, or push the image again.";
        throw new LazuliError(error.code, message, { remedy });
      }
    };
    return this.ask(forPush ? "push" : pinned ? "pull" : "resolve", read, brief);
  }
}
