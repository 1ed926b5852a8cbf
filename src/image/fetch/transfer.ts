// One range request for a run of units. Each is decoded, verified and stored as soon as its bytes are there.
import { hasCode, LazuliError } from "../../errors.js";
import { Codec, type ExtentTable, firstExtentOf } from "../../format/extents.js";
import { checkLimit } from "../../format/limits.js";
import { decodeUnit } from "../../native/decode.js";
import { zstdDecompress } from "../../native/zstd.js";
import { readBytes } from "../../oci/manifest.js";
import { matches, paddedEnd } from "../cache/store.js";
import type { Device } from "../device.js";

const WINDOW = 32 * 1024;
const STAGING = 2 ** 20;

/** Used only within one synchronous call, so all transfers share them. */
const shared = { staging: Buffer.alloc(0), decoded: Buffer.alloc(0), window: Buffer.allocUnsafeSlow(WINDOW) };

function scratch(name: "staging" | "decoded", size: number): Buffer {
  if (size > STAGING) return Buffer.allocUnsafe(size);
  if (shared[name].length === 0) shared[name] = Buffer.allocUnsafeSlow(STAGING);
  return shared[name];
}

export interface TransferEvents {
  /** Whether to decode a unit as it comes. */
  wants(unit: number): boolean;
  /** Takes the others, which may be passed to `land` later. */
  setAside(unit: number, stored: Buffer): void;
  landed(units: number[]): void;
}

export class Transfer {
  readonly device: Device;
  readonly table: ExtentTable;
  readonly first: number;
  readonly end: number;
  /** Nobody waited for it when it was sent. */
  readonly background: boolean;
  /** The first unit that has not been dealt with. */
  next: number;
  /** Why some unit was not stored, although its bytes came. */
  damage: LazuliError | undefined;
  readonly #events: TransferEvents;
  /** The bytes of the blob from `#heldFrom` up to `#received`. */
  #held: Buffer[] = [];
  #heldFrom: number;
  #received: number;
  #windows: { bytes: Buffer; offset: number } | undefined;
  /** Verified extents that follow one another on the device, to be stored with one write. */
  #staged: { bytes: Buffer; first: number; end: number } | undefined;

  constructor(
    device: Device,
    table: ExtentTable,
    run: { first: number; end: number; background: boolean },
    events: TransferEvents,
  ) {
    this.device = device;
    this.table = table;
    this.first = this.next = run.first;
    this.end = run.end;
    this.background = run.background;
    this.#events = events;
    this.#heldFrom = this.#received = table.units.storedOffset[run.first];
  }

  /** The bytes that have to arrive before those of `unit` begin. */
  bytesBefore(unit: number): number {
    return this.table.units.storedOffset[unit] - this.#received;
  }

  async run(): Promise<void> {
    const { source, blob } = this.device.origin;
    let end = 0;
    for (let unit = this.first; unit < this.end; unit++) end = Math.max(end, this.#storedEnd(unit));
    const receive = (bytes: Buffer) => {
      this.#held.push(bytes);
      this.#received += bytes.length;
      this.#drain();
    };
    const options = { background: this.background };
    const outcomes = await Promise.allSettled([
      this.#fetchWindows(),
      source.readRange(blob, this.#received, end - this.#received, receive, options),
    ]);
    for (const outcome of outcomes) if (outcome.status === "rejected") throw outcome.reason;
  }

  async #fetchWindows(): Promise<void> {
    const { units, windows } = this.table;
    let [offset, end] = [Infinity, 0];
    for (let unit = this.first; unit < this.end && windows.length === 0; unit++) {
      if (units.windowSize[unit] === 0) continue;
      offset = Math.min(offset, units.windowOffset[unit]);
      end = Math.max(end, units.windowOffset[unit] + units.windowSize[unit]);
    }
    if (end === 0) {
      this.#windows = { bytes: windows, offset: 0 };
      return;
    }
    checkLimit("unitBytes", end - offset, "bytes of gzip windows in a row");
    const { source, windowBlob } = this.device.origin;
    const bytes = await readBytes(source, windowBlob, offset, end - offset, { background: this.background });
    this.#windows = { bytes, offset };
    this.#drain();
  }

  #storedEnd(unit: number): number {
    return this.table.units.storedOffset[unit] + this.table.units.storedSize[unit];
  }

