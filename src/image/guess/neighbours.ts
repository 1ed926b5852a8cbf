// What lies near something that was read is likely to be read too: in the same file, and in files of the same kind
// in the same folder or close by. Each guess is ranked by the waits that it is expected to save for its bytes.
import type { DeviceRange, Inode } from "../../format/rafs/view.js";
import { RANK } from "../fetch/rank.js";
import type { Directory, Row } from "../file-map.js";
import type { Surveyed } from "../survey.js";
import type { GuessParts } from "./guesser.js";

const T = (name: string, value: number) => Number(process.env[`T_${name}`] ?? value);
const KiB = 1024;
/** About what one wait brings of a large file: the kernel's readahead. */
const STEP = 128 * KiB;
/** How much a guess loses with each later first use. */
const DECAY = T("DECAY", 0.06);
const MAX_ROWS = 20_000;

/** The files of one kind in one folder. */
interface Group {
  size: number;
  used: number;
}

export class Neighbours {
  readonly #parts: GuessParts & Surveyed;
  /** Per file: the bytes that were read, and how far around them has been guessed. */
  readonly #files = new Map<number, { read: number; guessedAll: boolean }>();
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
    const state = known ?? { read: 0, guessedAll: false };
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

  #guessWithin(file: Inode, offset: number, length: number, state: { read: number; guessedAll: boolean }): void {
    const { tree, remote } = this.#parts;
    const range = (from: number, to: number) => {
      const start = Math.max(0, from);
      return start < Math.min(to, file.size) ? tree.ranges(file, start, to - start) : [];
    };
    const density = Math.min(1, (state.read + STEP) / file.size);
    const furthest = Math.max(4 * STEP, T("FAR", 8) * remote.link.capacity);
    let near = 0;
    for (
      let far = Math.max(STEP, T("FIRST", 2) * remote.link.requestCost), chance = T("NEAR", 0.45);
      near < Math.min(furthest, file.size);
      far *= 2, chance *= T("RING", 0.7)
    ) {
      const ranges = [...range(offset + length + near, offset + length + far), ...range(offset - far, offset - near)];
      this.#guess(ranges, Math.max(chance, density * T("DENS", 0.5)), STEP);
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
      usual * Math.min(1, T("UNIT", 100) / (group.size + 1)),
      (T("GROW", 3) * group.used) / (group.size + 4),
    );
    // Guessing again renews the rank; what has arrived is skipped.
    if ((group.used & (group.used - 1)) === 0 || group.used % 8 === 0)
      this.#guessFiles(siblings, row, Math.min(0.9, chance));
    let around = directory;
    for (let step = 0, share = T("COUSIN", 0.4); step < 2 && !known; step++, share *= T("COUSIN2", 0.5)) {
      if (!around.parent) break;
      around = around.parent;
      const key = `${around.nid} ${kind}`;
      if (this.#explored.has(key)) continue;
      this.#explored.add(key);
      const cousins = this.#filesBelow(around, row).filter((other) => other.directory !== directory);
      // Each level of folders is guessed on its own: what lies deeper than the file is more often tests or data.
      for (let deeper = 0, factor = share; deeper <= 2; deeper++, factor *= T("DEEPER", 0.3)) {
        const level = cousins.filter(
          (other) => Math.max(0, other.directory.depth - directory.depth - 1 + step) === deeper,
        );
        this.#guessFiles(level, row, usual * factor * Math.min(1, T("CLAN", 200) / (level.length + 1)));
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
    const most = T("WHOLE", 2048) * KiB;
    const ranges = this.#parts.files.starts(ordered, most);
    const bytes = ordered.reduce((sum, { length }) => sum + Math.min(length, most), 0);
    if (ordered.length > 0) this.#guess(ranges, chance, Math.max(4 * KiB, Math.min(STEP, bytes / ordered.length)));
  }
}
