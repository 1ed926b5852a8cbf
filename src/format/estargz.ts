// eStargz: a gzipped tar in which each file's data starts a gzip member, with a table of contents at its end.
import { LazuliError } from "../errors.js";
import { alignUp } from "../native/struct.js";
import { Codec, type ExtentTable, ExtentTableBuilder } from "./extents.js";
import { checkLimit, LIMITS } from "./limits.js";
import { deviceNumber, type Entry } from "./tar/reader.js";
import { PAGE, S_IFBLK, S_IFCHR, S_IFDIR, S_IFIFO, S_IFLNK, S_IFREG, toByteString } from "./tree.js";

export const TOC_NAME = "stargz.index.json";
/** The files before this one are those to prefetch. */
const LANDMARK = ".prefetch.landmark";
const NO_LANDMARK = ".no.prefetch.landmark";
/** The footer is an empty gzip member, whose extra field ends 13 bytes before it does. */
const FOOTER = { sizes: [51, 47], fieldEnd: 13, field: /^([0-9a-f]{16})STARGZ$/, fieldSize: 22 };

const TYPES = new Map([
  ["reg", S_IFREG],
  ["dir", S_IFDIR],
  ["symlink", S_IFLNK],
  ["hardlink", 0],
  ["char", S_IFCHR],
  ["block", S_IFBLK],
  ["fifo", S_IFIFO],
]);

const malformed = (defect: string) => new LazuliError("MALFORMED", `eStargz: ${defect}`);

/** Where the table of contents lies in a layer of `layerSize` bytes that ends with `tail`. */
export function readFooter(tail: Buffer, layerSize: number): { offset: number; end: number } {
  const size = FOOTER.sizes.find((size) => tail.length >= size && tail.readUInt16BE(tail.length - size) === 0x1f8b);
  const field = tail.subarray(-FOOTER.fieldEnd - FOOTER.fieldSize, -FOOTER.fieldEnd);
  const match = FOOTER.field.exec(field.toString("latin1"));
  if (!size || !match) {
    throw new LazuliError(
      "UNSUPPORTED",
      "a layer has no eStargz footer: it is not gzip, or its table is kept elsewhere",
    );
  }
  const [offset, end] = [Number.parseInt(match[1], 16), layerSize - size];
  if (offset >= end) throw malformed("the footer points past the layer's end");
  checkLimit("tocBytes", end - offset, "bytes in an eStargz table of contents");
  return { offset, end };
}

export interface EstargzLayer {
  /** In the layer's order. A regular file lies in one piece at `deviceOffset`. */
  entries: (Entry & { deviceOffset: number })[];
  /** How many of the first entries are to be prefetched. */
  hinted: number;
  table: ExtentTable;
  deviceSize: number;
}

type Row = Record<string, unknown>;

function count(row: Row, key: string, most = Number.MAX_SAFE_INTEGER): number {
  const value = (row[key] ?? 0) as number;
  if (Number.isInteger(value) && value >= 0 && value <= most) return value;
  throw malformed(`an entry has a bad "${key}"`);
}

function text(row: Row, key: string): string {
  const value = row[key] ?? "";
  if (typeof value !== "string") throw malformed(`an entry has a bad "${key}"`);
  return value;
}

function entryOf(row: Row): Entry {
  const type = TYPES.get(text(row, "type"));
  if (type === undefined) throw malformed(`an entry has the unknown type "${row.type}"`);
  const time = Date.parse(text(row, "modtime") || "1970-01-01T00:00:00Z");
  if (Number.isNaN(time)) throw malformed('an entry has a bad "modtime"');
  const linkName = toByteString(text(row, "linkName"));
  const xattrs = (row.xattrs ?? {}) as Row;
  const names = Object.keys(xattrs);
  return {
    path: toByteString(text(row, "name")),
    mode: type | (count(row, "mode") & 0o7777),
    uid: count(row, "uid", 2 ** 32 - 1),
    gid: count(row, "gid", 2 ** 32 - 1),
    mtime: Math.floor(time / 1000),
    mtimeNsec: Number(/\.(\d{1,9})/.exec(text(row, "modtime"))?.[1].padEnd(9, "0") ?? 0),
    size: type === S_IFREG ? count(row, "size") : type === S_IFLNK ? linkName.length : 0,
    rdev: type === S_IFCHR || type === S_IFBLK ? deviceNumber(count(row, "devMajor"), count(row, "devMinor")) : 0,
    target: type === S_IFLNK ? linkName : undefined,
    link: type === 0 ? linkName : undefined,
    xattrs: names.length
      ? new Map(names.map((name) => [toByteString(name), Buffer.from(text(xattrs, name), "base64")]))
      : undefined,
  };
}

