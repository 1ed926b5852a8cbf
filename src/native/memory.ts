import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";
import { once, self } from "./library.js";

const memcpy = once(() => self().func("void memcpy(void *, const void *, size_t)"));

/** Copies `from` to the start of `to` and returns the count. V8 itself copies into shared memory a byte at a time. */
export function copyShared(from: Uint8Array, to: Uint8Array): number {
  const count = Math.min(from.length, to.length);
  memcpy()(to, from, count);
  return count;
}

const collector = once(() => {
  if (globalThis.gc) return globalThis.gc as (options: object) => void;
  setFlagsFromString("--expose-gc");
  const gc: (options: object) => void = runInNewContext("gc");
  setFlagsFromString("--no-expose-gc");
  return gc;
});

/** Well under the 64 MiB of new buffers at which V8 collects the whole heap; a download makes two for each byte. */
const DROPPED_BYTES = 8 * 1024 * 1024;
let dropped = 0;

/**
 * Says that a short-lived buffer of `size` bytes is done with. Freeing such buffers by a minor collection now and then
 * spares the full ones that they would cause, which cost a tenth of a conversion and more with each file in the tree.
 */
export function droppedBuffer(size: number): void {
  dropped += size;
  if (dropped < DROPPED_BYTES) return;
  dropped = 0;
  collector()({ type: "minor" });
}
