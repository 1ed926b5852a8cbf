// One repository on one server, be it the registry or a mirror.
import { LazuliError } from "../../errors.js";
import type { BlobHost } from "../http/blobs.js";
import { Client, followRedirects, type Request } from "../http/client.js";
import { Transient } from "../http/failure.js";
import type { Lifetime } from "../http/lifetime.js";
import type { Reply } from "../http/reply.js";
import { canonicalRegistry, digestHex, type RegistryReference } from "../reference.js";
import type { AccessOptions } from "../types.js";
import { Authorizer } from "./auth.js";
import type { Host } from "./hosts.js";
import { Keychain } from "./keychain.js";

export class Endpoint implements BlobHost {
  readonly host: Host;
  readonly client: Client;
  readonly keychain: Keychain;
  readonly authorizer: Authorizer;
  readonly #repository: string;
  /** The registry that this server stands in for, if it is another. */
  readonly #namespace: string | undefined;
  /** The roots that are still in question. */
  #roots: URL[];

  constructor(host: Host, reference: RegistryReference, access: AccessOptions, lifetime: Lifetime, actions: string) {
    const { registry, repository } = reference;
    const server = canonicalRegistry(host.roots[0]);
    const isRegistry = server === registry;
    this.host = host;
    this.#roots = host.roots.map((root) => new URL(`${root}/`));
    this.#repository = repository;
    this.#namespace = isRegistry ? undefined : registry;
    this.client = new Client(lifetime, host.trust);
    // A mirror is told only a login that is filed under its own name.
    this.keychain =
      host.isMirror && !isRegistry
        ? new Keychain([server], repository, { credentialProviders: access.credentialProviders })
        : new Keychain([...new Set([server, registry])], repository, access);
    this.authorizer = new Authorizer(this.client, this.keychain, server, `repository:${repository}:${actions}`);
  }

  get url(): URL {
    return this.#roots[0];
  }

  /** Sends a request for `path` within the repository. It follows no redirect. */
  request(path: string, request: Request): Promise<Reply> {
    return this.#authorized(request, (signed) => this.#sendToRoot(path, signed));
  }

  /** Follows redirects too, though never out of TLS. */
  async fetch(path: string | URL, request: Request): Promise<Reply> {
    const first = await (path instanceof URL ? this.requestUrl(path, request) : this.request(path, request));
    return followRedirects(first, (url) => {
      if (first.url.protocol === "http:" || url.protocol === "https:") return this.requestUrl(url, request);
      throw new LazuliError("DENIED", `${first.url.host} redirects from HTTPS to plain HTTP at ${url.host}`);
    });
  }

  requestBlob(digest: string, request: Request): Promise<Reply> {
    digestHex(digest);
    return this.request(`blobs/${digest}`, request);
  }

  requestUrl(url: URL, request: Request): Promise<Reply> {
    const send = (signed: Request) => this.client.send(url, signed);
    return url.origin === this.url.origin ? this.#authorized(request, send) : send(request);
  }

  async failure(reply: Reply, what: string): Promise<LazuliError> {
    const isOurs = reply.url.origin === this.url.origin;
    const error = await reply.failure(what);
    return isOurs && (reply.status === 401 || reply.status === 403) ? this.authorizer.denial(what) : error;
  }

  async #authorized(request: Request, send: (signed: Request) => Promise<Reply>): Promise<Reply> {
    for (let renewals = 0; ; renewals++) {
      const grant = await this.authorizer.grant();
      const headers = {
        ...this.host.headers,
        ...request.headers,
        ...(grant.header && { authorization: grant.header }),
      };
      const reply = await send({ ...request, headers });
      if ((reply.status !== 401 && reply.status !== 403) || renewals === 2) return reply;
      await reply.discard();
      if (!(await this.authorizer.refused(reply, grant, renewals > 0))) return reply;
    }
  }

  /** Where both HTTP and HTTPS are allowed, the first real request finds out which one the server speaks. */
  async #sendToRoot(path: string, request: Request): Promise<Reply> {
    const roots = this.#roots;
    const send = (root: URL) => {
      const url = new URL(`${root.href}${this.#repository}/${path}`);
      if (this.#namespace) url.searchParams.set("ns", this.#namespace);
      return this.client.send(url, request);
    };
    if (roots.length === 1) return send(roots[0]);
    let failure: LazuliError | undefined;
    for (const root of roots) {
      try {
        const reply = await send(root);
        const toTls = reply.redirect?.protocol === "https:" && reply.redirect.pathname === reply.url.pathname;
        if (root.protocol === "http:" && (reply.status === 400 || (toTls && reply.redirect?.host === root.host))) {
          await reply.discard();
          failure ??= new Transient(`${root.host} answered ${reply.status} over plain HTTP, and not over HTTPS`);
          continue;
        }
        if (reply.status < 500) this.#roots = [root];
        return reply;
      } catch (error) {
        if (!(error instanceof Transient)) throw error;
        failure ??= error;
      }
    }
    throw failure;
  }
}
