import type { IncomingHttpHeaders, IncomingMessage } from "node:http";
import { LazuliError } from "../../errors.js";
import { Transient } from "./failure.js";

/** Takes a piece of a body. If it returns a promise, the next piece waits for that. */
export type Sink = (bytes: Buffer) => unknown;

/** The request that a reply belongs to. */
export interface Exchange {
  /** Rejects when the exchange fails. */
  readonly failed: Promise<never>;
  /** Notes that bytes have moved. With `paused`, none are expected until the next call. */
  moved(paused?: boolean): void;
  fail(error: unknown): void;
}

const ERROR_BODY_BYTES = 64 * 1024;
/** A timeout, a rate limit, and what docker-registry and nginx answer when a request breaks off on its way. */
const PASSING_STATUSES = [408, 429, 499];

/** A response whose body is still to come. Call one of the methods that consume it. */
export class Reply {
  readonly url: URL;
  readonly status: number;
  readonly headers: IncomingHttpHeaders;
  readonly #body: IncomingMessage;
  readonly #exchange: Exchange;
  #discarded: Promise<string> | undefined;

  constructor(url: URL, body: IncomingMessage, exchange: Exchange) {
    this.url = url;
    this.status = body.statusCode ?? 0;
    this.headers = body.headers;
    this.#body = body;
    this.#exchange = exchange;
  }

  get ok(): boolean {
    return this.status >= 200 && this.status < 300;
  }

  get isHtml(): boolean {
    return /^text\/html/i.test(this.headers["content-type"] ?? "");
  }

  /** The `Location` header, resolved. */
  get location(): URL | undefined {
    const { location } = this.headers;
    const url = location && URL.canParse(location, this.url.href) ? new URL(location, this.url) : undefined;
    return url && /^https?:$/.test(url.protocol) ? url : undefined;
  }

  /** Where the reply redirects to, if it does. */
  get redirect(): URL | undefined {
    return this.status > 300 && this.status < 400 ? this.location : undefined;
  }

  read(sink: Sink): Promise<void> {
    const [body, exchange] = [this.#body, this.#exchange];
    return new Promise((resolve, reject) => {
      exchange.failed.catch(reject);
      body.on("end", resolve).on("data", (bytes: Buffer) => {
        if (body.destroyed) return;
        try {
          const wait = sink(bytes);
          exchange.moved(wait instanceof Promise);
          if (!(wait instanceof Promise)) return;
          body.pause();
          wait.then(() => {
            exchange.moved();
            body.resume();
          }, exchange.fail);
        } catch (error) {
          reject(error);
          exchange.fail(error);
        }
      });
    });
  }

  async bytes(limit: number): Promise<Buffer> {
    const pieces: Buffer[] = [];
    let size = 0;
    await this.read((bytes) => {
      size += bytes.length;
      if (size > limit)
        throw new LazuliError("LIMIT", `a reply of ${this.url.host} is over the limit of ${limit} bytes`);
      pieces.push(bytes);
    });
    return Buffer.concat(pieces);
  }

  /** The body as text if it is short, else nothing. Reading it frees the connection for the next request. */
  discard(): Promise<string> {
    this.#discarded ??= this.bytes(ERROR_BODY_BYTES).then(String, () => "");
    return this.#discarded;
  }

  /** The error that this reply stands for, as an answer to a request for `what`. */
  async failure(what: string): Promise<LazuliError> {
    const { status, url, headers } = this;
    const body = await this.discard();
    // The first message of a registry's JSON, or the code of S3's XML, whose message may quote the signature.
    const detail = /"message"\s*:\s*"([^"]{1,200})"|<Code>(\w{1,60})</.exec(body);
    const message = `${url.host} answered ${status}${detail ? ` (${detail[1] ?? detail[2]})` : ""} for ${what}`;
    if (status === 401 || status === 403 || status === 407) return new LazuliError("DENIED", message);
    if (status === 404) return new LazuliError("NOT_FOUND", message);
    if (status < 500 && !PASSING_STATUSES.includes(status)) return new LazuliError("UNSUPPORTED", message);
    const after = headers["retry-after"] ?? "";
    const retryAfterMs = /^\d+$/.test(after) ? Number(after) * 1000 : Date.parse(after) - Date.now() || 0;
    return new Transient(message, { retryAfterMs, remedy: "Try again later." });
  }
}
