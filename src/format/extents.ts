// The table behind a device: where each byte range is stored, how to decode it, and its digest.
// Every image format becomes this table, so the read path exists once.
import { LazuliError } from "../errors.js";
import type { DigestAlgorithm } from "../native/digest.js";
import { checkLimit } from "./limits.js";
import { struct, u32 } from "./struct.js";

export const Codec = {
  none: 0,
  /** One or more frames. */
  zstd: 1,
  /** A bare LZ4 block. */
  lz4_block: 2,
  /** Gzip from the start of a member. The stored bytes may hold more than the unit's size. */
  gzip: 3,
  /** Gzip from a deflate block boundary, given the window before it. It may run on into later members. */
  zran: 4,
} as const;

/** Stored bytes that decode on their own. Units are in stored order, and `zran` units may overlap. */
export interface Unit {
  codec: number;
  storedOffset: number;
  storedSize: number;
  /** Bytes to decode: up to the end of the unit's last extent. */
  size: number;
  /** zran: how many high bits of the first stored byte belong to the block; 0 means all eight. */
  bits: number;
  /** zran: raw bytes in the table's `windows` if it has any, else one zstd frame in the index's blob. */
  windowOffset: number;
  windowSize: number;
}

/** A range of the device with a digest of its own. Extents ascend without overlap; gaps read as zeros. */
export interface Extent {
  deviceOffset: number;
  size: number;
  /** Ascends with the extents, leaving no unit out. */
  unit: number;
  /** Where the extent starts in its unit's decoded bytes. */
  unitOffset: number;
}

const UNIT_COLUMNS = ["codec", "storedOffset", "storedSize", "size", "bits", "windowOffset", "windowSize"] as const;
const EXTENT_COLUMNS = ["deviceOffset", "size", "unit", "unitOffset"] as const;
const DIGESTERS: DigestAlgorithm[] = ["sha256", "blake3"];
const DIGEST_SIZE = 32;
const VERSION = 1;

type Columns<Row> = Record<keyof Row, Float64Array>;

export interface ExtentTable {
  digester: DigestAlgorithm;
  units: Columns<Unit>;
  extents: Columns<Extent>;
  /** 32 bytes per extent. */
  digests: Buffer;
  windows: Buffer;
}

export function extentDigest(table: ExtentTable, extent: number): Buffer {
  return table.digests.subarray(extent * DIGEST_SIZE, (extent + 1) * DIGEST_SIZE);
}

/** The first extent that ends after `offset`, or the count of extents if there is none. */
export function extentAt({ extents }: ExtentTable, offset: number): number {
  let low = 0;
  for (let high = extents.size.length; low < high; ) {
    const middle = (low + high) >>> 1;
    if (extents.deviceOffset[middle] + extents.size[middle] > offset) high = middle;
    else low = middle + 1;
  }
  return low;
}

function mapColumns<K extends string, T>(names: readonly K[], make: (name: K) => T): Record<K, T> {
  return Object.fromEntries(names.map((name) => [name, make(name)])) as Record<K, T>;
}

/** Collects a table in order: a unit, then its extents. */
export class ExtentTableBuilder {
  readonly #units = mapColumns(UNIT_COLUMNS, (): number[] => []);
  readonly #extents = mapColumns(EXTENT_COLUMNS, (): number[] => []);
  #digests = Buffer.allocUnsafe(64 * DIGEST_SIZE);

  addUnit(unit: Pick<Unit, "codec" | "storedOffset" | "storedSize" | "size"> & Partial<Unit>): void {
    for (const name of UNIT_COLUMNS) this.#units[name].push(unit[name] ?? 0);
  }

