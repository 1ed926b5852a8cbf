// Reads a start-up pack in one request, handing on each piece as soon as it is decoded and checked.
import { hasCode, LazuliError } from "../../errors.js";
import { PACK_ANNOTATION, parseSection, unpackSection } from "../../format/head.js";
import { checkLimit } from "../../format/limits.js";
import { decodePageList, type PageList, PIECE_BYTES, pieceSize } from "../../format/pack.js";
import { digest } from "../../native/digest.js";
import { ZstdDecoder } from "../../native/zstd-stream.js";
import type { BlobSource, Descriptor, Manifest } from "../../oci/types.js";

export function packLayer({ layers }: Manifest): Descriptor | undefined {
  return layers.findLast((layer) => layer.annotations?.[PACK_ANNOTATION] !== undefined);
}

export interface PackListener {
  onList(list: PageList, encoded: Buffer): void;
  /** `bytes` are reused once it returns. */
  onPiece(piece: number, bytes: Buffer): void;
}

/** Several pieces are decoded in one go when their bytes are there, since each hand-over to another thread costs. */
const BATCH = 4 * PIECE_BYTES;

/** The bytes of a range as they arrive. It takes all that the link brings, however slowly they are consumed. */
class Arrivals {
  #closed = false;
  #pieces: Buffer[] = [];
  #outcome: Promise<void> | undefined;
  #wake = () => {};

  constructor(source: BlobSource, blob: string, offset: number, length: number) {
    const receive = (bytes: Buffer) => {
      if (this.#closed) throw new LazuliError("UNAVAILABLE", "the start-up pack is no longer wanted");
      this.#pieces.push(bytes);
      this.#wake();
    };
    const reading = source.readRange(blob, offset, length, receive);
    const end = () => {
      this.#outcome = reading;
      this.#wake();
    };
    reading.then(end, end);
  }

  /** Up to about a batch of what has come, or nothing at the end. */
  async next(): Promise<Buffer | undefined> {
    while (this.#pieces.length === 0 && !this.#outcome) {
      await new Promise<void>((resolve) => {
        this.#wake = resolve;
      });
    }
    if (this.#pieces.length > 0) return Buffer.concat(this.#pieces.splice(0, BATCH / 2 ** 17));
    await this.#outcome;
    return undefined;
  }

  close(): void {
    this.#closed = true;
  }
}

/** It decodes on another thread, so that this one can serve the pages that have come. */
export async function streamPack(source: BlobSource, layer: Descriptor, { onList, onPiece }: PackListener) {
  const section = parseSection(layer.annotations?.[PACK_ANNOTATION] ?? "", "the start-up pack");
  checkLimit("packBytes", layer.size, "stored bytes in the start-up pack");
  const arrivals = new Arrivals(source, layer.digest, section.offset, layer.size - section.offset);
  let piece = 0;
  const damaged = (cause?: unknown) =>
    new LazuliError("DIGEST_MISMATCH", `piece ${piece} of the start-up pack does not match its digest`, { cause });
  const more = async () => (await arrivals.next()) ?? Promise.reject(damaged());
  let decoder: ZstdDecoder | undefined;
  try {
    const head: Buffer[] = [];
    for (let size = 0; size < section.storedSize; size += head[head.length - 1].length) head.push(await more());
    const start = Buffer.concat(head);
    const encoded = unpackSection(start.subarray(0, section.storedSize), section, "the start-up pack's page list");
    const list = decodePageList(encoded);
    onList(list, encoded);

    decoder = new ZstdDecoder();
    const output = Buffer.allocUnsafeSlow(BATCH);
    let input: Buffer = start.subarray(section.storedSize);
    let [checked, filled] = [0, 0];
    while (piece < list.digests.length) {
      const step = await decoder.stepAsync(input, output.subarray(filled)).catch((error) => {
        throw hasCode(error, "MALFORMED") ? damaged(error) : error;
      });
      input = input.subarray(step.consumed);
      filled += step.produced;
      for (; piece < list.digests.length && checked + pieceSize(list, piece) <= filled; piece++) {
        const bytes = output.subarray(checked, checked + pieceSize(list, piece));
        if (!digest("sha256", bytes).equals(list.digests[piece])) throw damaged();
        onPiece(piece, bytes);
        checked += bytes.length;
      }
      if (filled === BATCH) [checked, filled] = [0, 0];
      else if (input.length === 0 && piece < list.digests.length) input = await more();
    }
  } finally {
    arrivals.close();
    decoder?.close();
  }
}
