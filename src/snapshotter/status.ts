// What `lazuli status` shows, and the call that asks for it.
import type { Driver } from "../daemon/types.js";
import { LazuliError } from "../errors.js";
import type { ImageStats } from "../image/types.js";
import { isDigest } from "../oci/reference.js";
import { DEFAULT_ADDRESS, socketPath } from "./defaults.js";
import type { LazyImage } from "./images.js";
import type { RecordedClaim } from "./inventory.js";
import { Empty, hasStatus, message, method, RpcClient, Status } from "./rpc.js";
import type { Parts } from "./skipped.js";
import type { Snapshotter } from "./snapshotter.js";
import { type Snapshot, splitName } from "./store.js";

export interface ImageStatus {
  namespace: string;
  name: string;
  lazy: boolean;
  /** How it is lazy, or why it is not. */
  why: string;
  /** Absent unless it is mounted. */
  mount?: { path: string; driver: Driver } | undefined;
  /** Since it was last opened. */
  stats?: ImageStats | undefined;
  /** The keys of the snapshots that stand on it, which are the ids of their containers. */
  holders: string[];
}

export interface SnapshotterStatus {
  pid: number;
  /** The process that serves all lazy images. */
  serverPid: number | undefined;
  containerdAddress: string;
  images: ImageStatus[];
}

export const STATUS = method("/lazuli.v1.Control/Status", Empty, message({ json: [1, "string"] }));

const keysOf = (snapshots: Snapshot[]) => snapshots.map(({ name }) => splitName(name).rest);

export async function describeImages(parts: Parts, snapshotter: Snapshotter): Promise<ImageStatus[]> {
  const { store, images, inventory } = parts;
  const describeLazy = async (image: LazyImage, name = image.reference): Promise<ImageStatus> => ({
    namespace: image.namespace,
    name,
    lazy: true,
    why: image.plan.kind,
    mount: image.served?.mounted,
    stats: await images.stats(image),
    holders: keysOf(snapshotter.holders(image)),
  });
  const shown = new Set<LazyImage>();
  const describe = async (claim: RecordedClaim, top: Snapshot): Promise<ImageStatus> => {
    const { namespace, name, reference, lazy } = claim;
    const layers = store.lineage(top.name);
    const isSkipped = layers.some(({ skipped }) => skipped);
    const own = lazy && (reference ? images.find(namespace, reference, lazy) : images.get(top.image));
    if (isSkipped && own) {
      shown.add(own);
      return describeLazy(own, name);
    }
    const holders = keysOf(store.all().filter(({ kind, parent }) => kind !== "committed" && parent === top.name));
    if (isSkipped && lazy) return { namespace, name, lazy: true, why: lazy.kind, holders };
    const unpacked = layers.find((layer) => layer.whyUnpacked)?.whyUnpacked;
    const why = lazy ? (unpacked ?? "its layers were unpacked already") : "its layers are plain; see 'lazuli convert'";
    return { namespace, name, lazy: false, why, holders };
  };

  const namespaces = new Set(store.all().flatMap(({ name }) => splitName(name).namespace ?? []));
  // With containerd down, the lazy images are still worth showing.
  const claims = (await Promise.all([...namespaces].map((each) => inventory.claims(each).catch(() => [])))).flat();
  // CRI records each image by its digest and by its id as well as by its tag. The best of these names is shown.
  const rank = ({ name }: RecordedClaim) => Number(name.includes("@")) + 2 * Number(isDigest(name));
  const isAlias = (claim: RecordedClaim) =>
    claims.some(
      (other) => other.manifest === claim.manifest && other.namespace === claim.namespace && rank(other) < rank(claim),
    );
  const recorded = await Promise.all(
    claims.flatMap((claim) => {
      const top = !isAlias(claim) && snapshotter.topOf(claim);
      return top ? [describe(claim, top)] : [];
    }),
  );
  const others = images.all().filter((image) => !shown.has(image));
  return [...recorded, ...(await Promise.all(others.map((image) => describeLazy(image))))];
}

/** Asks the snapshotter that listens on `address`. */
export async function snapshotterStatus(address = DEFAULT_ADDRESS): Promise<SnapshotterStatus> {
  const client = new RpcClient(socketPath(address));
  try {
    return JSON.parse((await client.call(STATUS, {})).json);
  } catch (cause) {
    if (!hasStatus(cause, Status.UNAVAILABLE) && !hasStatus(cause, Status.UNIMPLEMENTED)) throw cause;
    throw new LazuliError("UNAVAILABLE", `no Lazuli snapshotter answers at ${address}`, {
      remedy: "Run as root, start 'lazuli snapshotter', or give its socket with --address.",
      cause,
    });
  } finally {
    client.close();
  }
}
