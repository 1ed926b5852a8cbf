// Keeps the link busy with what a program without a recording will probably read, judging only by the image's own
// structure and by what has been read so far.
import type { DeviceRange } from "../../format/rafs/view.js";
import type { ImageConfig } from "../../oci/types.js";
import type { Cache } from "../cache/cache.js";
import type { Device } from "../device.js";
import { RANK } from "../fetch/rank.js";
import type { Remote } from "../fetch/remote.js";
import type { Scheduler } from "../fetch/scheduler.js";
import type { Surveyed } from "../survey.js";
import { Neighbours } from "./neighbours.js";
import { Programs } from "./programs.js";
import { Streams } from "./streams.js";

const T = (name: string, value: number) => Number(process.env[`T_${name}`] ?? value);
const MiB = 2 ** 20;
/** Whoever has read this much of one file, in whatever order, gets the rest. */
const HEAVY_IN_FILE = 64 * MiB;
/** The same for the image, given also a quarter of it. */
const HEAVY_IN_IMAGE = 192 * MiB;

export interface GuessParts extends Surveyed {
  devices: Device[];
  scheduler: Scheduler;
  remote: Remote;
  cache: Cache;
}

export class Guesser {
  readonly #parts: GuessParts;
  readonly #programs: Programs;
  readonly #streams: Streams;
  readonly #neighbours: Neighbours;
  /** Bytes read: of each file, and of all. */
  readonly #readOf = new Map<number, number>();
  #read = 0;

  constructor(parts: GuessParts) {
    this.#parts = parts;
    this.#programs = new Programs(parts);
    this.#streams = new Streams(parts);
    this.#neighbours = new Neighbours(parts);
  }

  async guessEntryPoint(config: ImageConfig | undefined): Promise<void> {
    if (config) await this.#programs.followEntryPoint(config);
  }

  /** Takes in the first use of a range that came, or has to come, over the network. */
  async note({ device, offset, length }: DeviceRange): Promise<void> {
    const { files, tree, scheduler, cache } = this.#parts;
    const row = files.at(device, offset);
    if (!row) return;
    const file = tree.inode(row.nid);
    const start = row.position - row.fileOffset;
    const inFile = row.fileOffset + offset - row.offset;
    const read = Math.min(length, file.size - inFile);
    const streaming = this.#streams.note(start + inFile, read, file.nid, start + file.size);
    if (cache.space.full) return;
    this.#noteVolume(file.nid, read, start, file.size);
    if (streaming) return;
    scheduler.grant(T("GRANT", 2), T("MOST", 8));
    this.#neighbours.note(row, file, inFile, read);
    if (inFile === 0) await this.#programs.follow(file, () => files.pathOf(row), row.kind);
  }

  #noteVolume(nid: number, bytes: number, start: number, size: number): void {
    const { files, scheduler, cache } = this.#parts;
    const passes = (before: number, mark: number) => before < mark && before + bytes >= mark;
    const fetch = (ranges: Iterable<DeviceRange>, rank: number) =>
      scheduler.wish({ ranges, rank, kind: "bulk", stop: () => cache.space.full });
    const before = this.#readOf.get(nid) ?? 0;
    if (size > HEAVY_IN_FILE) this.#readOf.set(nid, before + bytes);
    if (passes(before, HEAVY_IN_FILE)) fetch(files.span(start, start + size), RANK.readahead - 1);
    if (passes(this.#read, Math.max(HEAVY_IN_IMAGE, files.size / 4))) fetch(files.span(0, files.size), RANK.fill);
    this.#read += bytes;
  }
}
