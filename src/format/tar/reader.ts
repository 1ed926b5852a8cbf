// Reads v7, ustar, PAX and GNU archives from bytes as they arrive, the way Go's archive/tar (and so containerd) does.
import { LazuliError } from "../../errors.js";
import { alignUp } from "../../native/struct.js";
import { checkLimit } from "../limits.js";
import { type Attributes, type ByteString, S_IFBLK, S_IFCHR, S_IFDIR, S_IFLNK, S_IFREG } from "../tree.js";
import { TAR_FIELDS as F, GNU_MAGIC, isTarHeader, TAR_BLOCK, TAR_TYPES, tarNumber, tarText } from "./header.js";
import { type PaxRecords, parsePax, paxNumber, paxTime, paxXattrs } from "./pax.js";

export interface Entry extends Attributes {
  /** As the archive spells it: it may hold `..` or start with `/`. */
  path: ByteString;
  /** A symlink's target. */
  target?: ByteString | undefined;
  /** For a hardlink, the path of the file that it names. Its `mode` then has no type bits. */
  link?: ByteString | undefined;
  xattrs?: Map<ByteString, Buffer> | undefined;
  /** Where the data starts in the archive, unless the file is sparse. */
  offset?: number | undefined;
}

/**
 * An entry, or some of the latest regular file's `size` bytes: a view of the input, or the count of zeros in a hole.
 */
export type Piece = Entry | Buffer | number;

/** The parser yields this when it has used up its input. */
const STARVED = undefined;
type Parse<Result = void> = Generator<Piece | typeof STARVED, Result>;

/** What the PAX and GNU headers before an entry say of it. */
interface Overrides {
  pax?: PaxRecords;
  path?: ByteString;
  link?: ByteString;
}

/** `map` holds the offset and the length of each part that is stored. */
type Sparse = { size: number; map: number[] };

const ZERO_BLOCK = Buffer.alloc(TAR_BLOCK);
const GNU_SPARSE = { map: 386, headerPairs: 4, blockPairs: 21, numberSize: 12, realSize: [483, 12] } as const;

const malformed = (defect: string) => new LazuliError("MALFORMED", `tar: ${defect}`);

export class TarReader {
  readonly #parser = this.#entries();
  #input: Buffer = ZERO_BLOCK.subarray(0, 0);
  #at = 0;
  #inputOffset = 0;
  /** Where the last whole entry's data ended, and where the next header starts. An archive may stop between them. */
  #mayEnd = [0, 0];
  #dataLeft = 0;

  /** How far the archive has been read. Right after an entry, that is where its data starts. */
  get offset(): number {
    return this.#inputOffset + this.#at;
  }

