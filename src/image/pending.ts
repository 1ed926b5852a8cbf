/**
 * Thrown by a synchronous read whose bytes have not arrived. They are on their way: wait for `ready` and call again.
 * Hits therefore cost no promise, and a miss holds up nothing else. It is no `Error`, as it needs no stack.
 */
export class Pending {
  readonly ready: Promise<unknown>;

  constructor(ready: Promise<unknown>) {
    this.ready = ready;
    // Background work may drop it, and a rejection that nobody handles would end the server.
    ready.catch(() => {});
  }
}

/** Calls `read` until it no longer throws `Pending`. */
export async function settle<T>(read: () => T): Promise<T> {
  for (;;) {
    try {
      return read();
    } catch (thrown) {
      if (!(thrown instanceof Pending)) throw thrown;
      await thrown.ready;
    }
  }
}
