// Whole blobs as streams.
import { createHash } from "node:crypto";
import { digestMismatch } from "./manifest.js";
import type { Descriptor } from "./types.js";

/** How far a download may run ahead of its reader. */
const READ_AHEAD_BYTES = 2 * 1024 * 1024;

/** Passes `content` on, and fails at its end unless it has the digest of `blob`. */
export async function* verified(content: AsyncIterable<Buffer>, blob: Descriptor, place: string) {
  const [algorithm] = blob.digest.split(":");
  const hash = createHash(algorithm);
  for await (const bytes of content) {
    hash.update(bytes);
    yield bytes;
  }
  const actual = `${algorithm}:${hash.digest("hex")}`;
  if (actual !== blob.digest) throw digestMismatch(`a blob of ${place}`, blob.digest, actual);
}

/** Turns a producer that pushes into an iteration. `push` returns a promise when the producer should wait for it. */
export async function* pulled(
  produce: (push: (bytes: Buffer) => Promise<void> | undefined, signal: AbortSignal) => Promise<void>,
  signal?: AbortSignal,
): AsyncGenerator<Buffer> {
  const stop = new AbortController();
  const queue: Buffer[] = [];
  let queued = 0;
  let ended = false;
  let wakeReader = () => {};
  let room: { promise: Promise<void>; resolve(): void } | undefined;
  const push = (bytes: Buffer) => {
    queue.push(bytes);
    queued += bytes.length;
    wakeReader();
    if (queued < READ_AHEAD_BYTES) return undefined;
    room ??= deferred();
    return room.promise;
  };
  const end = () => {
    ended = true;
    wakeReader();
  };
  const produced = produce(push, signal ? AbortSignal.any([signal, stop.signal]) : stop.signal);
  produced.then(end, end);
  try {
    for (let bytes = queue.shift(); bytes || !ended; bytes = queue.shift()) {
      if (!bytes) {
        await new Promise<void>((resolve) => {
          wakeReader = resolve;
        });
        continue;
      }
      queued -= bytes.length;
      if (room && queued < READ_AHEAD_BYTES / 2) {
        room.resolve();
        room = undefined;
      }
      yield bytes;
    }
    await produced;
  } finally {
    stop.abort();
  }
}

export function deferred(): { promise: Promise<void>; resolve(): void } {
  let resolve = () => {};
  const promise = new Promise<void>((done) => {
    resolve = done;
  });
  return { promise, resolve };
}

/** `work` on each item, a few at a time. After a failure it starts no more. */
export async function mapConcurrently<Item, Result>(items: Item[], work: (item: Item) => Promise<Result>, width = 4) {
  const results: Result[] = [];
  let next = 0;
  const worker = async () => {
    try {
      for (let at = next++; at < items.length; at = next++) results[at] = await work(items[at]);
    } finally {
      next = items.length;
    }
  };
  await Promise.all(Array.from({ length: width }, worker));
  return results;
}
