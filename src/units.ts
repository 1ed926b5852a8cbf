import { LazuliError } from "./errors.js";

/** Reads a count of bytes such as `4096`, `0x100000`, `64K` or `1.5 GiB`. Suffixes are powers of 1024. */
export function parseSize(text: string, what: string): number {
  const match = /^(0x[\da-f]+|\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?$/.exec(text.trim().toLowerCase());
  if (!match) throw new LazuliError("USAGE", `${what} takes a size such as 512M or 20G, not "${text}"`);
  return Math.floor(Number(match[1]) * 1024 ** " kmgt".indexOf(match[2] ?? " "));
}

/** A count of bytes for people, in decimal units: "12.3 MB". */
export function formatSize(bytes: number): string {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  return power === 0 ? `${bytes} B` : `${(bytes / 1000 ** power).toFixed(1)} ${" kMGT"[power]}B`;
}
