// The table behind a device: where each byte range is stored, how to decode it, and its digest.
// Every image format becomes this table, so the read path exists once.
import { LazuliError } from "../errors.js";
import { Codec } from "../native/codec.js";
import type { DigestAlgorithm } from "../native/digest.js";
import { struct, u32 } from "../native/struct.js";
import { checkLimit } from "./limits.js";

export { Codec };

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

type Column = Float64Array | Uint32Array | Uint8Array;
type Columns<Row> = Record<keyof Row, Column>;
type ColumnTypes<Row> = Record<keyof Row, new (length: number) => Column>;

const UNIT_COLUMNS: ColumnTypes<Unit> = {
  codec: Uint8Array,
  storedOffset: Float64Array,
  storedSize: Uint32Array,
  size: Uint32Array,
  bits: Uint8Array,
  windowOffset: Float64Array,
  windowSize: Uint32Array,
};
const EXTENT_COLUMNS: ColumnTypes<Extent> = {
  deviceOffset: Float64Array,
  size: Uint32Array,
  unit: Uint32Array,
  unitOffset: Uint32Array,
};
const UNIT_FIELDS = Object.keys(UNIT_COLUMNS) as (keyof Unit)[];
const DIGESTERS: DigestAlgorithm[] = ["sha256", "blake3"];
const DIGEST_SIZE = 32;
const VERSION = 1;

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

/** The first index below `count` of which `reached` is true, or `count`. Once true, it must stay so. */
export function firstIndex(count: number, reached: (index: number) => boolean): number {
  let low = 0;
  for (let high = count; low < high; ) {
    const middle = (low + high) >>> 1;
    if (reached(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

/** The first extent that ends after `offset`, or the count of extents if there is none. */
export function extentAt({ extents: { deviceOffset, size } }: ExtentTable, offset: number): number {
  return firstIndex(size.length, (extent) => deviceOffset[extent] + size[extent] > offset);
}

/** The first extent of `unit`, or the count of extents for the unit after the last. */
export function firstExtentOf({ units, extents }: ExtentTable, unit: number): number {
  if (units.size.length === extents.size.length) return unit;
  return firstIndex(extents.size.length, (extent) => extents.unit[extent] >= unit);
}

function makeColumns<Row>(types: ColumnTypes<Row>, length: number, from?: Columns<Row>): Columns<Row> {
  const columns = {} as Columns<Row>;
  for (const name in types) {
    columns[name] = new types[name](length);
    if (from) columns[name].set(from[name].subarray(0, length));
  }
  return columns;
}

function setCell(column: Column, row: number, value: number): void {
  // Columns start as zeros, and one that stays so takes no memory.
  if (value !== 0) column[row] = value;
  if (column[row] !== value || value < 0 || value >= 2 ** 48) throw malformed(`the number ${value} is out of range`);
}

/** Collects a table in order: a unit, then its extents. */
export class ExtentTableBuilder {
  #units = makeColumns<Unit>(UNIT_COLUMNS, 64);
  #extents = makeColumns<Extent>(EXTENT_COLUMNS, 64);
  #digests = Buffer.allocUnsafe(64 * DIGEST_SIZE);
  #unitCount = 0;
  #extentCount = 0;

  addUnit(unit: Pick<Unit, "codec" | "storedOffset" | "storedSize" | "size"> & Partial<Unit>): void {
    const row = this.#unitCount++;
    if (row === this.#units.size.length) this.#units = makeColumns<Unit>(UNIT_COLUMNS, 2 * row, this.#units);
    for (const name of UNIT_FIELDS) setCell(this.#units[name], row, unit[name] ?? 0);
  }

  /** Adds an extent to the latest unit. */
  addExtent(deviceOffset: number, size: number, digest: Uint8Array, unitOffset = 0): void {
    const row = this.#extentCount++;
    if (row === this.#extents.size.length) {
      this.#extents = makeColumns<Extent>(EXTENT_COLUMNS, 2 * row, this.#extents);
      this.#digests = Buffer.concat([this.#digests], 2 * row * DIGEST_SIZE);
    }
    this.#digests.set(digest, row * DIGEST_SIZE);
    setCell(this.#extents.deviceOffset, row, deviceOffset);
    setCell(this.#extents.size, row, size);
    setCell(this.#extents.unit, row, this.#unitCount - 1);
    setCell(this.#extents.unitOffset, row, unitOffset);
  }

  finish(digester: DigestAlgorithm, windows: Buffer = Buffer.alloc(0)): ExtentTable {
    return validate({
      digester,
      units: makeColumns<Unit>(UNIT_COLUMNS, this.#unitCount, this.#units),
      extents: makeColumns<Extent>(EXTENT_COLUMNS, this.#extentCount, this.#extents),
      digests: this.#digests.subarray(0, this.#extentCount * DIGEST_SIZE),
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
  checkLimit("deviceBytes", end, "bytes in a blob once decompressed");
  if (unit !== units.size.length - 1) throw malformed("a unit has no extent");
  return table;
}

const Header = struct({ version: u32, digester: u32, units: u32, extents: u32, windowBytes: u32 });

/**
 * A value is stored as its difference from a guess, which is mostly right and then costs one zero byte.
 * A guess uses only earlier rows and earlier columns.
 */
function eachColumn({ units, extents }: ExtentTable, visit: (column: Column, guess: (i: number) => number) => void) {
  const none = () => 0;
  const after = (offsets: Column, sizes: Column) => (i: number) => (i ? offsets[i - 1] + sizes[i - 1] : 0);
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
  const cells = units.size.length * UNIT_FIELDS.length + extents.size.length * Object.keys(extents).length;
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
    units: makeColumns<Unit>(UNIT_COLUMNS, header.units),
    extents: makeColumns<Extent>(EXTENT_COLUMNS, header.extents),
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
      setCell(column, i, guess(i) + (zigzag % 2 ? -(zigzag + 1) / 2 : zigzag / 2));
    }
  });
  return validate(table);
}
