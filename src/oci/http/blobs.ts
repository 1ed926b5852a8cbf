// Blobs by range over HTTP, for every kind of server: checked replies, remembered redirects, and resumption.
import { hasCode, LazuliError } from "../../errors.js";
import { pulled, verified } from "../stream.js";
import type { AccessOptions, BlobSource, Descriptor, RangeOptions } from "../types.js";
import { type Client, followRedirects, type Request } from "./client.js";
import { Failover } from "./failover.js";
import { Transient } from "./failure.js";
import type { Lifetime } from "./lifetime.js";
import type { Reply, Sink } from "./reply.js";
import { type Attempt, DEFAULT_DEADLINE_MS, retry } from "./retry.js";
import { parseProxy } from "./socket.js";

/** A server that holds blobs. */
export interface BlobHost {
  readonly client: Client;
  /** Where its requests go. */
  readonly url: URL;
  /** Asks for a blob, with whatever login that takes. It follows no redirect. */
  requestBlob(digest: string, request: Request): Promise<Reply>;
  /** Sends `request` to a URL that a redirect gave. Only the server's own origin is told any secret. */
  requestUrl(url: URL, request: Request): Promise<Reply>;
  /** The error that a refusal stands for. */
  failure(reply: Reply, what: string): Promise<LazuliError>;
}

/** A host, reached directly or through the blob proxy. */
interface Way {
  host: BlobHost;
  proxy?: Request["proxy"];
  /** Where each blob was last found, and where the latest one was. */
  redirects: Map<string, URL>;
  storage?: URL;
}

/** Carries what a caller's sink threw past the handlers of our own errors. */
class SinkError extends Error {}

export abstract class HttpBlobs implements BlobSource {
  readonly name: string;
  readonly #lifetime: Lifetime;
  readonly #server: string;
  readonly #deadlineMs: number;
  readonly #ways: Failover<Way>;
  #warmth = 0;
  /** Once a server has given us data, its refusals are more likely trouble that will pass than the truth. */
  #served = false;
  #servedRange = false;

  constructor(name: string, lifetime: Lifetime, hosts: BlobHost[], { blobProxy, deadlineMs }: AccessOptions) {
    const waysThrough = (proxy?: Way["proxy"]) => hosts.map((host): Way => ({ host, proxy, redirects: new Map() }));
    const proxy = blobProxy && { url: parseProxy(blobProxy.url, "the blob proxy"), useHttp: blobProxy.useHttp };
    this.name = name;
    this.#lifetime = lifetime;
    this.#server = hosts[hosts.length - 1].url.host;
    this.#deadlineMs = deadlineMs ?? DEFAULT_DEADLINE_MS;
    this.#ways = new Failover([...waysThrough(proxy), ...(blobProxy?.fallback ? waysThrough() : [])]);
  }

  abstract scope(): Promise<string>;

  warmUp(count: number): void {
    this.#warmth = count;
    const [{ host, proxy, storage }] = this.#ways.order;
    if (!proxy) host.client.warmUp(storage ?? host.url, count);
  }

  close(): void {
    this.#lifetime.end();
  }

  readRange(digest: string, offset: number, length: number, onData: Sink, options?: RangeOptions): Promise<void> {
    return this.#read(digest, offset, length, onData, options, false);
  }

  openBlob(blob: Descriptor, signal?: AbortSignal): AsyncIterable<Buffer> {
    const content = pulled((push, stop) => this.#read(blob.digest, 0, blob.size, push, { signal: stop }, true), signal);
    return verified(content, blob, this.name);
  }

  /** With `whole`, the range is the whole blob and its digest will be checked, so ranges need not be supported. */
  async #read(digest: string, offset: number, length: number, sink: Sink, options?: RangeOptions, whole = false) {
    if (length === 0) return;
    const end = offset + length;
    let next = offset;
    const read = async (way: Way, { stallMs, progress, failures }: Attempt) => {
      const headers = whole && next === 0 ? {} : { range: `bytes=${next}-${end - 1}` };
      const reply = await this.#request(way, digest, { headers, stallMs, signal: options?.signal });
      let at = startOf(reply, next, end, whole);
      if (at < 0) throw await this.#refusal(way, reply, digest, end, whole, failures, options?.patient?.());
      this.#served = true;
      this.#servedRange ||= reply.status === 206;
      await reply.read((piece) => {
        const skip = next - at;
        at += piece.length;
        if (at > end) throw new Transient(`${reply.url.host} sent more of the blob ${digest} than was asked for`);
        if (at <= next) return;
        next = at;
        progress();
        try {
          const wait = sink(skip > 0 ? piece.subarray(skip) : piece);
          return whole ? wait : undefined;
        } catch (cause) {
          throw new SinkError("", { cause });
        }
      });
      if (next < end) throw new Transient(`${reply.url.host} sent only a part of a range of the blob ${digest}`);
    };
    try {
      // A connection that breaks after the last byte leaves nothing to ask for.
      await this.#retry(options, async (way, attempt) => next === end || read(way, attempt));
    } catch (error) {
      throw error instanceof SinkError ? error.cause : error;
    }
  }

