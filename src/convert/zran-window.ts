// Finds which bytes of the window before an access point the data after it refers to. It runs on worker threads.
import { once } from "../native/library.js";
import { Inflater, WINDOW_SIZE } from "../native/zlib.js";
import { zstdCompress } from "../native/zstd.js";
import { ZRAN_FRAME_SIZE } from "./encode.js";

const WINDOW_LEVEL = 3;
const MARK_STEP = 8192;

export interface WindowJob {
  /** The output before the point. */
  window: ArrayBuffer;
  /** Input from the byte that holds the point's first bit. */
  ahead: ArrayBuffer;
  bits: number;
}

export interface SparseWindow {
  /** A zstd frame of the window from its first needed byte on, with all that are not needed zeroed; or nothing. */
  frame: Uint8Array;
  size: number;
  /** Pairs of counts, from the point on: so much output needs no more than so much of `ahead`. */
  marks: number[];
}

/**
 * Two stand-in windows that differ in every byte and together spell each byte's position. Where inflating with them
 * gives two different bytes, that byte came from the window, and the pair says from where.
 */
const tools = once(() => ({
  low: Buffer.alloc(WINDOW_SIZE).map((_, at) => at & 0xff) as Buffer,
  high: Buffer.alloc(WINDOW_SIZE).map((_, at) => (at >> 8) | (~at & 0x80)) as Buffer,
  inflater: new Inflater(),
  outputs: [Buffer.alloc(Math.max(ZRAN_FRAME_SIZE, WINDOW_SIZE)), Buffer.alloc(WINDOW_SIZE)],
}));

/** Inflates until `output` is full, `ahead` runs out or the member ends. */
function probe(ahead: Buffer, bits: number, window: Buffer, output: Buffer, step: number) {
  const { inflater } = tools();
  const marks: number[] = [];
  let read = inflater.startBlock({ bits, window }, ahead[0]);
  for (let size = 0; ; ) {
    const { consumed, produced, ended } = inflater.step(ahead.subarray(read), output.subarray(size, size + step));
    read += consumed;
    size += produced;
    marks.push(size, read);
    if (ended || produced < step || size === output.length) return { size, ended, marks };
  }
}

export function sparseWindow(job: WindowJob): SparseWindow {
  const { low, high, outputs } = tools();
  const [window, ahead] = [Buffer.from(job.window), Buffer.from(job.ahead)];
  const [lows, highs] = outputs;
  // The first pass goes on for as far as the unit before this point may reach past it, to learn where that one ends.
  const { marks } = probe(ahead, job.bits, low, lows, MARK_STEP);
  const { size, ended } = probe(ahead, job.bits, high, highs, WINDOW_SIZE);
  let needed = window;
  if (ended || size === WINDOW_SIZE) {
    const sparse = Buffer.alloc(window.length);
    const missing = WINDOW_SIZE - window.length;
    let first = window.length;
    for (let i = 0; i < size; i++) {
      if (lows[i] === highs[i]) continue;
      const at = (((highs[i] & 0x7f) << 8) | lows[i]) - missing;
      sparse[at] = window[at];
      if (at < first) first = at;
    }
    needed = sparse.subarray(Math.max(0, first));
  }
  const frame = needed.length > 0 ? zstdCompress(needed, WINDOW_LEVEL) : [];
  return { frame: new Uint8Array(frame), size: needed.length, marks };
}
