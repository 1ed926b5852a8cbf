// Verifies a device from its blob as that streams by, and hashes chosen ranges of it on the way.
import { createHash, type Hash } from "node:crypto";
import { hasCode, LazuliError } from "../../errors.js";
import { Codec, type ExtentTable, extentDigest } from "../../format/extents.js";
import { decodeUnit } from "../../native/decode.js";
import { digest } from "../../native/digest.js";
import { WINDOW_SIZE } from "../../native/zlib.js";
import { zstdDecompress } from "../../native/zstd.js";

export interface Span {
  offset: number;
  size: number;
}

export const spanKey = ({ offset, size }: Span) => `${offset}+${size}`;

const ZEROS = Buffer.alloc(65536);

/** Takes a device's extents in order, and gives the SHA-256 of each span. Gaps count as zeros, as they read. */
class SpanHasher {
  readonly #digests = new Map<string, Buffer>();
  /** The last is the next to start. */
  readonly #waiting: Span[];
  #open: { span: Span; hash: Hash; at: number }[] = [];

  constructor(spans: Iterable<Span>) {
    this.#waiting = [...spans].sort((a, b) => b.offset - a.offset);
  }

  /** `sha256` is that of `bytes`, if it is known. */
  add(offset: number, bytes: Buffer, sha256?: Buffer): void {
    const end = offset + bytes.length;
    while ((this.#waiting.at(-1)?.offset ?? end) < end) {
      const span = this.#waiting.pop() as Span;
      if (sha256 && span.offset === offset && span.size === bytes.length) this.#digests.set(spanKey(span), sha256);
      else this.#open.push({ span, hash: createHash("sha256"), at: span.offset });
    }
    this.#open = this.#open.filter((open) => {
      const { span, hash } = open;
      const spanEnd = span.offset + span.size;
      for (const gapEnd = Math.min(offset, spanEnd); open.at < gapEnd; ) {
        const zeros = ZEROS.subarray(0, gapEnd - open.at);
        hash.update(zeros);
        open.at += zeros.length;
      }
      if (spanEnd > offset) hash.update(bytes.subarray(open.at - offset, spanEnd - offset));
      open.at = end;
      if (spanEnd <= end) this.#digests.set(spanKey(span), hash.digest());
      return spanEnd > end;
    });
  }

  finish(): Map<string, Buffer> {
    this.add(Number.MAX_SAFE_INTEGER, Buffer.alloc(0));
    return this.#digests;
  }
}

export class DeviceChecker {
  readonly #table: ExtentTable;
  readonly #what: string;
  readonly #indexBlob: Buffer | undefined;
  readonly #hasher: SpanHasher;
  readonly #window = Buffer.allocUnsafeSlow(WINDOW_SIZE);
  #decoded = Buffer.alloc(0);
  /** The blob's bytes from `#heldAt` to `#received`. */
  #held: Buffer[] = [];
  #heldAt = 0;
  #received = 0;
  #unit = 0;
  #extent = 0;

  /** `indexBlob` holds the ZRAN windows of a table that does not hold them itself. */
  constructor(table: ExtentTable, spans: Iterable<Span>, what: string, indexBlob?: Buffer) {
    this.#table = table;
    this.#what = what;
    this.#indexBlob = indexBlob;
    this.#hasher = new SpanHasher(spans);
  }

  /** Takes the blob's next bytes, and keeps them. */
  push(bytes: Buffer): void {
    const { storedOffset, storedSize } = this.#table.units;
    this.#held.push(bytes);
    this.#received += bytes.length;
    for (; ; this.#unit++) {
      const start = storedOffset[this.#unit] ?? Number.POSITIVE_INFINITY;
      while (this.#held.length > 0 && this.#heldAt + this.#held[0].length <= start) {
        this.#heldAt += (this.#held.shift() as Buffer).length;
      }
      const end = start + storedSize[this.#unit];
      if (!(end <= this.#received)) return;
      if (this.#held[0].length < end - this.#heldAt) {
        this.#held[0] = this.#held[0].subarray(start - this.#heldAt);
        [this.#held, this.#heldAt] = [[Buffer.concat(this.#held)], start];
      }
      this.#checkUnit(this.#held[0].subarray(start - this.#heldAt, end - this.#heldAt));
    }
  }

  /** The digests of the spans, by their keys. */
  finish(): Map<string, Buffer> {
    if (this.#unit < this.#table.units.size.length) {
      throw new LazuliError("MALFORMED", `${this.#what} names bytes past the blob's end`);
    }
    return this.#hasher.finish();
  }

  #windowOf(unit: number): Buffer {
    const { units, windows } = this.#table;
    const at = units.windowOffset[unit];
    const stored = (this.#indexBlob ?? windows).subarray(at, at + units.windowSize[unit]);
    const isRaw = !this.#indexBlob || stored.length === 0;
    return isRaw ? stored : this.#window.subarray(0, zstdDecompress(stored, this.#window));
  }

  #checkUnit(stored: Buffer): void {
    const unit = this.#unit;
    const { units, extents, digester } = this.#table;
    const mismatch = (cause?: unknown) => {
      const message = `the chunk at byte ${units.storedOffset[unit]} does not match its digest in ${this.#what}`;
      return new LazuliError("DIGEST_MISMATCH", message, { cause });
    };
    if (this.#decoded.length < units.size[unit]) this.#decoded = Buffer.allocUnsafeSlow(units.size[unit]);
    const decoded = this.#decoded.subarray(0, units.size[unit]);
    try {
      const isZran = units.codec[unit] === Codec.zran;
      const resume = isZran ? { bits: units.bits[unit], window: this.#windowOf(unit) } : undefined;
      decodeUnit(units.codec[unit], stored, decoded, resume);
    } catch (error) {
      throw hasCode(error, "MALFORMED") ? mismatch(error) : error;
    }
    for (; extents.unit[this.#extent] === unit; this.#extent++) {
      const at = extents.unitOffset[this.#extent];
      const bytes = decoded.subarray(at, at + extents.size[this.#extent]);
      const wanted = extentDigest(this.#table, this.#extent);
      if (!digest(digester, bytes).equals(wanted)) throw mismatch();
      this.#hasher.add(extents.deviceOffset[this.#extent], bytes, digester === "sha256" ? wanted : undefined);
    }
  }
}