  #isComplete(unit: number): boolean {
    return unit < this.end && this.#storedEnd(unit) <= this.#received;
  }

  #drain(): void {
    if (!this.#windows || !this.#isComplete(this.next)) return;
    const { storedOffset } = this.table.units;
    const held = this.#held.length === 1 ? this.#held[0] : Buffer.concat(this.#held);
    const landed: number[] = [];
    const aside = new Map<number, Buffer>();
    for (; this.#isComplete(this.next); this.next++) {
      const stored = held.subarray(
        storedOffset[this.next] - this.#heldFrom,
        this.#storedEnd(this.next) - this.#heldFrom,
      );
      if (!this.#events.wants(this.next)) aside.set(this.next, stored);
      else if (this.#take(this.next, stored)) landed.push(this.next);
    }
    this.#flush();
    const keepFrom = this.next < this.end ? Math.min(storedOffset[this.next], this.#received) : this.#received;
    this.#held = keepFrom < this.#received ? [held.subarray(keepFrom - this.#heldFrom)] : [];
    this.#heldFrom = keepFrom;
    this.#events.landed(landed);
    for (const [unit, stored] of aside) this.#events.setAside(unit, stored);
  }

  /** Stores a unit that was set aside. Returns whether it is right. */
  land(unit: number, stored: Buffer): boolean {
    const right = this.#take(unit, stored);
    this.#flush();
    return right;
  }

  /** Decodes a unit and stages its extents. Returns whether all of them are right. */
  #take(unit: number, stored: Buffer): boolean {
    const { table } = this;
    const { size, unitOffset } = table.extents;
    const [first, end] = [firstExtentOf(table, unit), firstExtentOf(table, unit + 1)];
    const unitSize = table.units.size[unit];
    // Most units are one extent, which is then decoded straight into its place.
    const inPlace = end === first + 1 && size[first] === unitSize;
    const decoded = inPlace ? this.#room(first) : scratch("decoded", unitSize).subarray(0, unitSize);
    try {
      decodeUnit(table.units.codec[unit], stored, decoded, this.#resume(unit));
    } catch (error) {
      if (!hasCode(error, "MALFORMED")) throw error;
      return this.#reject(unit, error);
    }
    for (let extent = first; extent < end; extent++) {
      const bytes = decoded.subarray(unitOffset[extent], unitOffset[extent] + size[extent]);
      if (!matches(table, extent, bytes)) return this.#reject(unit);
      if (!inPlace) bytes.copy(this.#room(extent));
      if (this.#staged) this.#staged.end = extent + 1;
    }
    return true;
  }

  #resume(unit: number) {
    const { units, windows } = this.table;
    if (units.codec[unit] !== Codec.zran || !this.#windows) return undefined;
    const at = units.windowOffset[unit] - this.#windows.offset;
    const stored = this.#windows.bytes.subarray(at, at + units.windowSize[unit]);
    const isRaw = windows.length > 0 || stored.length === 0;
    const window = isRaw ? stored : shared.window.subarray(0, zstdDecompress(stored, shared.window));
    return { bits: units.bits[unit], window };
  }

  #reject(unit: number, cause?: unknown): false {
    const where = `the chunk at byte ${this.table.units.storedOffset[unit]} of blob ${this.device.origin.blob}`;
    this.damage = new LazuliError("DIGEST_MISMATCH", `${where} does not match its digest`, { cause });
    return false;
  }

  /** The extent's place among the staged ones, with its padding zeroed. */
  #room(extent: number): Buffer {
    const { deviceOffset, size } = this.table.extents;
    const end = paddedEnd(this.table, extent);
    const fits = (staged: { bytes: Buffer; first: number; end: number }) =>
      staged.end === extent &&
      (staged.first === extent || paddedEnd(this.table, extent - 1) === deviceOffset[extent]) &&
      end - deviceOffset[staged.first] <= staged.bytes.length;
    if (this.#staged && !fits(this.#staged)) this.#flush();
    this.#staged ??= { bytes: scratch("staging", end - deviceOffset[extent]), first: extent, end: extent };
    const base = deviceOffset[this.#staged.first];
    const at = deviceOffset[extent] - base;
    return this.#staged.bytes.fill(0, at + size[extent], end - base).subarray(at, at + size[extent]);
  }

  #flush(): void {
    const staged = this.#staged;
    this.#staged = undefined;
    if (!staged || staged.end === staged.first) return;
    const length = paddedEnd(this.table, staged.end - 1) - this.table.extents.deviceOffset[staged.first];
    this.device.land(this.table, staged.first, staged.end, staged.bytes.subarray(0, length));
  }
}
