import { LazuliError } from "../../errors.js";
import { Transient } from "./failure.js";

const REST_MS = 30_000;

/** Places that hold the same things, best first. One that fails goes to the back for a while. */
export class Failover<Place> {
  readonly #places: Place[];
  readonly #restsUntil = new Map<Place, number>();
  readonly #proven = new Set<Place>();

  constructor(places: Place[]) {
    this.#places = places;
  }

  get order(): Place[] {
    if (this.#restsUntil.size === 0) return this.#places;
    const rests = (place: Place) => Number((this.#restsUntil.get(place) ?? 0) > performance.now());
    return this.#places.toSorted((a, b) => rests(a) - rests(b));
  }

  /** The first success of `work`. If all fail, the last place has the say, unless one that once worked may again. */
  async run<T>(work: (place: Place) => Promise<T>): Promise<T> {
    if (this.#places.length === 1) return work(this.#places[0]);
    let verdict: LazuliError | undefined;
    let hope: Transient | undefined;
    for (const place of this.order) {
      try {
        const result = await work(place);
        this.#restsUntil.delete(place);
        this.#proven.add(place);
        return result;
      } catch (error) {
        if (!(error instanceof LazuliError)) throw error;
        this.#restsUntil.set(place, performance.now() + REST_MS);
        if (place === this.#places.at(-1)) verdict = error;
        if (error instanceof Transient && this.#proven.has(place)) hope = error;
      }
    }
    throw hope ?? verdict;
  }
}
