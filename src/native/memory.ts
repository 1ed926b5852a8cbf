import { once, self } from "./library.js";

const memcpy = once(() => self().func("void memcpy(void *, const void *, size_t)"));

/** Copies `from` to the start of `to` and returns the count. V8 itself copies into shared memory a byte at a time. */
export function copyShared(from: Uint8Array, to: Uint8Array): number {
  const count = Math.min(from.length, to.length);
  memcpy()(to, from, count);
  return count;
}

type Collect = (options?: object) => void;

const collector = once(() => {
  if (globalThis.gc) return globalThis.gc as Collect;
  const { setFlagsFromString } = process.getBuiltinModule("v8");
  setFlagsFromString("--expose-gc");
  const gc: Collect = process.getBuiltinModule("vm").runInNewContext("gc");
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

/** Only very large images drop so much. A server's heap is small, so collecting all of it takes milliseconds. */
const RETIRED_BYTES = 24 * 1024 * 1024;
let retired = 0;

/** The same for buffers that have lived for a while, which only a full collection frees. */
export function retiredBuffer(size: number): void {
  retired += size;
  if (retired < RETIRED_BYTES) return;
  retired = 0;
  collector()();
}

/** Keeps V8's young generation at its present size, which saves up to 45 MB and costs more minor collections. */
export function keepHeapSmall(): void {
  process.getBuiltinModule("v8").setFlagsFromString("--semi-space-growth-factor=1");
}

const mallocTrim = once(() => self().func("int malloc_trim(size_t)"));
const IDLE_CHECK_MS = 5000;
const BUSY_MS = 25;

/** Each time that this process falls idle, gives back to the kernel what its work left in V8's heap and in malloc's. */
export function trimWhenIdle(): void {
  let since = performance.eventLoopUtilization();
  let hasWorked = false;
  const check = () => {
    if (performance.eventLoopUtilization(since).active > BUSY_MS) hasWorked = true;
    else if (hasWorked) {
      hasWorked = false;
      // The second collection waits for the buffers of the first to be freed.
      collector()();
      collector()();
      try {
        mallocTrim()(0);
      } catch {
        // Only glibc has it, and needs it.
      }
    }
    since = performance.eventLoopUtilization();
  };
  setInterval(check, IDLE_CHECK_MS).unref();
}
