// One HTTP exchange over a pooled connection, and redirects. Retries are in retry.ts.
import type { ClientRequest, IncomingMessage } from "node:http";
import { hasCode, LazuliError } from "../../errors.js";
import { socketFailure, Transient } from "./failure.js";
import type { Lifetime } from "./lifetime.js";
import { Pool } from "./pool.js";
import { type Exchange, Reply } from "./reply.js";
import { isLoopback, proxyHeaders, type Trust } from "./socket.js";

const http = process.getBuiltinModule("http");

const MAX_REDIRECTS = 10;
const PROXY_VARIABLES = ["http_proxy", "https_proxy", "all_proxy"].flatMap((name) => [name, name.toUpperCase()]);

export interface Request {
  method?: string;
  headers?: Record<string, string>;
  /** A function is called once for each time that the body is sent. */
  body?: Buffer | (() => AsyncIterable<Buffer>);
  signal?: AbortSignal | undefined;
  /** How long the server may be silent. */
  stallMs: number;
  /** In place of the environment's proxy. With `useHttp` it is asked in plain HTTP, so that it can cache. */
  proxy?: { url: URL; useHttp?: boolean | undefined } | undefined;
}

interface Way {
  pool: Pool;
  /** The proxy, if it is sent whole URLs and not asked for a tunnel. */
  relay: URL | undefined;
}

/** A kept-alive connection that the server had closed. */
class Stale extends Error {}

export class Client {
  readonly #lifetime: Lifetime;
  readonly #trust: Trust;
  readonly #socketPath: string | undefined;
  readonly #ways = new Map<string, Promise<Way>>();
  /** Whether any server has answered. */
  reached = false;

  constructor(lifetime: Lifetime, trust: Trust, socketPath?: string) {
    this.#lifetime = lifetime;
    this.#trust = trust;
    this.#socketPath = socketPath;
  }

  /** Resolves when the response's headers have come. */
  async send(target: URL, request: Request): Promise<Reply> {
    const url = request.proxy?.useHttp ? new URL(target.href.replace(/^https:/, "http:")) : target;
    this.#lifetime.check(request.signal);
    const way = await this.#way(url, request.proxy?.url);
    for (;;) {
      await way.pool.enter();
      try {
        const [response, exchange] = await this.#exchange(way, url, request);
        this.reached = true;
        return new Reply(target, response, exchange);
      } catch (error) {
        if (!(error instanceof Stale)) throw error;
      }
    }
  }

  warmUp(url: URL, count: number): void {
    if (this.#lifetime.ended) return;
    this.#way(url).then(
      ({ pool }) => this.#lifetime.ended || pool.warmUp(count),
      () => {},
    );
  }

  #way(url: URL, proxy?: URL): Promise<Way> {
    const key = proxy ? `${url.origin} ${proxy}` : url.origin;
    let way = this.#ways.get(key);
    if (!way) {
      way = this.#openWay(url, proxy);
      this.#ways.set(key, way);
    }
    return way;
  }

  async #openWay(url: URL, given: URL | undefined): Promise<Way> {
    const direct = this.#socketPath || isLoopback(url.hostname) || !PROXY_VARIABLES.some((name) => process.env[name]);
    const proxy = given ?? (direct ? undefined : (await import("./proxy.js")).proxyFromEnvironment(url));
    this.#lifetime.check();
    const pool = Pool.acquire({ url, proxy, trust: this.#trust, socketPath: this.#socketPath });
    this.#lifetime.watch(undefined, () => pool.release());
    return { pool, relay: url.protocol === "http:" ? proxy : undefined };
  }

  /** Takes over the request's turn in the pool. */
  #exchange({ pool, relay }: Way, url: URL, { method = "GET", headers, body, signal, stallMs }: Request) {
    let request: ClientRequest;
    try {
      this.#lifetime.check(signal);
      request = http.request({
        agent: pool.agent,
        method,
        path: `${relay ? url.origin : ""}${url.pathname}${url.search}`,
        headers: { host: url.host, "user-agent": "lazuli", ...headers, ...(relay && proxyHeaders(relay)) },
      });
    } catch (error) {
      pool.leave();
      if (!hasCode(error, "ERR_INVALID_CHAR", "ERR_INVALID_HTTP_TOKEN")) throw error;
      throw new LazuliError("MALFORMED", `a header for ${url.host} holds a character that HTTP does not allow`);
    }

    let response: IncomingMessage | undefined;
    let paused = false;
    let over = false;
    let reject: (error: unknown) => void;
    const failed = new Promise<never>((_, rejectFailed) => {
      reject = rejectFailed;
    });
    const finish = () => {
      if (over) return;
      over = true;
      clearTimeout(timer);
      unwatch();
      pool.leave();
    };
    const fail = (error: unknown) => {
      if (over) return;
      finish();
      reject(error);
      request.destroy();
      response?.destroy();
    };
    const moved = (pause = false) => {
      paused = pause;
      if (!over) timer.refresh();
    };
    const timer = setTimeout(() => {
      if (paused) return;
      fail(new Transient(`${url.host} sent nothing for ${Math.ceil(stallMs / 1000)} s`));
      pool.dropIdle();
    }, stallMs);
    const unwatch = this.#lifetime.watch(signal, fail);
    const exchange: Exchange = { failed, moved, fail };

    return new Promise<[IncomingMessage, Exchange]>((resolve, rejectReply) => {
      failed.catch(rejectReply);
      request.on("error", (error) => {
        // A server may refuse an upload and hang up: its answer says more than the failed write.
        if (response?.complete) return;
        const reused = !response && (request.reusedSocket || pool.wasSpare(request.socket));
        fail(reused && hasCode(error, "ECONNRESET", "EPIPE") ? new Stale() : socketFailure(url.host, error));
      });
      request.on("response", (message) => {
        response = message;
        moved();
        message.on("error", (error) => fail(socketFailure(url.host, error)));
        message.on("end", () => {
          finish();
          if (!request.writableEnded) request.destroy();
        });
        resolve([message, exchange]);
      });
      if (typeof body === "function") writeBody(request, body(), exchange).catch(fail);
      else request.end(body);
    });
  }
}

async function writeBody(request: ClientRequest, content: AsyncIterable<Buffer>, { moved, failed }: Exchange) {
  let wake = (_?: unknown) => {};
  failed.catch(() => wake());
  request.once("close", () => wake());
  // While we wait for the content, the server is not the one that stalls.
  moved(true);
  for await (const bytes of content) {
    if (request.destroyed) return;
    moved();
    await new Promise((resolve) => {
      wake = resolve;
      request.write(bytes, resolve);
    });
    moved(true);
  }
  moved();
  request.end();
}

/** Follows the redirects that begin with `first`. `send` decides what each URL is told. */
export async function followRedirects(first: Reply, send: (url: URL) => Promise<Reply>): Promise<Reply> {
  let reply = first;
  for (let hops = 0; ; hops++) {
    const next = reply.redirect;
    if (!next) return reply;
    await reply.discard();
    if (hops === MAX_REDIRECTS) throw new LazuliError("UNAVAILABLE", `${first.url.host} redirects in a loop`);
    reply = await send(next);
  }
}
