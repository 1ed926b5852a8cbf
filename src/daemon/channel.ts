// Messages with descriptors, over a Unix socket between our own processes.
import { closeSync } from "node:fs";
import { receive, send } from "../native/sockets.js";
import { duplicate, type Watch, watch } from "../native/syscalls.js";
import { encodeFrame, FrameHeader } from "./frames.js";

export interface Listener<In> {
  /** The listener owns `fds`. */
  message(message: In, fds: number[]): void;
  /** The other side is gone. */
  closed(): void;
}

const scratch = Buffer.allocUnsafeSlow(65536);

export class Channel<In, Out> {
  readonly #fd: number;
  readonly #listener: Listener<In>;
  readonly #watch: Watch;
  readonly #unsent: { bytes: Buffer; fds: number[] }[] = [];
  readonly #fds: number[] = [];
  #received = Buffer.alloc(0);
  #open = true;

  /** It owns `fd`. */
  constructor(fd: number, listener: Listener<In>) {
    this.#fd = fd;
    this.#listener = listener;
    this.#watch = watch(fd, () => {
      this.#flush();
      this.poll();
    });
  }

  /** Never waits. `fds` stay the caller's, who may close them at once. */
  send(message: Out, fds: readonly number[] = []): void {
    if (!this.#open) return;
    this.#unsent.push({ bytes: encodeFrame(message, fds.length), fds: fds.map(duplicate) });
    this.#flush();
  }

  /** Delivers what has arrived, without waiting for the event loop to notice it. */
  poll(): void {
    while (this.#open) {
      let got: ReturnType<typeof receive> = { length: 0, fds: [] };
      try {
        got = receive(this.#fd, scratch);
      } catch {
        // A reset is an end like any other.
      }
      if (!got) return;
      if (got.length === 0) {
        this.close();
        this.#listener.closed();
        return;
      }
      this.#fds.push(...got.fds);
      this.#received = Buffer.concat([this.#received, scratch.subarray(0, got.length)]);
      this.#deliver();
    }
  }

  close(): void {
    if (!this.#open) return;
    this.#open = false;
    this.#watch.close();
    for (const fd of [this.#fd, ...this.#fds, ...this.#unsent.splice(0).flatMap(({ fds }) => fds)]) closeSync(fd);
  }

  #deliver(): void {
    while (this.#open && this.#received.length >= FrameHeader.size) {
      const { length, fds } = FrameHeader.read(this.#received);
      const end = FrameHeader.size + length;
      if (this.#received.length < end) return;
      const json = this.#received.toString("utf8", FrameHeader.size, end);
      this.#received = this.#received.subarray(end);
      this.#listener.message(JSON.parse(json), this.#fds.splice(0, fds));
    }
  }

  #flush(): void {
    if (this.#unsent.length === 0) return;
    for (let [first] = this.#unsent; first; [first] = this.#unsent) {
      let count = 0;
      try {
        count = send(this.#fd, first.bytes, first.fds);
      } catch {
        // Either the peer is gone, which `poll` finds, or too many descriptors are in flight for now.
      }
      if (count === 0) break;
      for (const fd of first.fds.splice(0)) closeSync(fd);
      first.bytes = first.bytes.subarray(count);
      if (first.bytes.length === 0) this.#unsent.shift();
    }
    this.#watch.want({ readable: true, writable: this.#unsent.length > 0 });
  }
}
