import { setImmediate as nextTurn } from "node:timers/promises";

/** The longest that background work holds up reads, which the same thread serves. */
export const SLICE_MS = 2;

/** For a long loop: `if (pace.isDue()) await pace.pause()`. */
export function pacer() {
  let deadline = performance.now() + SLICE_MS;
  return {
    isDue: () => performance.now() > deadline,
    async pause(): Promise<void> {
      await nextTurn();
      deadline = performance.now() + SLICE_MS;
    },
  };
}
