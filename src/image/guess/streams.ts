// Readers that go in order, through one file or through the tree: the more they have read, the further ahead we fetch.
import { RANK } from "../fetch/rank.js";
import type { FileMap } from "../file-map.js";
import type { GuessParts } from "./guesser.js";

const KiB = 1024;
const MiB = 1024 * KiB;
const MAX_STREAMS = 16;
/** A read this near to where the last one ended continues it. */
const SLACK = 64 * KiB;
/** A stream is believed after this much, and is a heavy reader after that much. */
const BELIEVED = 384 * KiB;
const HEAVY = 6 * MiB;
/** Past the end of a file, it is followed only if it has gone through this many. */
const FILES = 24;
const MAX_AHEAD = 512 * MiB;
/** What can wait in memory while the cache is full. */
const UNCACHED_AHEAD = 16 * MiB;
/** A stream that this many first uses have passed by is over. */
const PATIENCE = 64;

interface Stream {
  /** Positions, as in `FileMap`. */
  end: number;
  wishedUpTo: number;
  bytes: number;
  files: number;
  nid: number;
  lastUse: number;
}

export class Streams {
  readonly #parts: GuessParts;
  readonly #files: FileMap;
  /** Latest first. */
  #streams: Stream[] = [];
  #uses = 0;

  constructor(parts: GuessParts, files: FileMap) {
    this.#files = files;
    this.#parts = parts;
  }

  /** Notes a read of the file `nid`, which ends at `fileEnd`. Returns whether it is part of a long stream. */
  note(position: number, length: number, nid: number, fileEnd: number): boolean {
    const continues = (stream: Stream) => {
      // What is cached or shared with an earlier file leaves gaps, and those grow with the stream.
      const slack = SLACK + (stream.files >= FILES || stream.bytes >= HEAVY ? stream.bytes : 0);
      return position >= stream.end - length - slack && position <= stream.end + slack;
    };
    const stream = this.#streams.find(continues) ?? { end: 0, wishedUpTo: 0, bytes: 0, files: 0, nid: -1, lastUse: 0 };
    this.#streams = [stream, ...this.#streams.filter((other) => other !== stream).slice(0, MAX_STREAMS - 1)];
    stream.bytes += Math.min(length, Math.max(0, position + length - stream.end));
    stream.end = Math.max(stream.end, position + length);
    stream.files += stream.nid === nid ? 0 : 1;
    stream.nid = nid;
    stream.lastUse = ++this.#uses;
    const walking = stream.files >= FILES;
    if (stream.bytes < BELIEVED && !walking) return false;
    this.#readAhead(stream, walking ? Infinity : fileEnd);
    return walking || stream.bytes >= HEAVY;
  }

  #readAhead(stream: Stream, limit: number): void {
    const { scheduler, cache } = this.#parts;
    const heavy = stream.bytes >= HEAVY;
    const reach = () => (cache.space.full ? UNCACHED_AHEAD : MAX_AHEAD);
    const ahead = Math.min(reach(), stream.bytes * (heavy ? 8 : stream.files >= FILES ? 4 : 1));
    const [from, to] = [Math.max(stream.end, stream.wishedUpTo), Math.min(limit, stream.end + ahead)];
    if (to <= from || (to < limit && to - from < ahead / 4)) return;
    stream.wishedUpTo = to;
    const stop = () => this.#uses - stream.lastUse > PATIENCE || to - stream.end > reach();
    const wish = { ranges: this.#files.span(from, to), rank: RANK.readahead, stop };
    scheduler.wish(heavy ? { ...wish, kind: "bulk" } : wish).then((whole) => {
      if (!whole) stream.wishedUpTo = Math.min(stream.wishedUpTo, from);
    });
  }
}
