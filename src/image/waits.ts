// How long reads waited for the network, and where.
import { fromByteString } from "../format/tree.js";
import type { FileMap } from "./file-map.js";

const MAX_PLACES = 5000;
const MAX_FILES = 200;
const SLOWEST = 10;

export class Waits {
  count = 0;
  #waiting = 0;
  #since = 0;
  #endedMs = 0;
  /** A clock on which reads that wait together share the time. */
  #sharedMs = 0;
  readonly #places: { device: number; offset: number; ms: number }[] = [];
  #totals = new Map<string, number>();

  /** The time during which at least one read waited. */
  get totalMs(): number {
    return this.#endedMs + (this.#waiting > 0 ? performance.now() - this.#since : 0);
  }

  /** Changes the count of waiting reads, and returns the shared clock. */
  #advance(change: number): number {
    const now = performance.now();
    if (this.#waiting > 0) {
      this.#endedMs += now - this.#since;
      this.#sharedMs += (now - this.#since) / this.#waiting;
    }
    this.#since = now;
    this.#waiting += change;
    return this.#sharedMs;
  }

  /** Notes that a read at `offset` of `device` waits for `arrival`. */
  add(device: number, offset: number, arrival: Promise<unknown>): void {
    this.count++;
    const start = this.#advance(1);
    const end = () => {
      const ms = this.#advance(-1) - start;
      if (this.#places.length < MAX_PLACES) this.#places.push({ device, offset, ms });
    };
    arrival.then(end, end);
  }

  /** The files that were waited for longest. `files` is asked only if there are new waits to put a name to. */
  async slowest(files: () => Promise<FileMap | undefined>): Promise<{ path: string; waitedMs: number }[]> {
    const map = this.#places.some(({ device }) => device > 0) ? await files() : undefined;
    const paths = new Map<number, string>();
    const pathAt = (device: number, offset: number) => {
      const row = map?.at(device, offset);
      if (!map || !row) return "(file data)";
      if (!paths.has(row.nid)) paths.set(row.nid, fromByteString(map.pathOf(row)));
      return paths.get(row.nid) as string;
    };
    for (const { device, offset, ms } of this.#places.splice(0)) {
      const path = device === 0 ? "(metadata)" : pathAt(device, offset);
      this.#totals.set(path, (this.#totals.get(path) ?? 0) + ms);
    }
    const longest = [...this.#totals].sort((a, b) => b[1] - a[1]);
    this.#totals = new Map(longest.slice(0, MAX_FILES));
    return longest.slice(0, SLOWEST).map(([path, waitedMs]) => ({ path, waitedMs }));
  }
}
