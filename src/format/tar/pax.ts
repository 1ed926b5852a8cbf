// PAX extended headers: records that replace or add to the fields of the next entry.
import { LazuliError } from "../../errors.js";
import type { ByteString } from "../tree.js";

export type PaxRecords = Map<ByteString, ByteString>;

export const PAX_XATTR_PREFIX = "SCHILY.xattr.";

const malformed = (defect: string) => new LazuliError("MALFORMED", `tar: a PAX header holds ${defect}`);

/** Reads records of the form `LENGTH KEY=VALUE\n`. A value may hold any byte. */
export function parsePax(bytes: Buffer): PaxRecords {
  const text = bytes.toString("latin1");
  const records: PaxRecords = new Map();
  const sparseMap: string[] = [];
  for (let at = 0; at < text.length; ) {
    const space = text.indexOf(" ", at);
    const equals = text.indexOf("=", space);
    const end = at + Number(text.slice(at, space));
    if (space <= at || equals <= space + 1 || !(equals < end) || text[end - 1] !== "\n") {
      throw malformed("a broken record");
    }
    // A slice of `text` would keep the whole header in memory for as long as the tree holds that name.
    const key = bytes.toString("latin1", space + 1, equals);
    const value = bytes.toString("latin1", equals + 1, end - 1);
    // The first sparse format repeats these two keys; the second lists the same numbers in one record.
    if (key === "GNU.sparse.offset" || key === "GNU.sparse.numbytes") sparseMap.push(value);
    else records.set(key, value);
    at = end;
  }
  if (sparseMap.length > 0) records.set("GNU.sparse.map", sparseMap.join(","));
  return records;
}

export function paxNumber(text: string): number {
  if (!/^\d{1,19}$/.test(text)) throw malformed("something else in place of a number");
  return Number(text);
}

/** Reads `SECONDS[.FRACTION]` exactly, to the nanosecond. */
export function paxTime(text: string): { mtime: number; mtimeNsec: number } {
  const match = /^(-?)(\d{1,19})(?:\.(\d*))?$/.exec(text);
  if (!match) throw malformed("something else in place of a time");
  const seconds = Number(match[2]);
  const nanoseconds = Number((match[3] ?? "").slice(0, 9).padEnd(9, "0"));
  if (!match[1]) return { mtime: seconds, mtimeNsec: nanoseconds };
  return nanoseconds ? { mtime: -seconds - 1, mtimeNsec: 1e9 - nanoseconds } : { mtime: 0 - seconds, mtimeNsec: 0 };
}

export function paxXattrs(records: PaxRecords): Map<ByteString, Buffer> | undefined {
  let xattrs: Map<ByteString, Buffer> | undefined;
  for (const [key, value] of records) {
    if (!key.startsWith(PAX_XATTR_PREFIX)) continue;
    xattrs ??= new Map();
    xattrs.set(key.slice(PAX_XATTR_PREFIX.length), Buffer.from(value, "latin1"));
  }
  return xattrs;
}
