// A small registry that holds everything in memory, for the demo and for tests.
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { createServer, type IncomingMessage, type OutgoingHttpHeaders, type ServerResponse } from "node:http";
import { createServer as createSecureServer, type ServerOptions } from "node:https";
import type { AddressInfo } from "node:net";
import { buffer } from "node:stream/consumers";
import { ociDigest } from "#src/native/digest.js";

export interface LoggedRequest {
  method: string;
  /** Without the query. */
  path: string;
  kind: "manifest" | "blob" | "upload" | "referrers" | "token" | "storage" | "other";
  range: string | undefined;
  headers: IncomingMessage["headers"];
  /** 0 until it is answered, and for an answer that the hook wrote. */
  status: number;
  /** Of the response's body. */
  bytes: number;
}

export interface Answer {
  status: number;
  headers?: OutgoingHttpHeaders;
  /** It may be a slice of a stored blob: copy it before changing it. */
  body?: Buffer | string | undefined;
}

/**
 * Sees each request first. It may wait; return an answer, which may be an altered `answer()`; return nothing for the
 * usual one; or return `"handled"` after writing to `response`, destroying it or leaving it to stall.
 */
export type Hook = (
  request: LoggedRequest,
  context: { answer(): Promise<Answer>; response: ServerResponse; incoming: IncomingMessage },
) => Answer | "handled" | undefined | Promise<Answer | "handled" | undefined>;

export interface RegistryOptions {
  /** Default: any free one. */
  port?: number;
  /** With no username, tokens are given to anyone. Tokens last `tokenSeconds`, by default 300. */
  auth?: { type: "basic" | "token"; username?: string; password?: string; tokenSeconds?: number } | undefined;
  /** Serve HTTPS. */
  tls?: ServerOptions;
  /** Redirect blob reads to signed URLs on another port, which last this long and refuse HEAD. */
  redirectSeconds?: number;
  /** Serve the referrers API. Default: no, like docker-registry. */
  referrers?: boolean;
  hook?: Hook | undefined;
}

export interface Registry {
  /** `127.0.0.1:PORT`, with which references start. */
  readonly host: string;
  readonly port: number;
  /** `auth` and `hook` may be changed while it runs. */
  readonly options: RegistryOptions;
  readonly log: LoggedRequest[];
  /** All blobs, by digest. */
  readonly blobs: Map<string, Buffer>;
  /** How many connections it has accepted. */
  readonly connections: number;
  /** The bytes of all the bodies in `log`. */
  bytesSent(): number;
  putBlob(repository: string, bytes: Buffer): string;
  putManifest(repository: string, tag: string | undefined, mediaType: string, bytes: Buffer): string;
  expireTokens(): void;
  /** Drops all connections and refuses new ones, until `resume`. */
  stop(): Promise<void>;
  resume(): Promise<void>;
  close(): Promise<void>;
}

interface Repository {
  blobs: Set<string>;
  /** By tag and by digest. */
  manifests: Map<string, { mediaType: string; bytes: Buffer; digest: string }>;
}

const ROUTE = /^\/v2\/(.+)\/(manifests|blobs\/uploads|blobs|referrers)\/([^/]*)$/;
const KINDS = { manifests: "manifest", blobs: "blob", "blobs/uploads": "upload", referrers: "referrers" } as const;
const OCI_INDEX = "application/vnd.oci.image.index.v1+json";

const json = (status: number, value: object, headers?: OutgoingHttpHeaders): Answer => ({
  status,
  headers: { "content-type": "application/json", ...headers },
  body: JSON.stringify(value),
});

const refusal = (status: number, code: string, headers?: OutgoingHttpHeaders) =>
  json(status, { errors: [{ code, message: code.toLowerCase().replaceAll("_", " ") }] }, headers);

