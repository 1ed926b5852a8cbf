// Stores of blobs that are reached over HTTP but are not registries: S3, and a plain server.
import { LazuliError } from "../errors.js";
import { blobId } from "../format/rafs/blob-id.js";
import { sha256Hex } from "../native/digest.js";
import { type BlobHost, HttpBlobs } from "./http/blobs.js";
import { Client } from "./http/client.js";
import { Lifetime } from "./http/lifetime.js";
import type { AccessOptions, Backend, BlobSource } from "./types.js";

interface Store {
  /** A blob's URL is this and its id. */
  prefix: URL;
  socketPath?: string | undefined;
  scope: string;
  access: AccessOptions;
  sign?(url: URL): Record<string, string>;
}

class StoreBlobs extends HttpBlobs {
  readonly #scope: string;

  constructor({ prefix, socketPath, scope, access, sign }: Store) {
    const name = socketPath ?? `${prefix.origin}${prefix.pathname}`;
    const lifetime = new Lifetime(name);
    const trust = { insecure: access.insecure ?? false, caFiles: access.caFiles ?? [], clientCertificates: [] };
    const client = new Client(lifetime, trust, socketPath);
    const host: BlobHost = {
      client,
      url: prefix,
      requestBlob(digest, request) {
        const url = new URL(`${prefix.href}${blobId(digest)}`);
        return client.send(url, { ...request, headers: { ...request.headers, ...sign?.(url) } });
      },
      requestUrl: (url, request) => client.send(url, request),
      failure: (reply, what) => reply.failure(what),
    };
    super(name, lifetime, [host], access);
    this.#scope = scope;
  }

  async scope(): Promise<string> {
    return this.#scope;
  }
}

/** `path` under `address`, which is a URL or a host. */
function urlAt(address: string, path: string, { plainHttp }: AccessOptions): URL {
  const base = address.includes("://") ? address.trim() : `${plainHttp ? "http" : "https"}://${address.trim()}`;
  if (!/^https?:/i.test(base) || !URL.canParse(base)) {
    throw new LazuliError("USAGE", `the back end's address "${address}" is not an http:// or https:// address`);
  }
  const encoded = path.replace(/^\/+/, "").split("/").map(encodeURIComponent).join("/");
  return new URL(`${base.replace(/\/+$/, "")}/${encoded}`);
}

/** Buckets are addressed by path. With no key, requests are anonymous. */
export async function openS3(backend: Extract<Backend, { type: "s3" }>): Promise<BlobSource> {
  const { endpoint, bucket, access, accessKeyId, secretAccessKey } = backend;
  const region = backend.region || "us-east-1";
  const prefix = urlAt(endpoint || `s3.${region}.amazonaws.com`, `${bucket}/${backend.prefix}`, access);
  if (!accessKeyId) return new StoreBlobs({ prefix, access, scope: "public" });
  const { default: aws4 } = await import("aws4");
  const sign = ({ host, pathname }: URL) => {
    const { headers = {} } = aws4.sign(
      { service: "s3", region, host, path: pathname },
      { accessKeyId, secretAccessKey },
    );
    return Object.fromEntries(Object.entries(headers).map(([name, value]) => [name.toLowerCase(), String(value)]));
  };
  const scope = sha256Hex(JSON.stringify([prefix.origin, accessKeyId, secretAccessKey]));
  return new StoreBlobs({ prefix, access, scope, sign });
}

export function openHttpProxy({ address, path, access }: Extract<Backend, { type: "http-proxy" }>): BlobSource {
  const socketPath = /^\s*https?:\/\//i.test(address) ? undefined : address.replace(/^unix:\/\//, "");
  const prefix = urlAt(socketPath ? "http://localhost" : address, `${path.replace(/\/+$/, "")}/`, access);
  return new StoreBlobs({ prefix, socketPath, access, scope: socketPath ? "local" : "public" });
}