  /** Takes the archive's next bytes. Use all the pieces before the next call; `bytes` is then free again. */
  *push(bytes: Buffer): Generator<Piece, void> {
    this.#inputOffset = this.offset;
    this.#input = bytes;
    this.#at = 0;
    for (let piece = this.#parser.next().value; piece !== STARVED; piece = this.#parser.next().value) yield piece;
  }

  /** Between pushes: passes over the rest of the latest file's data. The next push must start at `offset`. */
  skipData(): void {
    this.#inputOffset += this.#dataLeft;
    this.#dataLeft = 0;
  }

  /** Refuses an archive that stops inside an entry. It needs no end blocks. */
  end(): void {
    if (this.offset < this.#mayEnd[0] || this.offset > this.#mayEnd[1]) throw malformed("the archive is cut short");
  }

  *#entries(): Parse {
    let overrides: Overrides = {};
    for (;;) {
      const header = this.#takeAtHand(TAR_BLOCK) ?? (yield* this.#take(TAR_BLOCK));
      if (header[0] === 0 && header.equals(ZERO_BLOCK)) return yield* this.#ending();
      if (!isTarHeader(header)) throw malformed(`there is no valid header at byte ${this.offset - TAR_BLOCK}`);
      const type = tarText(header, F.type);
      if (type && "xgLK".includes(type)) {
        const size = tarNumber(header, F.size);
        if (size < 0) throw malformed("a header has a negative size");
        checkLimit("tarHeaderBytes", size, "bytes in a tar entry's extended header");
        const body = yield* this.#take(size);
        if (type === "x") overrides.pax = parsePax(body);
        else if (type !== "g") overrides[type === "L" ? "path" : "link"] = tarText(body, [0, size]);
      } else {
        yield* this.#entry(header, type, overrides);
        overrides = {};
      }
      const next = alignUp(this.offset, TAR_BLOCK);
      this.#mayEnd = [this.offset, next];
      while (this.offset < next) {
        if (this.#at === this.#input.length) yield STARVED;
        this.#at = Math.min(this.#input.length, next - this.#inputOffset);
      }
    }
  }

  /** After a zero block only another may follow. Whatever comes then is not part of the archive. */
  *#ending(): Parse {
    this.#mayEnd = [0, Number.POSITIVE_INFINITY];
    if (!(yield* this.#take(TAR_BLOCK)).equals(ZERO_BLOCK)) throw malformed("entries follow an end block");
  }

  *#entry(header: Buffer, type: string, overrides: Overrides): Parse {
    const entry = readEntry(header, type, overrides);
    const start = this.offset;
    let stored = entry.size;
    let sparse: Sparse | undefined;
    if (type === "S") sparse = yield* this.#gnuSparse(header);
    else if (overrides.pax && isFile(entry)) {
      sparse = yield* this.#paxSparse(overrides.pax);
      stored -= this.offset - start;
    }
    if (sparse) entry.size = checkSparse(sparse, stored);
    checkLimit("fileBytes", entry.size, "bytes in a file");
    if (!sparse) {
      this.#dataLeft = isFile(entry) ? stored : 0;
      entry.offset = start;
      yield entry;
      if (this.#dataLeft > 0) yield* this.#data();
      return;
    }
    yield entry;
    let end = 0;
    for (let i = 0; i < sparse.map.length; i += 2) {
      if (sparse.map[i] > end) yield sparse.map[i] - end;
      this.#dataLeft = sparse.map[i + 1];
      end = sparse.map[i] + this.#dataLeft;
      yield* this.#data();
    }
    if (sparse.size > end) yield sparse.size - end;
  }

  *#data(): Parse {
    while (this.#dataLeft > 0) {
      const bytes = this.#input.subarray(this.#at, this.#at + this.#dataLeft);
      this.#at += bytes.length;
      this.#dataLeft -= bytes.length;
      yield bytes.length > 0 ? bytes : STARVED;
    }
  }

  /** The map starts in the header, and goes on in further blocks while the byte after it is set. */
  *#gnuSparse(header: Buffer): Parse<Sparse> {
    const { numberSize } = GNU_SPARSE;
    const sparse: Sparse = { size: tarNumber(header, GNU_SPARSE.realSize), map: [] };
    const start = this.offset;
    let block = header.subarray(GNU_SPARSE.map);
    for (let pairs: number = GNU_SPARSE.headerPairs; ; pairs = GNU_SPARSE.blockPairs) {
      const end = pairs * 2 * numberSize;
      for (let at = 0; at < end && block[at] !== 0; at += 2 * numberSize) {
        sparse.map.push(tarNumber(block, [at, numberSize]), tarNumber(block, [at + numberSize, numberSize]));
      }
      if (block[end] === 0) return sparse;
      checkLimit("tarHeaderBytes", this.offset - start, "bytes in a sparse file's map");
      block = yield* this.#take(TAR_BLOCK);
    }
  }

  /** Formats 0.0 and 0.1 keep the map in records. Format 1.0 puts it before the data: a count, then a number a line. */
  *#paxSparse(pax: PaxRecords): Parse<Sparse | undefined> {
    const size = pax.get("GNU.sparse.size") ?? pax.get("GNU.sparse.realsize");
    if (size === undefined) return undefined;
    if (pax.get("GNU.sparse.major") !== "1") {
      const map = pax.get("GNU.sparse.map");
      return { size: paxNumber(size), map: map ? map.split(",").map(paxNumber) : [] };
    }
    const numbers: number[] = [];
    const complete = () => numbers.length > 2 * numbers[0];
    for (let read = 0, rest = ""; !complete(); read += TAR_BLOCK) {
      checkLimit("tarHeaderBytes", read, "bytes in a sparse file's map");
      const lines = (rest + (yield* this.#take(TAR_BLOCK)).toString("latin1")).split("\n");
      rest = (lines.pop() as string).slice(0, 32);
      for (const line of lines) if (!complete()) numbers.push(paxNumber(line));
    }
    return { size: paxNumber(size), map: numbers.slice(1) };
  }

  #takeAtHand(size: number): Buffer | undefined {
    if (this.#input.length - this.#at < size) return undefined;
    this.#at += size;
    return this.#input.subarray(this.#at - size, this.#at);
  }

  /** A copy of the next `size` bytes. */
  *#take(size: number): Parse<Buffer> {
    const bytes = Buffer.allocUnsafe(size);
    for (let filled = 0; filled < size; ) {
      if (this.#at === this.#input.length) yield STARVED;
      const count = this.#input.copy(bytes, filled, this.#at);
      filled += count;
      this.#at += count;
    }
    return bytes;
  }
}

const isFile = (entry: Entry) => entry.mode >>> 12 === S_IFREG >>> 12;

/** Returns the size of the file whose map this is, once the map is seen to describe exactly `stored` bytes. */
function checkSparse({ size, map }: Sparse, stored: number): number {
  let end = 0;
  let total = 0;
  for (let i = 0; i < map.length; i += 2) {
    if (!(map[i] >= end && map[i + 1] >= 0)) throw malformed("a sparse file's map is out of order");
    end = map[i] + map[i + 1];
    total += map[i + 1];
  }
  if (end > size || total !== stored) throw malformed("a sparse file's map does not fit its size");
  return size;
}

function headerPath(header: Buffer): ByteString {
  const magic = tarText(header, F.magic);
  const prefix = magic.startsWith("ustar") && magic !== GNU_MAGIC ? tarText(header, F.prefix) : "";
  return prefix ? `${prefix}/${tarText(header, F.name)}` : tarText(header, F.name);
}

function readEntry(header: Buffer, type: string, overrides: Overrides): Entry {
  const { pax } = overrides;
  const number = (name: "uid" | "gid" | "size") => {
    const text = pax?.get(name);
    return text ? paxNumber(text) : tarNumber(header, F[name]);
  };
  const path = pax?.get("GNU.sparse.name") || overrides.path || pax?.get("path") || headerPath(header);
  const linkName = overrides.link || pax?.get("linkpath") || tarText(header, F.linkName);
  // The oldest archives have no type flag. 7 is a contiguous file, and S a sparse one.
  let kind = TAR_TYPES[type];
  if (type === "") kind = path.endsWith("/") ? S_IFDIR : S_IFREG;
  else if (type === "7" || type === "S") kind = S_IFREG;
  else if (type === "1") kind = 0;
  if (kind === undefined) throw new LazuliError("UNSUPPORTED", `tar: an entry has the unknown type "${type}"`);
  const time = pax?.get("mtime");
  const entry: Entry = {
    path,
    mode: kind | (tarNumber(header, F.mode) & 0o7777),
    uid: number("uid"),
    gid: number("gid"),
    mtime: tarNumber(header, F.mtime),
    mtimeNsec: 0,
    size: kind === S_IFREG ? number("size") : kind === S_IFLNK ? linkName.length : 0,
    rdev:
      kind === S_IFCHR || kind === S_IFBLK ? deviceNumber(tarNumber(header, F.major), tarNumber(header, F.minor)) : 0,
    target: kind === S_IFLNK ? linkName : undefined,
    link: type === "1" ? linkName : undefined,
    xattrs: pax && paxXattrs(pax),
    offset: undefined,
  };
  if (entry.size < 0) throw malformed("an entry has a negative size");
  return time ? Object.assign(entry, paxTime(time)) : entry;
}

/** A device number in the kernel's 32-bit encoding. */
export function deviceNumber(major: number, minor: number): number {
  return ((minor & 0xff) | ((major & 0xfff) << 8) | ((minor & ~0xff) << 12)) >>> 0;
}
