// Chooses the access points of a gzip layer while it is inflated, and learns how much input each part of it needs.
import { WINDOW_SIZE } from "../native/zlib.js";
import type { OnBlock } from "./decompress.js";
import { ZRAN_FRAME_SIZE } from "./encode.js";
import { runJob } from "./pool.js";
import type { SparseWindow } from "./zran-window.js";

/** Points are as dense as keeps their windows to this share of the layer, which leaves room under 3% for the rest. */
const WINDOW_SHARE = 0.015;
/** The input between two points, at least and at most; and the output after which one is due in any case. */
const SPAN = { least: 64 * 1024, most: 384 * 1024, output: 2 * 1024 * 1024 };
/** Enough input for a frame of output, even if it is stored raw. */
const AHEAD = ZRAN_FRAME_SIZE + 4096;
const WINDOWS_IN_FLIGHT = 16;

/** The start of a deflate block. */
export interface AccessPoint {
  /** The first whole byte. The block starts with `bits` high bits of `byte`, the one before it. */
  inOffset: number;
  bits: number;
  byte: number;
  outOffset: number;
  window: SparseWindow;
}

/** The first input byte that inflating from `point` needs. */
export const firstByte = (point: Omit<AccessPoint, "window">) => point.inOffset - (point.bits > 0 ? 1 : 0);

/** The count of leading items that pass `test`, which no item passes after one that fails. */
function countWhile(length: number, test: (index: number) => boolean): number {
  let low = 0;
  for (let high = length; low < high; ) {
    const middle = (low + high) >>> 1;
    if (test(middle)) low = middle + 1;
    else high = middle;
  }
  return low;
}

export class AccessPoints {
  readonly #points: AccessPoint[] = [];
  readonly #pending: { point: Omit<AccessPoint, "window">; window: Promise<SparseWindow> }[] = [];
  readonly #blocks = { inOffset: [] as number[], outOffset: [] as number[] };
  #last = { inOffset: Number.NEGATIVE_INFINITY, outOffset: 0 };
  #layerSize = 0;
  /** A running mean. It always lags by `WINDOWS_IN_FLIGHT`, so timing cannot change which points are chosen. */
  #windowBytes = 2048;

  readonly onBlock: OnBlock = async (inflater, input, bits, outOffset) => {
    const inOffset = input.offset;
    // Blocks may be a few bits long. Only those that are far enough apart are worth remembering.
    if (!(inOffset - (this.#blocks.inOffset.at(-1) as number) < 1024)) {
      this.#blocks.inOffset.push(inOffset);
      this.#blocks.outOffset.push(outOffset);
    }
    const span = Math.min(SPAN.most, Math.max(SPAN.least, this.#windowBytes / WINDOW_SHARE));
    if (inOffset - this.#last.inOffset < span && outOffset - this.#last.outOffset < SPAN.output) return;
    const point = { inOffset, bits, byte: bits > 0 ? input.previousByte : 0, outOffset };
    this.#last = point;
    const following = (await input.fill(AHEAD)).subarray(0, AHEAD);
    const ahead = new Uint8Array(inOffset - firstByte(point) + following.length);
    ahead[0] = point.byte;
    ahead.set(following, inOffset - firstByte(point));
    const room = new ArrayBuffer(WINDOW_SIZE);
    const { length } = inflater.window(Buffer.from(room));
    const window = length < WINDOW_SIZE ? room.slice(0, length) : room;
    this.#pending.push({ point, window: runJob("sparseWindow", { window, ahead: ahead.buffer, bits }) });
    await this.#collect(WINDOWS_IN_FLIGHT);
  };

  /** Call this when the layer has been read, before the methods below. */
  async finish(layerSize: number): Promise<void> {
    this.#layerSize = layerSize;
    await this.#collect(0);
  }

  get all(): readonly AccessPoint[] {
    return this.#points;
  }

  /** The last point from which the output at `outOffset` can be reached. */
  before(outOffset: number): AccessPoint {
    return this.#points[countWhile(this.#points.length, (i) => this.#points[i].outOffset <= outOffset) - 1];
  }

  /** An input offset by which a block after `outOffset` has begun, even if a member's trailer and header come first. */
  blockAfter(outOffset: number): number {
    const blocks = this.#blocks;
    const index = countWhile(blocks.outOffset.length, (i) => blocks.outOffset[i] <= outOffset);
    return blocks.inOffset[index] ?? this.#layerSize;
  }

  /** The least input offset known to be enough for the output up to `outOffset`. */
  inputFor(outOffset: number): number {
    const point = this.before(outOffset - 1);
    const { marks } = point.window;
    const mark = 2 * countWhile(marks.length / 2, (i) => point.outOffset + marks[2 * i] < outOffset);
    return Math.min(this.blockAfter(outOffset - 1), firstByte(point) + (marks[mark + 1] ?? Number.POSITIVE_INFINITY));
  }

  async #collect(leave: number): Promise<void> {
    for (const { point, window } of this.#pending.splice(0, this.#pending.length - leave)) {
      const found = await window;
      this.#points.push({ ...point, window: found });
      this.#windowBytes += (found.frame.length - this.#windowBytes) / 8;
    }
  }
}
