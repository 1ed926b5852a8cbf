// Pushing to a registry.
import { hasCode, LazuliError } from "../../errors.js";
import type { Request } from "../http/client.js";
import { Transient } from "../http/failure.js";
import type { Reply } from "../http/reply.js";
import type { Attempt } from "../http/retry.js";
import { digestHex, formatReference, type RegistryReference } from "../reference.js";
import { oneAtATime, referrersUpdate } from "../referrers.js";
import type { AccessOptions, Descriptor, Document, ImageSource, ImageTarget } from "../types.js";
import type { Endpoint } from "./endpoint.js";
import { Repository } from "./repository.js";
import { RegistrySource } from "./source.js";
import { Spool } from "./spool.js";

/** For a registry that refuses a blob in one request, unless it asks for more. */
const CHUNK_BYTES = 4 * 1024 * 1024;
/** A registry may hash or move a whole blob before it answers. */
const COMMIT_STALL_MS = 600_000;
const SEND_STALL_MS = 60_000;
const OCTETS = { "content-type": "application/octet-stream" };

export class RegistryTarget implements ImageTarget {
  readonly name: string;
  readonly #repository: Repository;
  readonly #sendStallMs: number;
  readonly #inTurn = oneAtATime();
  /** The registry, or a gateway before it, takes no body of a blob's size or of unknown size. */
  #inChunks = false;

  static async open(reference: RegistryReference, access: AccessOptions): Promise<RegistryTarget> {
    return new RegistryTarget(await Repository.open(reference, access, "pull,push"), access);
  }

  private constructor(repository: Repository, { deadlineMs = Infinity }: AccessOptions) {
    this.name = formatReference(repository.reference);
    this.#repository = repository;
    this.#sendStallMs = Math.min(SEND_STALL_MS, deadlineMs / 2);
  }

