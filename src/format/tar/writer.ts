// Writes ustar headers, with a PAX header before any entry that they cannot hold exactly.
import { alignUp } from "../../native/struct.js";
import { type ByteString, S_IFMT, S_IFREG } from "../tree.js";
import { TAR_FIELDS as F, TAR_BLOCK, TAR_TYPES, type TarField, tarChecksum } from "./header.js";
import { PAX_XATTR_PREFIX } from "./pax.js";
import type { Entry } from "./reader.js";

const TYPE_FLAGS = new Map(Object.entries(TAR_TYPES).map(([flag, type]) => [type, flag]));
const ZEROS = Buffer.alloc(2 * TAR_BLOCK);

export const TAR_END = ZEROS;

/** What follows `size` bytes of data. */
export function tarPadding(size: number): Buffer {
  return ZEROS.subarray(0, alignUp(size, TAR_BLOCK) - size);
}

/** Whether tar has a type for `mode`. It has none for a socket. */
export function fitsTar(mode: number): boolean {
  return TYPE_FLAGS.has(mode & S_IFMT);
}

function paxRecord(key: ByteString, value: ByteString): ByteString {
  const rest = ` ${key}=${value}\n`;
  // The length counts its own digits.
  return `${rest.length + String(rest.length + String(rest.length).length).length}${rest}`;
}

function paxTimeText(seconds: number, nanoseconds: number): string {
  if (nanoseconds === 0) return String(seconds);
  const [whole, fraction] = seconds < 0 ? [`-${-seconds - 1}`, 1e9 - nanoseconds] : [seconds, nanoseconds];
  return `${whole}.${String(fraction).padStart(9, "0")}`;
}

type Fields = Partial<Record<keyof typeof F, number | ByteString>>;

function fits(value: number | ByteString, [, width]: TarField): boolean {
  return typeof value === "string" ? value.length <= width : value >= 0 && value < 8 ** (width - 1);
}

/** A number that does not fit its field is left at zero, and text is cut. */
function ustarHeader(fields: Fields): Buffer {
  const header = Buffer.alloc(TAR_BLOCK);
  const put = (value: number | ByteString, field: TarField) => {
    const digits = (number: number) => (fits(number, field) ? number : 0).toString(8).padStart(field[1] - 1, "0");
    header.write(typeof value === "string" ? value : digits(value), ...field, "latin1");
  };
  const all = { mode: 0, uid: 0, gid: 0, mtime: 0, magic: "ustar\x0000", ...fields };
  for (const [name, value] of Object.entries(all)) put(value, F[name as keyof typeof F]);
  put(tarChecksum(header), F.checksum);
  return header;
}

/** All the bytes that go before the data of `entry`. */
export function tarHeader(entry: Entry): Buffer {
  const { path: name, uid, gid, mtime, mtimeNsec, rdev, link } = entry;
  const linkName = link ?? entry.target ?? "";
  const size = link === undefined && (entry.mode & S_IFMT) === S_IFREG ? entry.size : 0;
  const header = ustarHeader({
    ...{ name, linkName, uid, gid, size, mtime },
    mode: entry.mode & 0o7777,
    type: link === undefined ? (TYPE_FLAGS.get(entry.mode & S_IFMT) as string) : "1",
    major: (rdev >>> 8) & 0xfff,
    minor: (rdev & 0xff) | ((rdev >>> 12) & 0xfff00),
  });
  let records = "";
  const overflows = [
    ["path", name, F.name],
    ["linkpath", linkName, F.linkName],
    ["uid", uid, F.uid],
    ["gid", gid, F.gid],
    ["size", size, F.size],
  ] as const;
  for (const [key, value, field] of overflows) if (!fits(value, field)) records += paxRecord(key, String(value));
  if (mtimeNsec > 0 || !fits(mtime, F.mtime)) records += paxRecord("mtime", paxTimeText(mtime, mtimeNsec));
  for (const [key, value] of entry.xattrs ?? []) records += paxRecord(PAX_XATTR_PREFIX + key, value.toString("latin1"));
  if (records === "") return header;
  const extended = ustarHeader({ name: "PaxHeader", type: "x", size: records.length });
  return Buffer.concat([extended, Buffer.from(records, "latin1"), tarPadding(records.length), header]);
}
