// The whole tree, fetched and walked in the background: its validation, and the map of its files.
import { setTimeout as sleep } from "node:timers/promises";
import { describeError, hasCode, LazuliError } from "../errors.js";
import { readTree } from "../format/rafs/reader.js";
import type { TreeView } from "../format/rafs/view.js";
import { PAGE } from "../format/tree.js";
import { Blocks } from "./blocks.js";
import type { Device } from "./device.js";
import { RANK } from "./fetch/rank.js";
import type { Scheduler } from "./fetch/scheduler.js";
import { FileMap } from "./file-map.js";
import type { ImageParts } from "./image.js";
import { Pending, settle } from "./pending.js";

/** The record that spares later mounts the validation. Pages of a pack stand in for the tree's, so they need their own. */
const verdictOf = ({ pack }: ImageParts) => (pack?.size ? "valid-with-pack" : "valid");

/** Calls `attempt` until it succeeds, less and less often. Rejects when `signal` is aborted. */
export async function persist(signal: AbortSignal, attempt: () => Promise<boolean>): Promise<void> {
  for (let pause = 500; !(await attempt()); pause = Math.min(2 * pause, 30_000)) {
    await sleep(pause * (0.5 + Math.random()), undefined, { signal, ref: false });
  }
}

export interface Surveyed {
  /** A view whose reads do not count as the program's. */
  tree: TreeView;
  files: FileMap;
}

export class Survey {
  /** What is wrong with the tree. From then on the image fails every read. */
  defect: LazuliError | undefined;
  /** The result of `run`, until `rest`. */
  result: Surveyed | undefined;
  validated: boolean;
  readonly #parts: ImageParts & { devices: Device[]; scheduler: Scheduler };
  readonly #blocks: Blocks;
  #running: Promise<Surveyed> | undefined;
  /** The pack lists a page of the tree that it could not give. It may give that to a later mount. */
  #uncompared = false;

  constructor(parts: ImageParts & { devices: Device[]; scheduler: Scheduler }) {
    this.#parts = parts;
    this.validated = parts.layout.translated || parts.entry.read(verdictOf(parts)) !== undefined;
    this.#blocks = new Blocks(parts.layout.treeSize, (offset, into) => this.#readBlock(offset, into));
  }

  /** Whether the whole tree seems to be in the cache. */
  get atHand(): boolean {
    return this.#parts.devices[0].seemsLocal(0, this.#parts.layout.treeSize);
  }

  /** What was served from the pack has to be what is validated here. */
  #readBlock(offset: number, into: Buffer): void {
    const { devices, pack } = this.#parts;
    devices[0].read(offset, into);
    if (this.validated || !pack?.lists(0, offset / PAGE)) return;
    const packed = Buffer.allocUnsafe(PAGE);
    if (!pack.read(0, offset, packed)) this.#uncompared = true;
    else if (!packed.equals(into)) {
      throw new LazuliError("MALFORMED", `the start-up pack and the bootstrap differ at byte ${offset}`);
    }
  }

  /** The tree once all of it is at hand, not yet validated; or nothing if it could not be fetched. */
  async fetchTree(): Promise<TreeView | undefined> {
    const { layout, scheduler } = this.#parts;
    const ranges = [{ device: 0, offset: 0, length: layout.treeSize }];
    const fetched = await scheduler.wish({ ranges, rank: RANK.tree, kind: "tree" });
    return fetched ? settle(() => readTree(this.#blocks.source)) : undefined;
  }

  /** Waits out any trouble with the registry. Rejects for a defect, or when the image is closed. */
  run(): Promise<Surveyed> {
    this.#running ??= this.#run();
    return this.#running;
  }

  async #run(): Promise<Surveyed> {
    const { layout, remote, pack, entry, log, name } = this.#parts;
    const sizes = layout.origins.map(({ size }) => size);
    const attempt = async () => {
      try {
        const tree = await this.fetchTree();
        if (!tree) return false;
        if (!this.validated) await pack?.ended;
        this.result = { tree, files: await FileMap.build(tree, sizes, remote.signal) };
        return true;
      } catch (thrown) {
        if (hasCode(thrown, "MALFORMED", "LIMIT", "UNSUPPORTED")) throw thrown;
        // The cache had lost a part of the tree.
        if (thrown instanceof Pending) await this.#refetchTree();
        return false;
      }
    };
    try {
      await persist(remote.signal, attempt);
    } catch (error) {
      if (error instanceof LazuliError) {
        this.defect = error;
        log("error", "the image's metadata is not valid", { image: name, cause: describeError(error) });
      }
      throw error;
    }
    if (!this.validated && !this.#uncompared) entry.write(verdictOf(this.#parts), Buffer.alloc(0));
    this.validated = true;
    return this.result as Surveyed;
  }

  /** Checks each part of the tree, so that the next wish for it knows all that is missing. */
  async #refetchTree(): Promise<void> {
    const { devices, layout } = this.#parts;
    await devices[0].verify([{ offset: 0, length: layout.treeSize }], { exhaustive: true });
  }

  rest(): void {
    if (!this.result) return;
    this.result = this.#running = undefined;
    this.#blocks.clear();
  }
}
