// A snapshot's folders and the mounts that stack them, as containerd's own overlayfs snapshotter has them.
import { chmodSync, existsSync, lchownSync, mkdirSync, readFileSync, statSync } from "node:fs";
import { message, RpcError, Status } from "./rpc.js";
import type { Snapshot, Store } from "./store.js";

export const MountMessage = message({ type: [1, "string"], source: [2, "string"], options: [4, "string", "repeated"] });
export type Mount = ReturnType<typeof MountMessage.decode>;

const ID_MAPS = { uid: "containerd.io/snapshot/uidmapping", gid: "containerd.io/snapshot/gidmapping" } as const;
const VOLATILE = "containerd.io/snapshot/overlay.volatile";

const inUserNamespace = () => !/^\s*0\s+0\s+4294967295\s*$/.test(readFileSync("/proc/self/uid_map", "utf8"));

/** The host's id for a container's root, given ranges such as `0:100000:65536,65536:300000:1000`. */
function mappedRoot(ranges: string | undefined): number | undefined {
  if (ranges === undefined) return undefined;
  const root = /^\d+:\d+:\d+(,\d+:\d+:\d+)*$/.test(ranges) && /(?:^|,)0:(\d+):/.exec(ranges);
  if (!root) throw new RpcError(Status.INVALID_ARGUMENT, `the id mapping "${ranges}" is malformed or leaves out root`);
  return Number(root[1]);
}

export class Overlay {
  readonly #store: Store;
  readonly #hostOptions = [
    ...(existsSync("/sys/module/overlay/parameters/index") ? ["index=off"] : []),
    ...(inUserNamespace() ? ["userxattr"] : []),
  ];

  constructor(store: Store) {
    this.#store = store;
  }

  makeFolders(snapshot: Snapshot): void {
    const files = this.#store.path(snapshot, "fs");
    mkdirSync(files, { recursive: true, mode: 0o700 });
    chmodSync(files, 0o755);
    if (snapshot.kind !== "view") mkdirSync(this.#store.path(snapshot, "work"), { recursive: true, mode: 0o711 });
    const [uid, gid] = (["uid", "gid"] as const).map(
      (id) => mappedRoot(snapshot.labels[ID_MAPS[id]]) ?? this.#parentOwner(snapshot)?.[id] ?? -1,
    );
    lchownSync(files, uid, gid);
  }

  /** `lazyTree` is where the image is mounted that stands for the skipped layers. */
  mounts(snapshot: Snapshot, lazyTree?: string): Mount[] {
    const lowers: string[] = [];
    for (const layer of this.#store.lineage(snapshot.parent)) {
      if (!layer.skipped) lowers.push(this.#store.path(layer, "fs"));
      else if (lazyTree) {
        lowers.push(lazyTree);
        break;
      }
    }
    const files = this.#store.path(snapshot, "fs");
    const writable = snapshot.kind !== "view";
    const options = this.#idMapOptions(snapshot);
    if (lowers.length === 0 && writable && snapshot.parent) {
      // containerd turns whiteouts into overlayfs's only when it is given an overlay.
      lowers.push(this.#store.path(snapshot, "empty"));
      mkdirSync(lowers[0], { recursive: true });
    }
    if (lowers.length <= (writable ? 0 : 1)) {
      return [{ type: "bind", source: lowers[0] ?? files, options: [...options, writable ? "rw" : "ro", "rbind"] }];
    }
    if (writable) options.push(`workdir=${this.#store.path(snapshot, "work")}`, `upperdir=${files}`);
    if (writable && VOLATILE in snapshot.labels) options.push("volatile");
    options.push(`lowerdir=${lowers.join(":")}`, ...this.#hostOptions);
    return [{ type: "overlay", source: "overlay", options }];
  }

  #parentOwner({ parent }: Snapshot): { uid: number; gid: number } | undefined {
    return parent ? statSync(this.#store.path(this.#store.get(parent), "fs"), { throwIfNoEntry: false }) : undefined;
  }

  #idMapOptions(snapshot: Snapshot): string[] {
    return (["uid", "gid"] as const).flatMap((id) => {
      const ranges = snapshot.labels[ID_MAPS[id]];
      // Unless it was told of the capability "remap-ids", containerd has made the parent a copy with shifted owners.
      const isShifted = () => this.#parentOwner(snapshot)?.[id] === mappedRoot(ranges);
      return ranges === undefined || isShifted() ? [] : [`${id}map=${ranges}`];
    });
  }
}