  /** Adds an extent to the latest unit. */
  addExtent(deviceOffset: number, size: number, digest: Uint8Array, unitOffset = 0): void {
    const at = this.#extents.size.length * DIGEST_SIZE;
    if (at === this.#digests.length) this.#digests = Buffer.concat([this.#digests], 2 * at);
    this.#digests.set(digest, at);
    this.#extents.deviceOffset.push(deviceOffset);
    this.#extents.size.push(size);
    this.#extents.unit.push(this.#units.size.length - 1);
    this.#extents.unitOffset.push(unitOffset);
  }

  finish(digester: DigestAlgorithm, windows: Buffer = Buffer.alloc(0)): ExtentTable {
    return validate({
      digester,
      units: mapColumns(UNIT_COLUMNS, (name) => Float64Array.from(this.#units[name])),
      extents: mapColumns(EXTENT_COLUMNS, (name) => Float64Array.from(this.#extents[name])),
      digests: this.#digests.subarray(0, this.#extents.size.length * DIGEST_SIZE),
      windows,
    });
  }
}

const malformed = (defect: string) => new LazuliError("MALFORMED", `extent table: ${defect}`);

function validate(table: ExtentTable): ExtentTable {
  const { units, extents, windows } = table;
  checkLimit("extents", extents.size.length, "extents in a blob");
  for (let i = 0; i < units.size.length; i++) {
    checkLimit("unitBytes", Math.max(units.size[i], units.storedSize[i], units.windowSize[i]), "bytes in a chunk");
    if (units.codec[i] > Codec.zran || units.bits[i] > 7) throw malformed(`unit ${i} has an unknown encoding`);
    if (units.storedSize[i] === 0) throw malformed(`unit ${i} is empty`);
    if (i > 0 && units.storedOffset[i] < units.storedOffset[i - 1]) throw malformed(`unit ${i} is out of order`);
    if (windows.length > 0 && units.windowOffset[i] + units.windowSize[i] > windows.length) {
      throw malformed(`the window of unit ${i} is out of range`);
    }
  }
  let end = 0;
  let unit = -1;
  for (let i = 0; i < extents.size.length; i++) {
    const step = extents.unit[i] - unit;
    unit += step;
    if (step < 0 || step > 1 || extents.deviceOffset[i] < end) throw malformed(`extent ${i} is out of order`);
    if (extents.size[i] === 0 || !(extents.unitOffset[i] + extents.size[i] <= units.size[unit])) {
      throw malformed(`extent ${i} does not lie in its unit`);
    }
    end = extents.deviceOffset[i] + extents.size[i];
  }
  if (unit !== units.size.length - 1) throw malformed("a unit has no extent");
  return table;
}

const Header = struct({ version: u32, digester: u32, units: u32, extents: u32, windowBytes: u32 });

/**
 * A value is stored as its difference from a guess, which is mostly right and then costs one zero byte.
 * A guess uses only earlier rows and earlier columns.
 */
function eachColumn(
  { units, extents }: ExtentTable,
  visit: (column: Float64Array, guess: (i: number) => number) => void,
) {
  const none = () => 0;
  const after = (offsets: Float64Array, sizes: Float64Array) => (i: number) => (i ? offsets[i - 1] + sizes[i - 1] : 0);
  for (const name of ["codec", "storedSize", "size", "bits", "windowSize"] as const) visit(units[name], none);
  visit(units.storedOffset, after(units.storedOffset, units.storedSize));
  visit(units.windowOffset, after(units.windowOffset, units.windowSize));
  visit(extents.unit, (i) => (i ? extents.unit[i - 1] + 1 : 0));
  const oneEach = extents.size.length === units.size.length;
  visit(extents.size, oneEach ? (i) => units.size[i] : none);
  const unitEnd = after(extents.unitOffset, extents.size);
  visit(extents.unitOffset, (i) => (i && extents.unit[i] === extents.unit[i - 1] ? unitEnd(i) : 0));
  const deviceEnd = after(extents.deviceOffset, extents.size);
  visit(extents.deviceOffset, (i) => Math.ceil(deviceEnd(i) / 4096) * 4096);
}

/** The header, the digests, the windows, then each column as zigzag varints. Its SHA-256 names the device. */
export function encodeExtentTable(table: ExtentTable): Buffer {
  const { units, extents, digests, windows } = table;
  const cells = units.size.length * UNIT_COLUMNS.length + extents.size.length * EXTENT_COLUMNS.length;
  const varints = Buffer.allocUnsafe(8 * cells);
  let at = 0;
  eachColumn(table, (column, guess) => {
    for (let i = 0; i < column.length; i++) {
      const difference = column[i] - guess(i);
      let rest = difference < 0 ? -2 * difference - 1 : 2 * difference;
      for (; rest >= 128; rest = Math.floor(rest / 128)) varints[at++] = (rest % 128) | 128;
      varints[at++] = rest;
    }
  });
  const header = Header.encode({
    version: VERSION,
    digester: DIGESTERS.indexOf(table.digester),
    units: units.size.length,
    extents: extents.size.length,
    windowBytes: windows.length,
  });
  return Buffer.concat([header, digests, windows, varints.subarray(0, at)]);
}

export function decodeExtentTable(bytes: Buffer): ExtentTable {
  if (bytes.length < Header.size) throw malformed("it is cut short");
  const header = Header.read(bytes);
  const digester = DIGESTERS[header.digester];
  if (header.version !== VERSION || !digester) {
    throw new LazuliError("UNSUPPORTED", `extent table of version ${header.version}`, { remedy: "Upgrade Lazuli." });
  }
  const digestsEnd = Header.size + header.extents * DIGEST_SIZE;
  let at = digestsEnd + header.windowBytes;
  if (at > bytes.length || header.units > header.extents) throw malformed("its counts do not fit its size");
  const table: ExtentTable = {
    digester,
    units: mapColumns(UNIT_COLUMNS, () => new Float64Array(header.units)),
    extents: mapColumns(EXTENT_COLUMNS, () => new Float64Array(header.extents)),
    digests: bytes.subarray(Header.size, digestsEnd),
    windows: bytes.subarray(digestsEnd, at),
  };
  eachColumn(table, (column, guess) => {
    for (let i = 0; i < column.length; i++) {
      let zigzag = 0;
      for (let scale = 1, byte = 128; byte >= 128; scale *= 128) {
        if (at >= bytes.length || scale > 2 ** 49) throw malformed("a number is cut short or too long");
        byte = bytes[at++];
        zigzag += (byte & 127) * scale;
      }
      const value = guess(i) + (zigzag % 2 ? -(zigzag + 1) / 2 : zigzag / 2);
      if (!(value >= 0 && value < 2 ** 48)) throw malformed("a number is out of range");
      column[i] = value;
    }
  });
  return validate(table);
}
