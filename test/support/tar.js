// Builds tar archives from lists of entries, with none of Lazuli's own code.

const TYPES = { file: "0", link: "1", symlink: "2", char: "3", block: "4", directory: "5", fifo: "6" };

const bytesOf = (value) => (Buffer.isBuffer(value) ? value : Buffer.from(value));
export const padded = (bytes) => Buffer.concat([bytes, Buffer.alloc(-bytes.length & 511)]);
export const END_BLOCKS = Buffer.alloc(1024);

/** One header block. A number too large for octal is written in GNU's base 256. */
export function tarHeader({ name, type, size = 0, mode = 0o644, uid = 0, gid = 0, mtime = 0, ...more }) {
  const { linkName = "", major = 0, minor = 0, magic = "ustar\x0000", patch } = more;
  const header = Buffer.alloc(512);
  const number = (value, offset, width) => {
    if (value < 8 ** (width - 1)) return header.write(value.toString(8).padStart(width - 1, "0"), offset);
    header.writeUIntBE(value, offset + width - 6, 6);
    header[offset] = 0x80;
  };
  bytesOf(name).copy(header, 0, 0, 100);
  bytesOf(linkName).copy(header, 157, 0, 100);
  for (const [i, value] of [mode, uid, gid].entries()) number(value, 100 + 8 * i, 8);
  number(size, 124, 12);
  number(mtime, 136, 12);
  number(major, 329, 8);
  number(minor, 337, 8);
  header.write(`        ${type}`, 148);
  header.write(magic, 257);
  patch?.(header);
  const sum = header.reduce((total, byte) => total + byte, 0);
  header.write(`${sum.toString(8).padStart(6, "0")}\0`, 148);
  return header;
}

/** An entry whose data is `body`: a PAX header (x, g) or a GNU long name (L, K). */
function metaEntry(type, body) {
  return Buffer.concat([tarHeader({ name: "meta", type, size: body.length }), padded(body)]);
}

/** A PAX header with these `[key, value]` pairs; of type "g", a global one. */
export function paxHeader(records, type = "x") {
  const lines = records.map(([key, value]) => {
    const rest = Buffer.concat([Buffer.from(` ${key}=`), bytesOf(value), Buffer.from("\n")]);
    let length = rest.length;
    while (length !== rest.length + String(length).length) length = rest.length + String(length).length;
    return Buffer.concat([Buffer.from(String(length)), rest]);
  });
  return metaEntry(type, Buffer.concat(lines));
}

/**
 * `{ path, data }` is a file, `{ path, target }` a symlink, `{ path, link }` a hardlink, and a `path` that ends in "/"
 * a directory; `type` names any other ("fifo", or "char" and "block" with `major` and `minor`). Optional: `mode`,
 * `uid`, `gid`, `mtime` (a number, or text such as "1.5"), `xattrs` (an object), `pax` (more records, as pairs), and
 * `gnu` for GNU long names. Text may be a Buffer. A Buffer in place of an entry goes into the archive as it is.
 */
export function tarEntry(entry) {
  if (Buffer.isBuffer(entry)) return entry;
  const { path, data = "", target, link, mtime = 1_600_000_000, xattrs = {}, pax = [], gnu, ...fields } = entry;
  const [name, linkName, body] = [path, target ?? link ?? "", data].map(bytesOf);
  const implied = target ? "symlink" : link ? "link" : name.at(-1) === 0x2f ? "directory" : "file";
  const type = entry.type ?? implied;
  const records = [...Object.entries(xattrs).map(([key, value]) => [`SCHILY.xattr.${key}`, value]), ...pax];
  if (typeof mtime === "string") records.push(["mtime", mtime]);
  const parts = [];
  for (const [text, key, gnuType] of [
    [name, "path", "L"],
    [linkName, "linkpath", "K"],
  ]) {
    if (text.length <= 100) continue;
    if (gnu) parts.push(metaEntry(gnuType, Buffer.concat([text, Buffer.alloc(1)])));
    else records.push([key, text]);
  }
  if (records.length > 0) parts.push(paxHeader(records));
  const header = tarHeader({
    mode: type === "directory" ? 0o755 : 0o644,
    size: body.length,
    ...fields,
    ...(gnu && { magic: "ustar  \0" }),
    name,
    linkName,
    type: TYPES[type] ?? type,
    mtime: typeof mtime === "string" ? 0 : mtime,
  });
  return Buffer.concat([...parts, header, padded(body)]);
}

export function makeTar(entries) {
  return Buffer.concat([...entries.map(tarEntry), END_BLOCKS]);
}