function parseRows(json: Buffer): Row[] {
  // Three bytes of JSON can make an object, so they are counted before they are made.
  let objects = 0;
  for (const opener of "{[")
    for (let at = json.indexOf(opener); at >= 0; at = json.indexOf(opener, at + 1))
      checkLimit("entries", ++objects, "entries in an eStargz layer");
  let toc: { version?: unknown; entries?: unknown };
  try {
    toc = JSON.parse(json.toString());
  } catch {
    throw malformed("the table of contents is not JSON");
  }
  const rows = toc?.entries ?? [];
  if (toc?.version !== 1 || !Array.isArray(rows) || !rows.every((row) => typeof row === "object" && row)) {
    throw malformed("the table of contents is not a list of entries of version 1");
  }
  return rows;
}

interface Piece {
  offset: number;
  innerOffset: number;
  size: number;
  deviceOffset: number;
  digest: Buffer;
}

/** Pieces at one offset share a gzip member, which ends before the next offset does. */
function extentsOf(pieces: Piece[], dataEnd: number): ExtentTable {
  const builder = new ExtentTableBuilder();
  for (let i = 0; i < pieces.length; ) {
    const { offset } = pieces[i];
    let [end, size] = [i, 0];
    for (; pieces[end]?.offset === offset; end++) size = Math.max(size, pieces[end].innerOffset + pieces[end].size);
    const gap = (pieces[end]?.offset ?? dataEnd) - offset;
    if (gap <= 0) throw malformed("the entries are not in the order of their data");
    builder.addUnit({ codec: Codec.gzip, storedOffset: offset, storedSize: Math.min(gap, LIMITS.unitBytes), size });
    for (; i < end; i++)
      builder.addExtent(pieces[i].deviceOffset, pieces[i].size, pieces[i].digest, pieces[i].innerOffset);
  }
  return builder.finish("sha256");
}

/** Reads a table of contents whose digest has been checked. `dataEnd` is its offset in the layer. */
export function readToc(json: Buffer, dataEnd: number): EstargzLayer {
  const rows = parseRows(json);
  const entries: EstargzLayer["entries"] = [];
  const pieces: Piece[] = [];
  let [hinted, deviceSize] = [0, 0];
  for (let i = 0; i < rows.length; ) {
    const entry = { ...entryOf(rows[i]), deviceOffset: deviceSize };
    const fileSize = entry.target === undefined ? entry.size : 0;
    checkLimit("fileBytes", fileSize, "bytes in a file");
    if (fileSize === 0) i++;
    // The entry is the file's first chunk, and entries of the type "chunk" follow.
    for (let done = 0; done < fileSize; i++) {
      const row = rows[i];
      const size = (row && count(row, "chunkSize")) || fileSize - done;
      if (!row || (done > 0 && row.type !== "chunk") || count(row, "chunkOffset") !== done || done + size > fileSize) {
        throw malformed("a file's chunks do not add up");
      }
      const digest = /^sha256:([0-9a-f]{64})$/.exec(
        text(row, "chunkDigest") || (size === fileSize ? text(row, "digest") : ""),
      );
      if (!digest)
        throw new LazuliError("UNSUPPORTED", "an eStargz chunk has no SHA-256 digest, so cannot be verified");
      const [offset, innerOffset] = [count(row, "offset"), count(row, "innerOffset")];
      pieces.push({
        offset,
        innerOffset,
        size,
        deviceOffset: deviceSize + done,
        digest: Buffer.from(digest[1], "hex"),
      });
      done += size;
    }
    deviceSize += alignUp(fileSize, PAGE);
    if (deviceSize >= 2 ** 40) throw new LazuliError("LIMIT", "an eStargz layer holds more than a terabyte");
    const name = entry.path.replace(/^\.?\//, "");
    if (name === LANDMARK) hinted = entries.length;
    else if (name !== NO_LANDMARK && name !== TOC_NAME) entries.push(entry);
  }
  return { entries, hinted, table: extentsOf(pieces, dataEnd), deviceSize };
}
