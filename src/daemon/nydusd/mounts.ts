// The images that one daemon serves, by the path that the API knows them under.
import { createHash } from "node:crypto";
import { existsSync, readFileSync, renameSync, statSync, writeFileSync } from "node:fs";
import { join, posix } from "node:path";
import { describeError, LazuliError } from "../../errors.js";
import type { Log } from "../../log.js";
import type { AccessOptions } from "../../oci/types.js";
import type { BootstrapSpec } from "./config.js";
import type { Share, Transport } from "./transport.js";

/** What a later daemon needs to know of a mount that it takes over. */
interface Facts {
  /** Equal for the same bootstrap file over the same store of blobs. */
  identity: string;
  mountedAt: number;
}

export interface Mount extends Facts {
  readonly path: string;
  readonly share: Share;
  spec: BootstrapSpec;
}

/** `/a/b` for any spelling of it. */
export function mountPath(text: string): string {
  if (!text.startsWith("/") || text.includes("\0") || text.split("/").includes("..")) {
    throw new LazuliError("USAGE", `the mount point "${text}" must start with "/" and hold no ".."`);
  }
  return posix.resolve(text);
}

function identityOf({ origin: { bootstrap, backend } }: BootstrapSpec): string {
  const file = statSync(bootstrap, { bigint: true, throwIfNoEntry: false });
  if (!file?.isFile()) throw new LazuliError("NOT_FOUND", `there is no bootstrap file ${bootstrap}`);
  const store = JSON.stringify({ ...backend, access: undefined });
  return createHash("sha256").update(`${file.dev} ${file.ino} ${file.size} ${file.mtimeNs} ${store}`).digest("hex");
}

function isWithin(inner: string, outer: string): boolean {
  return inner !== outer && (outer === "/" || inner.startsWith(`${outer}/`));
}

export class Mounts {
  readonly #mounts = new Map<string, Mount>();
  /** Paths that are being mounted or unmounted. Other paths need not wait for them. */
  readonly #changing = new Set<string>();
  readonly #transport: Transport;
  readonly #log: Log;
  readonly #onLost: (path: string) => void;
  readonly #factsFile: string | undefined;
  #closed = false;

  /** `onLost` is told of a mount that someone else has unmounted. */
  constructor(transport: Transport, log: Log, onLost: (path: string) => void) {
    this.#transport = transport;
    this.#log = log;
    this.#onLost = onLost;
    const file = transport.stateDir && join(transport.stateDir, "mounts.json");
    this.#factsFile = file;
    const facts: Record<string, Facts> = file && existsSync(file) ? JSON.parse(readFileSync(file, "utf8")) : {};
    for (const [path, share] of transport.inherited) {
      const { identity, mountedAt } = facts[path] ?? { identity: "", mountedAt: Date.now() };
      this.#add({ path, share, spec: share.pinned as BootstrapSpec, identity, mountedAt });
      log("info", "took a mount over", { path });
    }
  }

  get all(): Mount[] {
    return [...this.#mounts.values()];
  }

  /** Without a path, the only mount. */
  get(path: string | undefined): Mount {
    if (path === undefined && this.#mounts.size > 1) throw new LazuliError("USAGE", "say which mount, with ?id=/PATH");
    const mount = path === undefined ? this.all[0] : this.#mounts.get(mountPath(path));
    if (!mount) throw new LazuliError("NOT_FOUND", `nothing is mounted${path ? ` at ${path}` : ""}`);
    return mount;
  }

  /** If that very image is at `path` already, it stays and only takes the new credentials. */
  mount(path: string, spec: BootstrapSpec, { replace }: { replace: boolean }): Promise<void> {
    return this.#change(path, async () => {
      const identity = identityOf(spec);
      const old = this.#mounts.get(path);
      const { backend } = spec.origin;
      if (old?.identity === identity) return "access" in backend ? this.setAccess(old, backend.access) : undefined;
      if (old && !replace) throw new LazuliError("BUSY", `another image is mounted at ${path}`);
      const share = await this.#transport.share(spec, path, async () => {
        if (this.#closed) throw new LazuliError("UNAVAILABLE", "the daemon is stopping");
        if (old) await this.#remove(old);
      });
      this.#add({ path, share, spec, identity, mountedAt: Date.now() });
      this.#save();
      this.#log("info", "mounted", { path, bootstrap: spec.origin.bootstrap });
    });
  }

  unmount(path: string): Promise<void> {
    return this.#change(path, async () => {
      await this.#remove(this.get(path));
      this.#log("info", "unmounted", { path });
    });
  }

  async setAccess(mount: Mount, access: AccessOptions): Promise<void> {
    await mount.share.setAccess(access);
    Object.assign(mount.spec.origin.backend, { access });
  }

  /** Leaves everything mounted for the next daemon, if the transport can. */
  async detach(): Promise<void> {
    if (!this.#transport.detach) return this.close();
    this.#closed = true;
    this.#mounts.clear();
    await this.#transport.detach();
  }

  async close(): Promise<void> {
    this.#closed = true;
    const failed = (error: unknown) => this.#log("error", "could not unmount", { cause: describeError(error) });
    await Promise.all(this.all.map((mount) => this.#remove(mount).catch(failed)));
    await this.#transport.close();
  }

  async #change(path: string, job: () => Promise<void>): Promise<void> {
    if (this.#changing.has(path)) throw new LazuliError("BUSY", `${path} is being mounted or unmounted`);
    for (const other of [...this.#mounts.keys(), ...this.#changing]) {
      if (isWithin(path, other) || isWithin(other, path)) {
        throw new LazuliError("BUSY", `${path} and the mount at ${other} would lie one inside the other`);
      }
    }
    this.#changing.add(path);
    await job().finally(() => this.#changing.delete(path));
  }

  #add(mount: Mount): void {
    this.#mounts.set(mount.path, mount);
    mount.share.ended?.then(() => {
      if (this.#mounts.get(mount.path) !== mount) return;
      this.#mounts.delete(mount.path);
      this.#onLost(mount.path);
    });
  }

  async #remove({ path, share }: Mount): Promise<void> {
    this.#mounts.delete(path);
    await share.close();
  }

  #save(): void {
    if (!this.#factsFile) return;
    const facts = this.all.map(({ path, identity, mountedAt }) => [path, { identity, mountedAt }]);
    writeFileSync(`${this.#factsFile}.new`, JSON.stringify(Object.fromEntries(facts)), { mode: 0o600 });
    renameSync(`${this.#factsFile}.new`, this.#factsFile);
  }
}
