// The Snapshots service on the wire.
import { type Fields, parseFilters } from "./filters.js";
import { MountMessage } from "./overlay.js";
import { Empty, type Message, message, method, RpcError, type RpcServer, Status } from "./rpc.js";
import type { Snapshotter } from "./snapshotter.js";
import type { Snapshot, Store } from "./store.js";

const KINDS = { view: 1, active: 2, committed: 3 };
/** Keeps an answer to List under containerd's 16 MiB. */
const LIST_BATCH = 100;

const Timestamp = message({ seconds: [1, "int64"], nanos: [2, "int32"] });
const Info = message({
  name: [1, "string"],
  parent: [2, "string"],
  kind: [3, "int32"],
  created: [4, Timestamp],
  updated: [5, Timestamp],
  labels: [6, "map"],
});
const Key = message({ key: [2, "string"] });
const Create = message({ key: [2, "string"], parent: [3, "string"], labels: [4, "map"] });
const Mounts = message({ mounts: [1, MountMessage, "repeated"] });
const OneInfo = message({ info: [1, Info] });

const snapshots = <In, Out>(name: string, request: Message<In>, response: Message<Out>) =>
  method(`/containerd.services.snapshots.v1.Snapshots/${name}`, request, response);

export const SNAPSHOTS = {
  prepare: snapshots("Prepare", Create, Mounts),
  view: snapshots("View", Create, Mounts),
  mounts: snapshots("Mounts", Key, Mounts),
  commit: snapshots(
    "Commit",
    message({ name: [2, "string"], key: [3, "string"], labels: [4, "map"], parent: [5, "string"] }),
    Empty,
  ),
  remove: snapshots("Remove", Key, Empty),
  stat: snapshots("Stat", Key, OneInfo),
  update: snapshots(
    "Update",
    message({ info: [2, Info], mask: [3, message({ paths: [1, "string", "repeated"] })] }),
    OneInfo,
  ),
  list: snapshots("List", message({ filters: [2, "string", "repeated"] }), message({ info: [1, Info, "repeated"] })),
  usage: snapshots("Usage", Key, message({ size: [1, "int64"], inodes: [2, "int64"] })),
  cleanup: snapshots("Cleanup", Empty, Empty),
};

const timestamp = (ms: number) => ({ seconds: Math.floor(ms / 1000), nanos: Math.floor((ms % 1000) * 1e6) });

function infoOf({ name, parent, kind, created, updated, labels }: Snapshot) {
  // To containerd, a label with no value is no label.
  const set = Object.fromEntries(Object.entries(labels).filter(([, value]) => value));
  return { name, parent, kind: KINDS[kind], created: timestamp(created), updated: timestamp(updated), labels: set };
}

function fieldsOf(snapshot: Snapshot): Fields {
  return ([field, ...rest]) => {
    if (field === "name" || field === "parent" || field === "kind") return snapshot[field];
    const label = rest.join(".");
    return (field === "labels" && Object.hasOwn(snapshot.labels, label) && snapshot.labels[label]) || undefined;
  };
}

export function serveSnapshots(server: RpcServer, snapshotter: Snapshotter, store: Store): void {
  for (const [served, kind] of [
    [SNAPSHOTS.prepare, "active"],
    [SNAPSHOTS.view, "view"],
  ] as const) {
    server.unary(served, async ({ key, parent, labels }) => ({
      mounts: await snapshotter.create(kind, key, parent, labels),
    }));
  }
  server.unary(SNAPSHOTS.mounts, async ({ key }) => ({ mounts: await snapshotter.mounts(key) }));
  server.unary(SNAPSHOTS.commit, ({ name, key, labels, parent }) => {
    if (parent && parent !== store.get(key).parent) {
      throw new RpcError(Status.INVALID_ARGUMENT, 'a commit cannot change the parent: remove the capability "rebase"');
    }
    store.commit(name, key, labels);
    return {};
  });
  server.unary(SNAPSHOTS.remove, ({ key }) => {
    store.remove(key);
    return {};
  });
  server.unary(SNAPSHOTS.stat, ({ key }) => ({ info: infoOf(store.get(key)) }));
  server.unary(SNAPSHOTS.update, ({ info, mask }) => ({
    info: infoOf(snapshotter.update(info?.name ?? "", info?.labels ?? {}, mask?.paths ?? [])),
  }));
  server.stream(SNAPSHOTS.list, function* ({ filters }) {
    const matches = parseFilters(filters);
    const found = store.all().filter((snapshot) => matches(fieldsOf(snapshot)));
    for (let at = 0; at < found.length; at += LIST_BATCH) yield { info: found.slice(at, at + LIST_BATCH).map(infoOf) };
  });
  server.unary(SNAPSHOTS.usage, ({ key }) => snapshotter.usage(key));
  server.unary(SNAPSHOTS.cleanup, async () => {
    await snapshotter.cleanup();
    return {};
  });
}
