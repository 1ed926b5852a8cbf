// As much of 64-bit little-endian ELF as says what the dynamic loader will read.
import { i64, struct, u16, u32, u64 } from "../native/struct.js";

const MAGIC = "\x7fELF\x02\x01";
const Header = struct({ ident: 32, segmentsAt: u64, middle: 14, segmentSize: u16, segmentCount: u16 });
const ProgramHeader = struct({ type: u32, flags: u32, offset: u64, address: u64, physical: 8, size: u64, rest: 16 });
const DynamicEntry = struct({ tag: i64, value: u64 });

export const SEGMENT = { load: 1, dynamic: 2, interpreter: 3 } as const;
export const SEGMENT_FLAG = { execute: 1, write: 2 } as const;

export const TAG = {
  needed: 1,
  pltRelocationsSize: 2,
  hash: 4,
  strings: 5,
  symbols: 6,
  relocations: 7,
  relocationsSize: 8,
  stringsSize: 10,
  init: 12,
  fini: 13,
  rpath: 15,
  pltRelocations: 23,
  runpath: 29,
  packedRelocationsSize: 35,
  packedRelocations: 36,
  gnuHash: 0x6ffffef5,
  versions: 0x6ffffff0,
} as const;

export type Segment = ReturnType<typeof ProgramHeader.read>;

/** The program headers, given the first bytes of a file. None, if it is no such ELF file. */
export function readSegments(start: Buffer): Segment[] {
  if (start.length < Header.size || start.toString("latin1", 0, MAGIC.length) !== MAGIC) return [];
  const { segmentsAt, segmentSize, segmentCount } = Header.read(start);
  if (segmentSize !== ProgramHeader.size || segmentsAt + segmentCount * segmentSize > start.length) return [];
  return Array.from({ length: segmentCount }, (_, i) => ProgramHeader.read(start, segmentsAt + i * segmentSize));
}

/** The values of each tag in the dynamic segment. */
export function readDynamic(bytes: Buffer): Map<number, number[]> {
  const tags = new Map<number, number[]>();
  for (let at = 0; at + DynamicEntry.size <= bytes.length; at += DynamicEntry.size) {
    const { tag, value } = DynamicEntry.read(bytes, at);
    if (tag === 0) break;
    tags.set(tag, [...(tags.get(tag) ?? []), value]);
  }
  return tags;
}

/** Where in the file the byte at `address` of the loaded image lies. */
export function fileOffset(segments: Segment[], address: number): number | undefined {
  const holder = segments.find((s) => s.type === SEGMENT.load && s.address <= address && address < s.address + s.size);
  return holder && holder.offset + address - holder.address;
}
