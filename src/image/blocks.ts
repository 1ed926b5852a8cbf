import { LazuliError } from "../errors.js";
import type { BlockSource } from "../format/rafs/view.js";
import { PAGE } from "../format/tree.js";
import { retiredBuffer } from "../native/memory.js";

const GENERATION = 1024;

/** The recently used blocks of a bootstrap, for `readTree`. */
export class Blocks {
  readonly #size: number;
  readonly #read: (offset: number, into: Buffer) => void;
  #young = new Map<number, Buffer>();
  #old = new Map<number, Buffer>();

  constructor(size: number, read: (offset: number, into: Buffer) => void) {
    this.#size = size;
    this.#read = read;
  }

  readonly source: BlockSource = (index) => this.#young.get(index) ?? this.#load(index);

  #load(index: number): Buffer {
    let block = this.#old.get(index);
    if (!block) {
      if (!(index >= 0 && (index + 1) * PAGE <= this.#size)) {
        throw new LazuliError("MALFORMED", `bootstrap: block ${index} lies past the end of the tree`);
      }
      block = Buffer.allocUnsafeSlow(PAGE);
      this.#read(index * PAGE, block);
    }
    if (this.#young.size === GENERATION) {
      [this.#old, this.#young] = [this.#young, new Map()];
      retiredBuffer(GENERATION * PAGE);
    }
    this.#young.set(index, block);
    return block;
  }

  clear(): void {
    this.#young.clear();
    this.#old.clear();
  }
}
