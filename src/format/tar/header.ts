// The 512-byte tar header.
import { LazuliError } from "../../errors.js";
import { type ByteString, S_IFBLK, S_IFCHR, S_IFDIR, S_IFIFO, S_IFLNK, S_IFREG } from "../tree.js";

export const TAR_BLOCK = 512;

export type TarField = readonly [offset: number, size: number];

/** The fields of a ustar header. GNU headers keep other things where `prefix` is. */
export const TAR_FIELDS = {
  name: [0, 100],
  mode: [100, 8],
  uid: [108, 8],
  gid: [116, 8],
  size: [124, 12],
  mtime: [136, 12],
  checksum: [148, 8],
  type: [156, 1],
  linkName: [157, 100],
  magic: [257, 8],
  major: [329, 8],
  minor: [337, 8],
  prefix: [345, 155],
} as const satisfies Record<string, TarField>;

export const GNU_MAGIC = "ustar  ";

/** The `S_IFMT` bits for each type flag that stands for a file. */
export const TAR_TYPES: Readonly<Record<string, number | undefined>> = {
  0: S_IFREG,
  2: S_IFLNK,
  3: S_IFCHR,
  4: S_IFBLK,
  5: S_IFDIR,
  6: S_IFIFO,
};

export function tarText(header: Buffer, [offset, size]: TarField): ByteString {
  let end = offset;
  while (end < offset + size && header[end] !== 0) end++;
  return end === offset ? "" : header.toString("latin1", offset, end);
}

/** Reads octal digits or, if the first bit is set, GNU's big-endian two's complement. */
export function tarNumber(header: Buffer, [offset, size]: TarField): number {
  const end = offset + size;
  let at = offset;
  let value = 0;
  if (header[at] & 0x80) {
    for (value = (header[at++] << 25) >> 25; at < end; at++) value = value * 256 + header[at];
    return value;
  }
  while (at < end && (header[at] === 0x20 || header[at] === 0)) at++;
  for (; at < end && header[at] >= 0x30 && header[at] <= 0x37; at++) value = value * 8 + header[at] - 0x30;
  if (at < end && header[at] !== 0x20 && header[at] !== 0) {
    throw new LazuliError("MALFORMED", "tar: a header holds a number that is not octal");
  }
  return value;
}

/** The sum of a header's bytes, with spaces for its checksum field. Some old programs summed signed bytes. */
export function tarChecksum(header: Buffer, signed = false): number {
  const bytes = signed ? new Int8Array(header.buffer, header.byteOffset, TAR_BLOCK) : header;
  const [offset, size] = TAR_FIELDS.checksum;
  let sum = size * 0x20;
  for (let i = 0; i < offset; i++) sum += bytes[i];
  for (let i = offset + size; i < TAR_BLOCK; i++) sum += bytes[i];
  return sum;
}

export function isTarHeader(header: Buffer): boolean {
  if (header.length < TAR_BLOCK) return false;
  const stated = Number.parseInt(tarText(header, TAR_FIELDS.checksum), 8);
  return stated === tarChecksum(header) || stated === tarChecksum(header, true);
}

/** A GNU header with a short name, owned by root and dated 1970. */
export function plainTarHeader(name: string, size: number, mode = 0o444, type = "0"): Buffer {
  const header = Buffer.alloc(TAR_BLOCK);
  const octal = (value: number, [offset, width]: TarField) =>
    header.write(value.toString(8).padStart(width - 1, "0"), offset);
  header.write(name, ...TAR_FIELDS.name);
  header.write(type, ...TAR_FIELDS.type);
  header.write(GNU_MAGIC, ...TAR_FIELDS.magic);
  for (const field of [TAR_FIELDS.uid, TAR_FIELDS.gid, TAR_FIELDS.mtime]) octal(0, field);
  octal(mode, TAR_FIELDS.mode);
  if (size < 8 ** 11) octal(size, TAR_FIELDS.size);
  else {
    header[TAR_FIELDS.size[0]] = 0x80;
    header.writeUIntBE(size, TAR_FIELDS.size[0] + 6, 6);
  }
  octal(tarChecksum(header), TAR_FIELDS.checksum);
  return header;
}
