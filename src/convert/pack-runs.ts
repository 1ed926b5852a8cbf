// A program faults its pages in one by one, at a round trip to the server each. Pages that lie side by side in a file
// and are used at about the same time can be put side by side in the pack, and read ahead of the program in one go.
import { MAX_READ_PAGES } from "../format/pack.js";
import type { Inode } from "../format/rafs/view.js";

/** A page joins a run only if it is first used within so many pages of the run's first. */
const HORIZON = 512;

/** The pages of a file that were read, each with its place in the order of first use. */
export interface Touched {
  file: Inode;
  path: string;
  pages: Map<number, number>;
}

export interface Run {
  touched: Touched;
  first: number;
  count: number;
  /** Its place in the order of first use. */
  place: number;
}

/** All pages of `files` as runs, in the order of first use. */
export function runsOf(files: Touched[]): Run[] {
  const runs = files.flatMap((touched) => {
    const left = new Map(touched.pages);
    const found: Run[] = [];
    for (const [page, place] of left) {
      const join = (other: number) => (left.get(other) ?? Infinity) <= place + HORIZON && left.delete(other);
      let [first, count] = [page, 0];
      while (count < MAX_READ_PAGES && join(first + count)) count++;
      for (; count < MAX_READ_PAGES && join(first - 1); count++) first--;
      found.push({ touched, first, count, place });
    }
    return found;
  });
  return runs.sort((a, b) => a.place - b.place);
}
