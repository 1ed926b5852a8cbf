import { once, self } from "./library.js";

const OPERATIONS = { shared: 1, exclusive: 2, "exclusive-if-free": 2 | 4, unlock: 8 };

const flock = once(() => self().func("int flock(int, int)"));

/** Takes or drops an advisory lock, which ends with the process at the latest. Returns whether it did. */
export function lock(fd: number, operation: keyof typeof OPERATIONS): boolean {
  return flock()(fd, OPERATIONS[operation]) === 0;
}
