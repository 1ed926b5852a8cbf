// The calls that we make to containerd: to learn what is being pulled or run, and to have it unpack a layer.
import { randomUUID } from "node:crypto";
import { LazuliError } from "../errors.js";
import { LIMITS } from "../format/limits.js";
import type { Descriptor } from "../oci/types.js";
import { type Mount, MountMessage } from "./overlay.js";
import { Empty, hasStatus, type Method, message, method, type RpcClient, type Sent, Status } from "./rpc.js";

const DescriptorMessage = message({ mediaType: [1, "string"], digest: [2, "string"], size: [3, "int64"] });
const Content = message({ digest: [1, "string"], labels: [5, "map"] });
const ImageRecord = message({ name: [1, "string"], target: [3, DescriptorMessage] });
const Filters = message({ filters: [1, "string", "repeated"] });
const Lease = message({ id: [1, "string"], labels: [3, "map"] });

const service = (name: string) => `/containerd.services.${name}`;
const LIST_CONTENT = method(service("content.v1.Content/List"), Filters, message({ info: [1, Content, "repeated"] }));
const READ = method(
  service("content.v1.Content/Read"),
  message({ digest: [1, "string"], size: [3, "int64"] }),
  message({ data: [2, "bytes"] }),
);
const WRITE = method(
  service("content.v1.Content/Write"),
  message({
    action: [1, "int32"],
    ref: [2, "string"],
    total: [3, "int64"],
    expected: [4, "string"],
    offset: [5, "int64"],
    data: [6, "bytes"],
  }),
  Empty,
);
const WriteAction = { write: 1, commit: 2 };
const LIST_IMAGES = method(
  service("images.v1.Images/List"),
  Filters,
  message({ images: [1, ImageRecord, "repeated"] }),
);
const APPLY = method(
  service("diff.v1.Diff/Apply"),
  message({ diff: [1, DescriptorMessage], mounts: [2, MountMessage, "repeated"] }),
  message({ applied: [1, DescriptorMessage] }),
);
const CREATE_LEASE = method(service("leases.v1.Leases/Create"), Lease, Empty);
const DELETE_LEASE = method(service("leases.v1.Leases/Delete"), Lease, Empty);

/** If we die holding a lease, containerd ends it after this long. */
const LEASE_MS = 3600_000;
const WRITE_BYTES = 1 << 20;

/** One namespace of containerd. */
export class Containerd {
  readonly #client: RpcClient;
  readonly #headers: Record<string, string>;

  constructor(client: RpcClient, namespace: string, lease?: string) {
    this.#client = client;
    this.#headers = { "containerd-namespace": namespace, ...(lease && { "containerd-lease": lease }) };
  }

  /** The blobs that match any of `filters`. */
  async content(filters: string[]): Promise<{ digest: string; labels: Record<string, string> }[]> {
    return (await this.#call(LIST_CONTENT, { filters })).flatMap(({ info }) => info);
  }

  async images(): Promise<{ name: string; target: string }[]> {
    const [{ images }] = await this.#call(LIST_IMAGES, {});
    return images.map(({ name, target }) => ({ name, target: target?.digest ?? "" }));
  }

  /** A manifest, index or configuration. One that is too long is cut just past the limit, for its parser to refuse. */
  async read(digest: string): Promise<Buffer> {
    const pieces = await this.#call(READ, { digest, size: LIMITS.documentBytes + 1 });
    return Buffer.concat(pieces.map(({ data }) => data));
  }

  /** Runs `work` with a client whose new blobs are safe from garbage collection until it ends. */
  async withLease<T>(work: (leased: Containerd) => Promise<T>): Promise<T> {
    const id = `lazuli-${randomUUID()}`;
    const labels = { "containerd.io/gc.expire": new Date(Date.now() + LEASE_MS).toISOString() };
    await this.#call(CREATE_LEASE, { id, labels });
    try {
      return await work(new Containerd(this.#client, this.#headers["containerd-namespace"], id));
    } finally {
      await this.#call(DELETE_LEASE, { id });
    }
  }

  /** Stores a blob, unless containerd has it. */
  async ensure({ digest, size }: Descriptor, open: () => Promise<AsyncIterable<Buffer>>): Promise<void> {
    if ((await this.content([`digest==${digest}`])).length > 0) return;
    const blob = { ref: `lazuli-${randomUUID()}`, total: size, expected: digest };
    async function* writes() {
      let offset = 0;
      for await (const piece of await open()) {
        for (let at = 0; at < piece.length; at += WRITE_BYTES) {
          yield { ...blob, action: WriteAction.write, offset: offset + at, data: piece.subarray(at, at + WRITE_BYTES) };
        }
        offset += piece.length;
      }
      yield { ...blob, action: WriteAction.commit, offset };
    }
    try {
      for await (const _ of this.#client.exchange(WRITE, writes(), { headers: this.#headers }));
    } catch (error) {
      if (!hasStatus(error, Status.ALREADY_EXISTS)) throw error;
    }
  }

  /** Unpacks a stored layer into `mounts`, and returns its diff id. */
  async apply(diff: Descriptor, mounts: Mount[]): Promise<string> {
    const [{ applied }] = await this.#call(APPLY, { diff, mounts });
    return applied?.digest ?? "";
  }

  async #call<In, Out>(called: Method<In, Out>, request: Sent<In>): Promise<Out[]> {
    try {
      return await this.#client.list(called, request, { headers: this.#headers });
    } catch (cause) {
      if (!hasStatus(cause, Status.UNAVAILABLE)) throw cause;
      throw new LazuliError("UNAVAILABLE", `containerd does not answer at ${this.#client.socket}`, {
        remedy: "Give its socket to lazuli snapshotter with --containerd-address.",
        cause,
      });
    }
  }
}
