// Keeps the link busy with what a program without a recording will probably read, judging only by the image's own
// structure and by what has been read so far.
import type { DeviceRange, TreeView } from "../../format/rafs/view.js";
import type { ImageConfig } from "../../oci/types.js";
import type { Cache } from "../cache/cache.js";
import type { Device } from "../device.js";
import { RANK } from "../fetch/rank.js";
import type { Remote } from "../fetch/remote.js";
import type { Scheduler } from "../fetch/scheduler.js";
import type { FileMap } from "../file-map.js";
import type { Survey } from "../survey.js";
import { Neighbours } from "./neighbours.js";
import { Programs } from "./programs.js";
import { Streams } from "./streams.js";

const MiB = 2 ** 20;
/** Whoever has read this much of one file, in whatever order, gets the rest. */
const HEAVY_IN_FILE = 64 * MiB;
/** The same for the image, given also a quarter of it. */
const HEAVY_IN_IMAGE = 192 * MiB;

/** If the extent tables come to no more than this, they are all fetched before a miss needs one. */
const EAGER_TABLES = 4 * MiB;
/** What the request for a table counts for, in bytes. */
const TABLE_COST = 64 * 1024;
const CONNECTIONS = 8;

export interface GuessParts {
  devices: Device[];
  scheduler: Scheduler;
  remote: Remote;
  cache: Cache;
}

export class Guesser {
  readonly #parts: GuessParts;
  readonly #survey: Survey;
  #programs: Programs | undefined;
  #local: { streams: Streams; neighbours: Neighbours } | undefined;
  /** Bytes read: of each file, and of all. */
  readonly #readOf = new Map<number, number>();
  #read = 0;

  /** It gets ready for misses at once: connections, extent tables and the map of files. */
  constructor(parts: GuessParts, survey: Survey) {
    const { remote, devices, scheduler } = parts;
    this.#parts = parts;
    this.#survey = survey;
    remote.warmUp(CONNECTIONS);
    scheduler.requests.generous = true;
    const tables = devices.reduce((sum, { origin }) => sum + origin.tableBytes + TABLE_COST, 0);
    if (tables <= EAGER_TABLES) Promise.allSettled(devices.map((device) => device.loadTable()));
  }

  #programsOf(tree: TreeView): Programs {
    this.#programs ??= new Programs(this.#parts, tree);
    return this.#programs;
  }

  /** This needs the tree alone, so it goes ahead of the map of files. */
  async guessEntryPoint(reading: Promise<ImageConfig | undefined>): Promise<void> {
    const [tree, config] = await Promise.all([this.#survey.fetchTree(), reading]);
    if (tree && config) await this.#programsOf(tree).followEntryPoint(config);
  }

  /** Takes in the first use of a range that came, or has to come, over the network. */
  async note({ device, offset, length }: DeviceRange): Promise<void> {
    const { scheduler, cache } = this.#parts;
    const surveyed = await this.#survey.run();
    const { files, tree } = surveyed;
    this.#local ??= { streams: new Streams(this.#parts, files), neighbours: new Neighbours(this.#parts, surveyed) };
    const row = files.at(device, offset);
    if (!row) return;
    const file = tree.inode(row.nid);
    const start = row.position - row.fileOffset;
    const inFile = row.fileOffset + offset - row.offset;
    const read = Math.min(length, file.size - inFile);
    const streaming = this.#local.streams.note(start + inFile, read, file.nid, start + file.size);
    if (cache.space.full) return;
    this.#noteVolume(files, file.nid, read, start, file.size);
    if (streaming) return;
    scheduler.grant(read / 2);
    this.#local.neighbours.note(row, file, inFile, read);
    if (inFile === 0) await this.#programsOf(tree).follow(file, () => files.pathOf(row), row.kind);
  }

  #noteVolume(files: FileMap, nid: number, bytes: number, start: number, size: number): void {
    const { scheduler, cache } = this.#parts;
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
