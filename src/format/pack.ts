// A start-up pack: the pages that a program touched, in the order of first use. The blob is its page list, as a
// `Section`, followed by one zstd frame of the pages, which is flushed after every piece so that each can be checked.
import { LazuliError } from "../errors.js";
import { raw, struct, u16, u32 } from "../native/struct.js";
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

/** Pages of the pack that lie side by side in one file, and can be read ahead together. */
export interface PackedRead {
  path: string;
  offset: number;
  length: number;
}

/** The most that the kernel reads ahead at one call. */
export const MAX_READ_PAGES = 32;
export const MAX_READS = 2048;
const MAX_PATH = 4096;

export interface PageList {
  /** In the order of the pages. */
  reads: PackedRead[];
  pages: PackedPage[];
  /** The SHA-256 of each piece. */
  digests: Buffer[];
}

const VERSION = 1;
const Header = struct({ version: u32, runs: u32, pieces: u32, reads: u32 });
const Run = struct({ device: u32, page: u32, count: u32 });
/** The path follows, in UTF-8. */
const Read = struct({ page: u32, count: u16, pathBytes: u16 });
const Piece = struct({ digest: raw(32) });

export function encodePageList({ pages, digests, reads }: PageList): Buffer {
  const runs: (PackedPage & { count: number })[] = [];
  for (const { device, page } of pages) {
    const run = runs.at(-1);
    if (run?.device === device && run.page + run.count === page) run.count++;
    else runs.push({ device, page, count: 1 });
  }
  const header = Header.encode({ version: VERSION, runs: runs.length, pieces: digests.length, reads: reads.length });
  const encodeRead = ({ path, offset, length }: PackedRead) => [
    Read.encode({ page: offset / PAGE, count: length / PAGE, pathBytes: Buffer.byteLength(path) }),
    Buffer.from(path),
  ];
  return Buffer.concat([header, ...runs.map(Run.encode), ...digests, ...reads.flatMap(encodeRead)]);
}

export function decodePageList(bytes: Buffer): PageList {
  const malformed = () => new LazuliError("MALFORMED", "the start-up pack's page list does not add up");
  if (bytes.length < Header.size) throw malformed();
  const { version, runs, pieces, reads: readCount } = Header.read(bytes);
  if (version !== VERSION) {
    throw new LazuliError("UNSUPPORTED", `start-up pack of version ${version}`, { remedy: "Upgrade Lazuli." });
  }
  checkLimit("packBytes", pieces * PIECE_BYTES, "bytes in the start-up pack");
  const piecesAt = Header.size + runs * Run.size;
  const reads: PackedRead[] = [];
  let end = piecesAt + pieces * Piece.size;
  while (reads.length < Math.min(readCount, MAX_READS) && end + Read.size <= bytes.length) {
    const { page, count, pathBytes } = Read.read(bytes, end);
    if (count < 1 || count > MAX_READ_PAGES || pathBytes > MAX_PATH) throw malformed();
    end += Read.size + pathBytes;
    reads.push({ path: bytes.toString("utf8", end - pathBytes, end), offset: page * PAGE, length: count * PAGE });
  }
  if (end !== bytes.length || reads.length !== readCount) throw malformed();
  const pages: PackedPage[] = [];
  for (let at = Header.size; at < piecesAt; at += Run.size) {
    const { device, page, count } = Run.read(bytes, at);
    if (pages.length + count > pieces * PAGES_PER_PIECE) throw malformed();
    for (let i = 0; i < count; i++) pages.push({ device, page: page + i });
  }
  if (Math.ceil(pages.length / PAGES_PER_PIECE) !== pieces) throw malformed();
  const digests = Array.from({ length: pieces }, (_, i) => Piece.read(bytes, piecesAt + i * Piece.size).digest);
  return { pages, digests, reads };
}

/** The size of a piece, decompressed. */
export function pieceSize({ pages }: Pick<PageList, "pages">, piece: number): number {
  return Math.min(PIECE_BYTES, pages.length * PAGE - piece * PIECE_BYTES);
}