  /** It asks for one byte, since a URL that is signed for GET refuses HEAD. */
  blobSize(digest: string): Promise<number> {
    return this.#retry(undefined, async (way, { stallMs, failures }) => {
      const reply = await this.#request(way, digest, { headers: { range: "bytes=0-0" }, stallMs });
      const { status, headers } = reply;
      const total = status === 206 ? /\/(\d+)$/.exec(headers["content-range"] ?? "")?.[1] : headers["content-length"];
      if (status !== 416 && (!reply.ok || reply.isHtml || total === undefined)) {
        throw await this.#refusal(way, reply, digest, 1, false, failures);
      }
      await reply.discard();
      return status === 416 ? 0 : Number(total);
    });
  }

  #retry<T>(options: RangeOptions | undefined, work: (way: Way, attempt: Attempt) => Promise<T>): Promise<T> {
    const policy = { server: this.#server, lifetime: this.#lifetime, deadlineMs: this.#deadlineMs, ...options };
    return retry(policy, (attempt) =>
      this.#ways
        .run((way) => work(way, attempt))
        .catch((error) => {
          // A rotated password may reach the registry before it reaches us.
          if (!(this.#served || options?.patient?.()) || !hasCode(error, "DENIED")) throw error;
          throw new Transient(error.message, { code: "DENIED", remedy: error.remedy });
        }),
    );
  }

  async #request(way: Way, digest: string, plain: Request): Promise<Reply> {
    const { host, proxy, redirects } = way;
    const request = proxy ? { ...plain, proxy } : plain;
    const known = redirects.get(digest);
    if (known) {
      let reply: Reply | undefined;
      try {
        reply = await host.requestUrl(known, request);
        if (reply.ok || reply.status === 429) return reply;
      } finally {
        // It has most likely expired. Servers say so with 400, 401, 403, 404 or 410.
        if (!reply?.ok && !plain.signal?.aborted && redirects.get(digest) === known) redirects.delete(digest);
      }
      await reply.discard();
    }
    const first = await host.requestBlob(digest, request);
    const reply = await followRedirects(first, (url) => {
      if (!proxy && url.origin !== way.storage?.origin) host.client.warmUp(url, this.#warmth);
      way.storage = url;
      return host.requestUrl(url, request);
    });
    if (reply !== first && reply.ok) redirects.set(digest, reply.url);
    return reply;
  }

  /** Why `reply` does not carry the bytes up to `end` that were asked for. */
  async #refusal(
    { host }: Way,
    reply: Reply,
    digest: string,
    end: number,
    whole: boolean,
    failures: number,
    patient = false,
  ) {
    const what = `the blob ${digest} of ${this.name}`;
    const { status, headers, url } = reply;
    if (!reply.ok && status !== 416) {
      const error = await host.failure(reply, what);
      const expiredOnArrival = url.origin !== host.url.origin && status !== 404 && failures < 3;
      // A gateway whose registry is away answers 404 too, but not in JSON or XML.
      const gateway =
        (this.#served || patient) && status === 404 && /^text\/(html|plain)/.test(headers["content-type"] ?? "");
      return error instanceof Transient || !(expiredOnArrival || gateway) ? error : new Transient(error.message);
    }
    await reply.discard();
    if (status === 416) return new LazuliError("MALFORMED", `${what} has fewer than ${end} bytes`);
    if (status === 206)
      return new Transient(`${url.host} sent the wrong range (${headers["content-range"]}) of ${what}`);
    if (reply.isHtml) return new Transient(`${url.host} sent a web page in place of ${what}`);
    const settled = failures >= 3;
    if (whole) {
      const message = `${what} should have ${end} bytes, but has ${headers["content-length"]}`;
      return settled ? new LazuliError("DIGEST_MISMATCH", message) : new Transient(message);
    }
    const message = `${url.host} answered a range request with ${status}, not 206`;
    const remedy = "Use a registry or mirror that serves ranges.";
    if (settled && !this.#servedRange && !patient) return new LazuliError("UNSUPPORTED", message, { remedy });
    return new Transient(message, { remedy });
  }
}

/** The offset in the blob at which the body of `reply` starts, or -1 if it is no answer to `next` up to `end`. */
function startOf(reply: Reply, next: number, end: number, whole: boolean): number {
  const length = reply.headers["content-length"];
  if (reply.status === 200) {
    const fits = length === undefined ? whole : Number(length) === end && (whole || next === 0);
    return fits && !reply.isHtml ? 0 : -1;
  }
  const range = reply.status === 206 && /^bytes (\d+)-(\d+)\//.exec(reply.headers["content-range"] ?? "");
  if (!range || Number(range[1]) !== next || Number(range[2]) >= end) return -1;
  return length === undefined || Number(length) === Number(range[2]) + 1 - next ? next : -1;
}
