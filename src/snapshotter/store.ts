// The tree of snapshots and their folders. Every change is on disk when its method returns.
import { mkdirSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { removeTrees, type Usage } from "./disk.js";
import { Journal } from "./journal.js";
import { Queues } from "./queue.js";
import { RpcError, Status } from "./rpc.js";

export type Labels = Record<string, string>;

export interface Snapshot {
  readonly id: number;
  /** From containerd, `namespace/number/name`. The last part of a layer's name is its ChainID. */
  readonly name: string;
  readonly parent: string;
  readonly kind: "view" | "active" | "committed";
  readonly labels: Labels;
  /** Milliseconds since 1970. */
  readonly created: number;
  readonly updated: number;
  /** A layer that was never downloaded. It has no files, and nobody has checked its ChainID. */
  readonly skipped?: boolean | undefined;
  /** The lazy image that stands for the nearest skipped layer at or below this one, and for all beneath that. */
  readonly image?: string | undefined;
  /** Why this layer was unpacked although its image looked lazy. */
  readonly whyUnpacked?: string | undefined;
  /** Of a committed snapshot, once measured. */
  readonly usage?: Usage | undefined;
}

export type NewSnapshot = Omit<Snapshot, "id" | "created" | "updated">;

/** The parts of a name that containerd made. Other clients' names have no namespace. */
export function splitName(name: string): { namespace?: string; prefix: string; rest: string } {
  const match = /^(([\w.-]+)\/\d+\/)(.*)$/s.exec(name);
  return match ? { namespace: match[2], prefix: match[1], rest: match[3] } : { prefix: "", rest: name };
}

/** Finer than `Date.now`, as containerd's times are, unless the clock has been set since we started. */
export function wallClock(): number {
  const [fine, coarse] = [performance.timeOrigin + performance.now(), Date.now()];
  return Math.abs(fine - coarse) < 2 ? fine : coarse;
}

export class Store {
  readonly #folder: string;
  readonly #journal: Journal<Snapshot>;
  readonly #byName = new Map<string, Snapshot>();
  readonly #queues = new Queues();
  #lastId: number;

  constructor(root: string) {
    this.#folder = join(root, "snapshots");
    mkdirSync(this.#folder, { recursive: true, mode: 0o700 });
    this.#journal = new Journal(join(root, "snapshots.jsonl"));
    for (const snapshot of this.#journal.rows) this.#byName.set(snapshot.name, snapshot);
    const ids = [...this.all().map(({ id }) => id), ...readdirSync(this.#folder).map(Number)];
    this.#lastId = ids.reduce((most, id) => Math.max(most, id || 0), 0);
  }

  /** Newest first: of several with one ChainID, containerd takes the first that it is shown. */
  all(): Snapshot[] {
    return [...this.#byName.values()].sort((a, b) => b.id - a.id);
  }

  get(name: string): Snapshot {
    const snapshot = this.#byName.get(name);
    if (!snapshot) throw new RpcError(Status.NOT_FOUND, `snapshot ${name} does not exist`);
    return snapshot;
  }

  /** The snapshot `name` and its ancestors, topmost first. Empty for "". */
  lineage(name: string): Snapshot[] {
    const found: Snapshot[] = [];
    for (let next = name; next; next = found[found.length - 1].parent) found.push(this.get(next));
    return found;
  }

  path({ id }: Snapshot, part: "fs" | "work" | "empty" | "" = ""): string {
    return join(this.#folder, String(id), part);
  }

  /** Refuses what `create` would refuse. */
  checkNew(name: string, parent: string): void {
    if (!name) throw new RpcError(Status.INVALID_ARGUMENT, "a snapshot needs a name");
    if (this.#byName.has(name)) throw new RpcError(Status.ALREADY_EXISTS, `snapshot ${name} exists`);
    if (parent && this.get(parent).kind !== "committed") {
      throw new RpcError(Status.INVALID_ARGUMENT, `the parent ${parent} is not committed`);
    }
  }

  /** `makeFolders` runs before the snapshot is recorded, so that a crash leaves only litter for `sweep`. */
  create(fields: NewSnapshot, makeFolders?: (snapshot: Snapshot) => void): Snapshot {
    this.checkNew(fields.name, fields.parent);
    const now = wallClock();
    const snapshot = { ...fields, id: ++this.#lastId, created: now, updated: now };
    makeFolders?.(snapshot);
    return this.#put(snapshot);
  }

  commit(name: string, key: string, labels: Labels): void {
    const active = this.get(key);
    if (active.kind !== "active") throw new RpcError(Status.FAILED_PRECONDITION, `snapshot ${key} is not active`);
    this.checkNew(name, active.parent);
    const now = wallClock();
    this.#put({ ...active, name, kind: "committed", labels, created: now, updated: now });
    this.#byName.delete(key);
  }

  change(name: string, changes: Partial<Omit<Snapshot, "id" | "name" | "parent" | "kind">>): Snapshot {
    return this.#put({ ...this.get(name), ...changes });
  }

  /** Its files stay until `sweep`. */
  remove(name: string): void {
    const { id } = this.get(name);
    for (const { parent } of this.#byName.values()) {
      if (parent === name)
        throw new RpcError(Status.FAILED_PRECONDITION, `cannot remove snapshot ${name}, which has children`);
    }
    this.#journal.remove(id);
    this.#byName.delete(name);
  }

  /** Deletes the folders that belong to no snapshot. */
  sweep(): Promise<void> {
    return this.#queues.run("sweep", () => {
      const live = new Set(this.all().map(({ id }) => String(id)));
      const litter = readdirSync(this.#folder).filter((name) => !live.has(name));
      return removeTrees(litter.map((name) => join(this.#folder, name)));
    });
  }

  close(): void {
    this.#journal.close();
  }

  #put(snapshot: Snapshot): Snapshot {
    this.#journal.put(snapshot);
    this.#byName.set(snapshot.name, snapshot);
    return snapshot;
  }
}
