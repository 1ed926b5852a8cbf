// What a suite is. The suites are listed in suites/index.ts.
import type { DockerRegistry } from "../testbed/docker-registry.js";
import type { Link } from "../testbed/link.js";
import type { LinkName } from "./catalog.js";

/** What all suites of one invocation share. */
export interface Bench {
  /** Kept between invocations. */
  work: string;
  /** Deleted at the end. */
  scratch: string;
  /** Holds every image, as `IMAGE:VARIANT`. */
  registry: DockerRegistry;
  /** The command line that starts Lazuli. */
  lazuli: string[];
  /** Whether Lazuli's own variants are made again. */
  redo: boolean;
  /** Whether each timed start prints its requests. */
  trace: boolean;
  /** The path of a program in the peers' folder. Throws `Unavailable` if it is not there. */
  peer(name: string): string;
  /** Where containerd 2 is, if the peers' folder has it. */
  containerdDir: string | undefined;
}

/** A contender cannot run here. Its cells are left empty. */
export class Unavailable extends Error {}

/** The results of one run, by the names in `Suite.metrics`. */
export type Figures = Record<string, number>;

/** One run. `dir` is new, and is unmounted and deleted afterwards. `link` leads to the registry. */
export type Trial = (dir: string, link: Link) => Promise<Figures>;

export interface Contender {
  id: string;
  label: string;
  /** The links on which it runs when `--contenders` is not given. Default: all. */
  defaultOn?: LinkName[];
  /** Does what is not timed and serves every run on `image`, such as converting it. */
  prepare(bench: Bench, image: string): Promise<Trial>;
}

/** Medians in one image and link. A figure that was not measured is NaN. */
export interface Cell {
  link: LinkName;
  of(contender: string, metric?: string): number;
  /** The least figure among those of `contenders` that were measured. */
  best(contenders: string[], metric?: string): number;
}

export interface Ratio {
  label: string;
  value(cell: Cell): number;
}

export interface Suite {
  id: string;
  title: string;
  images: string[];
  /** A suite that names a single link ignores `--links`. */
  links: LinkName[];
  contenders: Contender[];
  /** Each figure's caption. The first is what `Cell` gives by default. */
  metrics: Record<string, string>;
  ratios: Ratio[];
}
