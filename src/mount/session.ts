// The /dev/fuse transport: takes requests from the kernel, and writes a handler's answers back.
import { closeSync } from "node:fs";
import { availableParallelism, constants } from "node:os";
import { tryRead, tryWrite, watch } from "../native/syscalls.js";
import { Journal } from "./journal.js";
import type { FuseHandler, Reply } from "./types.js";

/** All that a server needs to serve a mount, or to go on where another stopped. */
export interface Session {
  /** An open /dev/fuse that is mounted. */
  readonly fuse: number;
  readonly journal: number;
}

export function closeSession({ fuse, journal }: Session): void {
  closeSync(fuse);
  closeSync(journal);
}

const { EAGAIN, EINTR, ENOENT } = constants.errno;

/** The longest that the event loop, which also takes network data, goes without a turn. */
const TURN_MS = 1;
/** A program's next request tends to follow its last within this time. Waiting awake for it saves a wake-up. */
const SPIN_MS = availableParallelism() > 1 ? 0.04 : 0;

/**
 * Spinning only delays a program that thinks between its requests, or that waits for this very core. So it is done
 * while it mostly pays, and otherwise tried once in so many requests.
 */
const MAX_CREDIT = 8;
const RETRY_SPIN = 16;
let credit = MAX_CREDIT;

function spinMs(): number {
  if (credit > 0) return SPIN_MS;
  if (--credit > -RETRY_SPIN) return 0;
  credit = 1;
  return SPIN_MS;
}

/**
 * Serves `session`, beginning with what its journal holds, until the kernel ends it or the returned function is called.
 * In the first case it calls `onEnd`. The descriptors stay the caller's.
 */
export function serveSession({ fuse, journal: file }: Session, handler: FuseHandler, onEnd: () => void): () => void {
  const journal = new Journal(file);
  const { inbox } = journal;
  /** Views of the inbox by length, so that a hit allocates nothing. */
  const requests: Buffer[] = [];
  let ended = false;

  /** Failures need no handling: the request was answered before or given up, or the next read finds the mount gone. */
  const send: Reply = (buffers) => {
    if (!ended && buffers.length > 0) tryWrite(fuse, buffers.length === 1 ? buffers[0] : Buffer.concat(buffers));
  };

  /** Answers a request, and frees its slot if it came to have one. */
  function newAnswerer(slot?: number) {
    const answerer = {
      slot,
      reply(buffers: Buffer[]) {
        send(buffers);
        if (ended || answerer.slot === undefined) return;
        const wasFull = journal.full;
        journal.release(answerer.slot);
        if (wasFull) watching.want({ readable: true });
      },
    };
    return answerer;
  }

  let next = newAnswerer();

  /** Returns whether the request was a hit. */
  function serveInbox(length: number): boolean {
    requests[length] ??= inbox.subarray(0, length);
    const hit = handler.handle(requests[length], next.reply);
    if (!hit) {
      next.slot = journal.park();
      next = newAnswerer();
    }
    journal.clearInbox();
    return hit;
  }

  function drain(): void {
    let now = performance.now();
    const turnEnd = now + TURN_MS;
    for (let spinEnd = 0, spun = false; now < turnEnd; now = performance.now()) {
      if (journal.full) {
        watching.want({});
        return;
      }
      const length = tryRead(fuse, inbox);
      if (length > 0) {
        if (spun) credit = Math.min(credit + 1, MAX_CREDIT);
        spun = false;
        // After a miss, the event loop has a request to send.
        const spin = serveInbox(length) ? spinMs() : 0;
        spinEnd = spin && performance.now() + spin;
      } else if (length === -EAGAIN) {
        spun = now < spinEnd;
        if (spun) continue;
        if (spinEnd > 0) credit--;
        return;
      } else if (length !== -EINTR && length !== -ENOENT) {
        stop();
        onEnd();
        return;
      }
    }
  }

  function stop(): void {
    if (ended) return;
    ended = true;
    watching.close();
    journal.close();
  }

  const watching = watch(fuse, drain);
  for (const { slot, request } of journal.recover()) handler.handle(request, newAnswerer(slot).reply);
  // A full journal has the inbox's request in its last slot.
  if (journal.received > 0 && !journal.full) serveInbox(journal.received);
  return stop;
}