  async hasBlob(digest: string): Promise<boolean> {
    digestHex(digest);
    return this.#repository.ask("push", async (endpoint, { stallMs }) => {
      const reply = await endpoint.request(`blobs/${digest}`, { method: "HEAD", stallMs });
      // A redirect is answer enough, and the URL that it gives may refuse HEAD.
      const found = reply.ok || reply.redirect !== undefined;
      if (!found && reply.status !== 404) throw await endpoint.failure(reply, this.#repository.name);
      await reply.discard();
      return found;
    });
  }

  async writeBlob(content: Iterable<Buffer> | AsyncIterable<Buffer>): Promise<{ digest: string; size: number }> {
    const spool = await Spool.open();
    const stop = new AbortController();
    const filled = spool.fill(content, stop.signal);
    const watch = progressWatch();
    const sent = this.#repository.ask("push", async (endpoint, attempt) => {
      const started = await this.#start(endpoint, "", attempt);
      let url = this.#next(started);
      const patch = async (body: () => AsyncIterable<Buffer>, headers?: Record<string, string>) => {
        const request = { method: "PATCH", headers: { ...OCTETS, ...headers }, body, signal: stop.signal };
        url = this.#next(await this.#continue(endpoint, url, { ...request, stallMs: this.#sendStallMs }));
      };
      if (this.#inChunks) {
        const step = Math.max(CHUNK_BYTES, Number(started.headers["oci-chunk-min-length"]) || 0);
        for (
          let at = 0, end = await spool.available(step);
          end > at;
          at = end, end = await spool.available(at + step)
        ) {
          const headers = { "content-range": `${at}-${end - 1}`, "content-length": String(end - at) };
          await patch(() => watch(spool.read(at, end), at, attempt), headers);
        }
      } else if ((await spool.available(1)) > 0) await patch(() => watch(spool.read(0), 0, attempt));
      await this.#finish(endpoint, url, (await filled).digest, 0);
    });
    try {
      return (await Promise.all([filled, sent]))[0];
    } finally {
      stop.abort();
      // The producer may be slow to notice; the file is closed behind it.
      const settled = Promise.allSettled([filled, sent]);
      settled.then(() => spool.close()).catch(() => {});
    }
  }

  async copyBlob(source: ImageSource, blob: Descriptor): Promise<void> {
    if (await this.hasBlob(blob.digest)) return;
    const { registry } = this.#repository.reference;
    let from =
      source instanceof RegistrySource && source.reference.registry === registry && source.reference.repository;
    const watch = progressWatch();
    const done = await this.#repository.ask("push", async (endpoint, attempt) => {
      let started: Reply | undefined;
      if (from) {
        endpoint.authorizer.addScope(`repository:${from}:pull`);
        started = await this.#start(endpoint, `?mount=${blob.digest}&from=${from}`, attempt).catch((error) => {
          if (error instanceof Transient) throw error;
          return undefined;
        });
        if (started?.status === 201) return true;
        from = false;
      }
      if (this.#inChunks && blob.size > CHUNK_BYTES) return false;
      started ??= await this.#start(endpoint, "", attempt);
      const body = () => watch(source.openBlob(blob), 0, attempt);
      await this.#finish(endpoint, this.#next(started), blob.digest, blob.size, body);
      return true;
    });
    if (!done) await this.writeBlob(source.openBlob(blob));
  }

  async writeManifest(document: Document, tag?: string): Promise<void> {
    const { mediaType, digest } = document.descriptor;
    const indexed = await this.#repository.ask("push", async (endpoint) => {
      const request = { method: "PUT", headers: { "content-type": mediaType }, body: document.bytes };
      const reply = await endpoint.fetch(`manifests/${tag ?? digest}`, { ...request, stallMs: this.#sendStallMs });
      if (!reply.ok) throw await endpoint.failure(reply, `a push of a manifest to ${this.#repository.name}`);
      await reply.discard();
      return reply.headers["oci-subject"] !== undefined;
    });
    if (indexed || !document.bytes.includes('"subject"')) return;
    await this.#inTurn(async () => {
      const update = await referrersUpdate((name) => this.#repository.readDocument(name, { forPush: true }), document);
      if (update) await this.writeManifest(update.index, update.tag);
    });
  }

  async commit(document: Document): Promise<void> {
    const { tag, digest } = this.#repository.reference;
    if (digest && digest !== document.descriptor.digest) {
      const message = `the image has the digest ${document.descriptor.digest}, so it cannot be stored as ${this.name}`;
      throw new LazuliError("USAGE", message, { remedy: "Name the target by a tag." });
    }
    await this.writeManifest(document, tag);
  }

  async close(): Promise<void> {
    this.#repository.lifetime.end();
  }

  async #start(endpoint: Endpoint, query: string, { stallMs }: Attempt): Promise<Reply> {
    const reply = await endpoint.fetch(`blobs/uploads/${query}`, { method: "POST", stallMs });
    if (!reply.ok) throw await endpoint.failure(reply, `a push to ${this.#repository.name}`);
    await reply.discard();
    return reply;
  }

  #next({ location, url }: Reply): URL {
    if (!location) throw new LazuliError("MALFORMED", `${url.host} did not say where an upload continues`);
    // A registry behind a gateway that ends TLS may not know that it is reached by HTTPS.
    if (url.protocol === "https:" && location.host === url.host) location.protocol = url.protocol;
    return location;
  }

  async #continue(endpoint: Endpoint, url: URL, request: Request): Promise<Reply> {
    const wasInChunks = this.#inChunks;
    const reply = await endpoint.fetch(url, request);
    if (reply.ok) return reply.discard().then(() => reply);
    const error = await endpoint.failure(reply, `an upload to ${this.#repository.name}`);
    if (!wasInChunks && [411, 413, 501].includes(reply.status)) {
      this.#inChunks = true;
      throw new Transient(error.message);
    }
    // The registry has lost the upload or our place in it; a new one starts from the first byte.
    const lost = reply.status === 416 || hasCode(error, "NOT_FOUND");
    throw lost ? new Transient(error.message) : error;
  }

  async #finish(endpoint: Endpoint, url: URL, digest: string, size: number, body?: () => AsyncIterable<Buffer>) {
    const closing = new URL(`${url.href}${url.search ? "&" : "?"}digest=${encodeURIComponent(digest)}`);
    const headers = { ...OCTETS, "content-length": String(size) };
    const stallMs = body ? this.#sendStallMs + size / 50_000 : COMMIT_STALL_MS;
    await this.#continue(endpoint, closing, { method: "PUT", headers, stallMs, ...(body && { body }) });
  }
}

/** Gives a wrapper for each try's body, which reports progress when a try gets further than any before it. */
function progressWatch() {
  let furthest = 0;
  return async function* (content: AsyncIterable<Buffer>, start: number, { progress }: Attempt) {
    let at = start;
    for await (const bytes of content) {
      yield bytes;
      at += bytes.length;
      if (at > furthest) progress();
      furthest = Math.max(furthest, at);
    }
  };
}
