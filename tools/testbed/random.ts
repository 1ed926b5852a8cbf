// Seeded choices, for runs that can be repeated.

/** Gives a whole number below its argument. */
export type Random = (below: number) => number;

/** A xorshift generator. */
export function seeded(seed: number): Random {
  // Small seeds would start with small numbers, and zero would stay zero.
  let state = Math.imul(seed, 0x9e3779b1) || 1;
  return (below) => {
    state ^= state << 13;
    state ^= state >>> 17;
    state ^= state << 5;
    return (state >>> 0) % below;
  };
}

export function pick<T>(random: Random, items: readonly T[]): T {
  return items[random(items.length)];
}

export function shuffled<T>(random: Random, items: readonly T[]): T[] {
  const left = [...items];
  return items.map(() => left.splice(random(left.length), 1)[0]);
}

export function randomBytes(random: Random, size: number): Buffer {
  const words = new Uint32Array(Math.ceil(size / 4)).map(() => random(2 ** 32));
  return Buffer.from(words.buffer, 0, size);
}
