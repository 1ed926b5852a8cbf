// A start-up pack: the pages that a program touched, in the order of first use. The blob is its page list, as a
// `Section`, followed by one zstd frame of the pages, which is flushed after every piece so that each can be checked.
import { LazuliError } from "../errors.js";
import { raw, struct, u32 } from "../native/struct.js";
import { checkLimit } from "./limits.js";
import { PAGE } from "./tree.js";

export const PAGES_PER_PIECE = 64;
export const PIECE_BYTES = PAGES_PER_PIECE * PAGE;
/** A decoder holds this much of the past in memory: 32 MiB. */
export const PACK_WINDOW_LOG = 25;

export interface PackedPage {
  device: number;
  page: number;
}

export interface PageList {
  pages: PackedPage[];
  /** The SHA-256 of each piece. */
  digests: Buffer[];
}

const VERSION = 1;
const Header = struct({ version: u32, runs: u32, pieces: u32 });
const Run = struct({ device: u32, page: u32, count: u32 });
const Piece = struct({ digest: raw(32) });

export function encodePageList({ pages, digests }: PageList): Buffer {
  const runs: (PackedPage & { count: number })[] = [];
  for (const { device, page } of pages) {
    const run = runs.at(-1);
    if (run?.device === device && run.page + run.count === page) run.count++;
    else runs.push({ device, page, count: 1 });
  }
  const header = Header.encode({ version: VERSION, runs: runs.length, pieces: digests.length });
  return Buffer.concat([header, ...runs.map(Run.encode), ...digests]);
}

export function decodePageList(bytes: Buffer): PageList {
  const malformed = () => new LazuliError("MALFORMED", "the start-up pack's page list does not add up");
  if (bytes.length < Header.size) throw malformed();
  const { version, runs, pieces } = Header.read(bytes);
  if (version !== VERSION) {
    throw new LazuliError("UNSUPPORTED", `start-up pack of version ${version}`, { remedy: "Upgrade Lazuli." });
  }
  checkLimit("packBytes", pieces * PIECE_BYTES, "bytes in the start-up pack");
  const piecesAt = Header.size + runs * Run.size;
  if (piecesAt + pieces * Piece.size !== bytes.length) throw malformed();
  const pages: PackedPage[] = [];
  for (let at = Header.size; at < piecesAt; at += Run.size) {
    const { device, page, count } = Run.read(bytes, at);
    if (pages.length + count > pieces * PAGES_PER_PIECE) throw malformed();
    for (let i = 0; i < count; i++) pages.push({ device, page: page + i });
  }
  if (Math.ceil(pages.length / PAGES_PER_PIECE) !== pieces) throw malformed();
  const digests = Array.from({ length: pieces }, (_, i) => Piece.read(bytes, piecesAt + i * Piece.size).digest);
  return { pages, digests };
}

/** The size of a piece, decompressed. */
export function pieceSize({ pages }: Pick<PageList, "pages">, piece: number): number {
  return Math.min(PIECE_BYTES, pages.length * PAGE - piece * PIECE_BYTES);
}