function rangeOf(blob: Buffer, range: string | undefined): Answer {
  const headers = { "content-type": "application/octet-stream", "accept-ranges": "bytes" };
  const [, first, last] = /^bytes=(\d+)-(\d*)$/.exec(range ?? "") ?? [];
  if (first === undefined) return { status: 200, headers, body: blob };
  const [start, end] = [Number(first), Math.min(blob.length, last ? Number(last) + 1 : Infinity)];
  if (start >= end) return { status: 416, headers: { "content-range": `bytes */${blob.length}` } };
  const contentRange = `bytes ${start}-${end - 1}/${blob.length}`;
  return { status: 206, headers: { ...headers, "content-range": contentRange }, body: blob.subarray(start, end) };
}

class EmbeddedRegistry implements Registry {
  readonly options: RegistryOptions;
  readonly log: LoggedRequest[] = [];
  readonly blobs = new Map<string, Buffer>();
  connections = 0;
  readonly #repositories = new Map<string, Repository>();
  readonly #uploads = new Map<string, Buffer[]>();
  readonly #tokens = new Map<string, { expires: number; scopes: string[] }>();
  /** The registry's own server and, with redirects, its storage's. */
  readonly #servers;
  readonly #ports: number[];

  constructor(options: RegistryOptions) {
    this.options = options;
    this.#ports = options.redirectSeconds === undefined ? [options.port ?? 0] : [options.port ?? 0, 0];
    this.#servers = this.#ports.map(() => {
      const server = options.tls ? createSecureServer(options.tls) : createServer();
      server.keepAliveTimeout = server.requestTimeout = 0;
      server.on("connection", () => this.connections++);
      server.on("request", (incoming, response) => this.#serve(incoming, response).catch(() => response.destroy()));
      return server;
    });
  }

  get port(): number {
    return this.#ports[0];
  }

  get host(): string {
    return `127.0.0.1:${this.port}`;
  }

  bytesSent(): number {
    return this.log.reduce((sum, { bytes }) => sum + bytes, 0);
  }

  putBlob(repository: string, bytes: Buffer): string {
    const digest = ociDigest(bytes);
    this.blobs.set(digest, bytes);
    this.#repository(repository).blobs.add(digest);
    return digest;
  }

  putManifest(repository: string, tag: string | undefined, mediaType: string, bytes: Buffer): string {
    const digest = ociDigest(bytes);
    for (const name of [digest, tag ?? digest])
      this.#repository(repository).manifests.set(name, { mediaType, bytes, digest });
    return digest;
  }

  expireTokens(): void {
    this.#tokens.clear();
  }

  async resume(): Promise<void> {
    for (const [at, server] of this.#servers.entries()) {
      if (!server.listening) await once(server.listen(this.#ports[at], "127.0.0.1"), "listening");
      this.#ports[at] = (server.address() as AddressInfo).port;
    }
  }

  async stop(): Promise<void> {
    for (const server of this.#servers) server.close().closeAllConnections();
  }

  close(): Promise<void> {
    return this.stop();
  }

  #repository(name: string): Repository {
    const repository = this.#repositories.get(name) ?? { blobs: new Set(), manifests: new Map() };
    this.#repositories.set(name, repository);
    return repository;
  }

  async #serve(incoming: IncomingMessage, response: ServerResponse): Promise<void> {
    const { method = "GET", headers } = incoming;
    const url = new URL(incoming.url ?? "/", `${this.options.tls ? "https" : "http"}://${headers.host}`);
    const [, name, route, last] = ROUTE.exec(url.pathname) ?? [];
    const other = /^\/(token|storage)/.exec(url.pathname)?.[1] as "token" | "storage" | undefined;
    const kind = KINDS[route as keyof typeof KINDS] ?? other ?? "other";
    const request: LoggedRequest = {
      method,
      path: url.pathname,
      kind,
      range: headers.range,
      headers,
      status: 0,
      bytes: 0,
    };
    this.log.push(request);

    let usual: Promise<Answer> | undefined;
    const answer = () => {
      usual ??= (async () => {
        const received = method === "GET" || method === "HEAD" ? Buffer.alloc(0) : await buffer(incoming);
        return this.#answer(request, url, name, last, received);
      })();
      return usual;
    };
    const chosen = (await this.options.hook?.(request, { answer, response, incoming })) ?? (await answer());
    if (chosen === "handled") return;
    const { status, body = "" } = chosen;
    const length = Buffer.byteLength(body);
    Object.assign(request, { status, bytes: method === "HEAD" ? 0 : length });
    response.writeHead(status, { "content-length": length, ...chosen.headers }).end(body);
  }

  #answer(request: LoggedRequest, url: URL, name: string, last: string, body: Buffer): Answer {
    if (request.kind === "token") return this.#issueToken(request, url, body);
    if (request.kind === "storage") {
      const blob = this.blobs.get(url.pathname.slice("/storage/".length));
      const valid = request.method === "GET" && Date.now() < Number(url.searchParams.get("expires"));
      if (request.headers.authorization) return { status: 400, body: "<Error><Code>InvalidArgument</Code></Error>" };
      return blob && valid
        ? rangeOf(blob, request.range)
        : { status: 403, body: "<Error><Code>AccessDenied</Code></Error>" };
    }
    const action = request.method === "GET" || request.method === "HEAD" ? "pull" : "push";
    if (!this.#allows(request, name, action)) {
      const scope = name ? `,scope="repository:${name}:${action === "push" ? "pull,push" : action}"` : "";
      const bearer = `Bearer realm="${url.origin}/token",service="embedded"${scope}`;
      const challenge = this.options.auth?.type === "basic" ? 'Basic realm="embedded"' : bearer;
      return refusal(401, "UNAUTHORIZED", { "www-authenticate": challenge });
    }
    if (request.kind === "blob") return this.#readBlob(request, url, name, last);
    if (request.kind === "upload") return this.#upload(request, url, name, last, body);
    if (request.kind === "referrers" && this.options.referrers) return this.#listReferrers(name, last);
    if (request.kind !== "manifest") return request.path === "/v2/" ? json(200, {}) : refusal(404, "UNSUPPORTED");
    if (request.method === "PUT") return this.#writeManifest(request, name, last, body);
    const manifest = this.#repository(name).manifests.get(last);
    if (!manifest) return refusal(404, "MANIFEST_UNKNOWN");
    const headers = { "content-type": manifest.mediaType, "docker-content-digest": manifest.digest };
    return { status: 200, headers, body: manifest.bytes };
  }

  #hasLogin({ headers }: LoggedRequest): boolean {
    const { username, password } = this.options.auth ?? {};
    return !username || headers.authorization === `Basic ${Buffer.from(`${username}:${password}`).toString("base64")}`;
  }

  #allows(request: LoggedRequest, name: string | undefined, action: string): boolean {
    if (this.options.auth?.type !== "token") return this.#hasLogin(request);
    const token = this.#tokens.get(request.headers.authorization?.replace("Bearer ", "") ?? "");
    const covers = (scope: string) => scope.startsWith(`repository:${name}:`) && scope.split(":")[2].includes(action);
    return token !== undefined && Date.now() < token.expires && (!name || token.scopes.some(covers));
  }

  /** In a POST, the password serves as the refresh token. */
  #issueToken(request: LoggedRequest, url: URL, body: Buffer): Answer {
    const form = request.method === "POST" ? new URLSearchParams(String(body)) : url.searchParams;
    const { password, tokenSeconds = 300 } = this.options.auth ?? {};
    const secret = form.get("refresh_token") ?? form.get("password");
    if (!this.#hasLogin(request) && secret !== password) return refusal(401, "UNAUTHORIZED");
    const token = randomUUID();
    const scopes = form.getAll("scope").flatMap((scope) => scope.split(" "));
    this.#tokens.set(token, { expires: Date.now() + tokenSeconds * 1000, scopes });
    return json(200, { [request.method === "POST" ? "access_token" : "token"]: token, expires_in: tokenSeconds });
  }

  #readBlob(request: LoggedRequest, url: URL, name: string, digest: string): Answer {
    const blob = this.#repository(name).blobs.has(digest) && this.blobs.get(digest);
    if (!blob) return refusal(404, "BLOB_UNKNOWN");
    const { redirectSeconds } = this.options;
    if (redirectSeconds === undefined || request.method === "HEAD") {
      const answer = rangeOf(blob, request.range);
      return { ...answer, headers: { ...answer.headers, "docker-content-digest": digest } };
    }
    const expires = Date.now() + redirectSeconds * 1000;
    const location = `${url.protocol}//127.0.0.1:${this.#ports[1]}/storage/${digest}?expires=${expires}`;
    return { status: 307, headers: { location } };
  }

  #upload(request: LoggedRequest, { searchParams }: URL, name: string, given: string, body: Buffer): Answer {
    const created = (digest: string) => ({
      status: 201,
      headers: { location: `/v2/${name}/blobs/${digest}`, "docker-content-digest": digest },
    });
    const [mount, from, digest] = ["mount", "from", "digest"].map((key) => searchParams.get(key));
    if (mount && from && this.#repository(from).blobs.has(mount) && this.#allows(request, from, "pull")) {
      this.#repository(name).blobs.add(mount);
      return created(mount);
    }
    const id = request.method === "POST" ? randomUUID() : given;
    const parts = request.method === "POST" ? [] : this.#uploads.get(id);
    if (!parts) return refusal(404, "BLOB_UPLOAD_UNKNOWN");
    const size = parts.reduce((sum, part) => sum + part.length, 0);
    const range = request.headers["content-range"];
    if (range && Number.parseInt(range, 10) !== size) return refusal(416, "BLOB_UPLOAD_INVALID");
    parts.push(body);
    this.#uploads.set(id, parts);
    if (digest || request.method === "DELETE") this.#uploads.delete(id);
    if (!digest) {
      const headers = {
        location: `/v2/${name}/blobs/uploads/${id}`,
        range: `0-${Math.max(0, size + body.length - 1)}`,
      };
      return { status: 202, headers };
    }
    const blob = Buffer.concat(parts);
    return ociDigest(blob) === digest ? created(this.putBlob(name, blob)) : refusal(400, "DIGEST_INVALID");
  }

  #writeManifest({ headers }: LoggedRequest, name: string, tag: string, body: Buffer): Answer {
    const { blobs, manifests } = this.#repository(name);
    const { config = [], layers, manifests: entries, subject } = JSON.parse(String(body));
    const parts: { digest: string }[] = [config, layers ?? [], entries ?? []].flat();
    if (!parts.every(({ digest }) => blobs.has(digest) || manifests.has(digest))) {
      return refusal(400, "MANIFEST_BLOB_UNKNOWN");
    }
    if (tag.includes(":") && tag !== ociDigest(body)) return refusal(400, "DIGEST_INVALID");
    const digest = this.putManifest(name, tag, headers["content-type"] ?? "", body);
    const indexed = subject && this.options.referrers && { "oci-subject": subject.digest };
    return {
      status: 201,
      headers: { location: `/v2/${name}/manifests/${digest}`, "docker-content-digest": digest, ...indexed },
    };
  }

  #listReferrers(name: string, subjectDigest: string): Answer {
    const manifests = [...this.#repository(name).manifests].flatMap(([key, { mediaType, bytes, digest }]) => {
      const { subject, artifactType, config, annotations } = JSON.parse(String(bytes));
      if (key !== digest || subject?.digest !== subjectDigest) return [];
      return { mediaType, digest, size: bytes.length, artifactType: artifactType ?? config?.mediaType, annotations };
    });
    return json(200, { schemaVersion: 2, mediaType: OCI_INDEX, manifests }, { "content-type": OCI_INDEX });
  }
}

/** Starts a registry on 127.0.0.1. */
export async function startRegistry(options: RegistryOptions = {}): Promise<Registry> {
  const registry = new EmbeddedRegistry({ ...options });
  await registry.resume();
  return registry;
}
