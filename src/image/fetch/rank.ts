/** The order in which wishes get the link. Guesses rank themselves, from `guess` up. */
export const RANK = {
  tree: 3e12,
  /** What a program is certain to read next. */
  certain: 2e12,
  /** What follows where it reads in order. */
  readahead: 1e12,
  guess: 0,
  hint: -1e12,
  fill: -2e12,
} as const;
