// What lies near something that was read is likely to be read too: in the same file, and in files of the same kind
// in the same folder or close by. Each guess is ranked by the waits that it is expected to save for its bytes.
import type { DeviceRange, Inode } from "../../format/rafs/view.js";
import { RANK } from "../fetch/rank.js";
import type { Directory, Row } from "../file-map.js";
import type { Surveyed } from "../survey.js";
import type { GuessParts } from "./guesser.js";

const KiB = 1024;
/** About what one wait brings of a large file: the kernel's readahead. */
const STEP = 128 * KiB;
/** How much a guess loses with each later first use. */
const DECAY = 0.06;
/** Of a neighbouring file, no more than this is guessed. */
const WHOLE = 2048 * KiB;
/**
 * Around a read lie rings that double in width, from `requests` times a request's cost out to `roundTrips` of the link.
 * The chance starts at `chance` and fades with each ring, but not below `density` times the share of the file read.
 */
const RINGS = { requests: 8, roundTrips: 8, chance: 0.45, fading: 0.7, density: 0.5 };
/** A group of more than `size` files counts for less. Each file read in it stands for `evidence` more. */
const FOLDER = { size: 100, evidence: 3 };
/** Files in folders nearby get this `share` of the chance: less with each level up or down, and past `size` files. */
const NEARBY = { share: 0.4, upward: 0.5, downward: 0.3, size: 200 };
const MAX_ROWS = 20_000;

/** The files of one kind in one folder. */
interface Group {
  size: number;
  used: number;
}

export class Neighbours {
  readonly #parts: GuessParts & Surveyed;
  /** Per file: the bytes that were read. */
  readonly #files = new Map<number, { read: number }>();
  readonly #groups = new Map<Directory, Map<number, Group>>();
  /** Per kind: over all groups in which a file was read, the other files, and how many of them were read too. */
  readonly #kinds = new Map<number, Group>();
  readonly #explored = new Set<string>();
  #uses = 0;

  constructor(parts: GuessParts, surveyed: Surveyed) {
    this.#parts = { ...parts, ...surveyed };
  }

  note(row: Row, file: Inode, offset: number, length: number): void {
    this.#uses++;
    const known = this.#files.get(file.nid);
    const state = known ?? { read: 0 };
    this.#files.set(file.nid, state);
    state.read += length;
    if (!known) this.#guessSiblings(row);
    if (file.size > length) this.#guessWithin(file, offset, length, state);
  }

  /** `chance` is that of a wait being saved by each `bytes` of the ranges. */
  #guess(ranges: Iterable<DeviceRange>, chance: number, bytes: number): void {
    const rank = RANK.guess + Math.log(chance / bytes) + this.#uses * DECAY;
    this.#parts.scheduler.wish({ ranges, rank, kind: "guess" });
  }

  #guessWithin(file: Inode, offset: number, length: number, state: { read: number }): void {
    const { tree, remote } = this.#parts;
    const range = (from: number, to: number) => {
      const start = Math.max(0, from);
      return start < Math.min(to, file.size) ? tree.ranges(file, start, to - start) : [];
    };
    const density = Math.min(1, (state.read + STEP) / file.size);
    const furthest = Math.max(4 * STEP, RINGS.roundTrips * remote.link.capacity);
    let near = 0;
    for (
      let far = Math.max(STEP, RINGS.requests * remote.link.requestCost), chance = RINGS.chance;
      near < Math.min(furthest, file.size);
      far *= 2, chance *= RINGS.fading
    ) {
      const ranges = [...range(offset + length + near, offset + length + far), ...range(offset - far, offset - near)];
      this.#guess(ranges, Math.max(chance, density * RINGS.density), STEP);
      near = far;
    }
  }

  #guessSiblings(row: Row): void {
    const { directory, kind } = row;
    const groups = this.#groups.get(directory) ?? new Map<number, Group>();
    this.#groups.set(directory, groups);
    const known = groups.get(kind);
    const totals = this.#kinds.get(kind) ?? { size: 0, used: 0 };
    this.#kinds.set(kind, totals);
    const siblings = this.#filesBelow(directory, row).filter((other) => other.directory === directory);
    const group = known ?? { size: siblings.length - 1, used: 0 };
    groups.set(kind, group);
    if (known) {
      group.used++;
      totals.used++;
    } else totals.size += group.size;
    // A large folder is more often a store than a unit, until it shows otherwise.
    const usual = Math.min(0.9, (totals.used + 2) / (totals.size + 4));
    const chance = Math.max(
      usual * Math.min(1, FOLDER.size / (group.size + 1)),
      (FOLDER.evidence * group.used) / (group.size + 4),
    );
    // Guessing again renews the rank; what has arrived is skipped.
    if ((group.used & (group.used - 1)) === 0 || group.used % 8 === 0)
      this.#guessFiles(siblings, row, Math.min(0.9, chance));
    let around = directory;
    for (let step = 0, share = NEARBY.share; step < 2 && !known; step++, share *= NEARBY.upward) {
      if (!around.parent) break;
      around = around.parent;
      const key = `${around.nid} ${kind}`;
      if (this.#explored.has(key)) continue;
      this.#explored.add(key);
      const cousins = this.#filesBelow(around, row).filter((other) => other.directory !== directory);
      // Each level of folders is guessed on its own: what lies deeper than the file is more often tests or data.
      for (let deeper = 0, factor = share; deeper <= 2; deeper++, factor *= NEARBY.downward) {
        const level = cousins.filter(
          (other) => Math.max(0, other.directory.depth - directory.depth - 1 + step) === deeper,
        );
        this.#guessFiles(level, row, usual * factor * Math.min(1, NEARBY.size / (level.length + 1)));
      }
    }
  }

  #filesBelow({ firstRow, endRow }: Directory, { index, kind }: Row): Row[] {
    return this.#parts.files.filesOfKind(
      kind,
      Math.max(firstRow, index - MAX_ROWS),
      Math.min(endRow, index + MAX_ROWS),
    );
  }

  /** Small files whole, and the start of large ones: those after `row` first, as that is the way of the blob. */
  #guessFiles(rows: Row[], row: Row, chance: number): void {
    const ordered = [
      ...rows.filter(({ index }) => index > row.index),
      ...rows.filter(({ index }) => index < row.index),
    ];
    const ranges = this.#parts.files.starts(ordered, WHOLE);
    const bytes = ordered.reduce((sum, { length }) => sum + Math.min(length, WHOLE), 0);
    if (ordered.length > 0) this.#guess(ranges, chance, Math.max(4 * KiB, Math.min(STEP, bytes / ordered.length)));
  }
}
