// Reads a start-up pack in one request, handing on each piece as soon as it is decoded and checked.
import { hasCode, LazuliError } from "../../errors.js";
import { PACK_ANNOTATION, parseSection, unpackSection } from "../../format/head.js";
import { decodePageList, type PageList, PIECE_BYTES, pieceSize } from "../../format/pack.js";
import { digest } from "../../native/digest.js";
import { ZstdDecoder } from "../../native/zstd-stream.js";
import type { BlobSource, Descriptor, Manifest, RangeOptions } from "../../oci/types.js";

export function packLayer({ layers }: Manifest): Descriptor | undefined {
  return layers.findLast((layer) => layer.annotations?.[PACK_ANNOTATION] !== undefined);
}

export interface PackListener {
  onList(list: PageList, encoded: Buffer): void;
  /** `bytes` are reused once it returns. */
  onPiece(piece: number, bytes: Buffer): void;
}

export async function streamPack(
  source: BlobSource,
  layer: Descriptor,
  { onList, onPiece }: PackListener,
  options?: RangeOptions,
): Promise<void> {
  const section = parseSection(layer.annotations?.[PACK_ANNOTATION] ?? "", "the start-up pack");
  const damaged = (cause?: unknown) =>
    new LazuliError("DIGEST_MISMATCH", `piece ${piece} of the start-up pack does not match its digest`, { cause });
  const output = Buffer.allocUnsafeSlow(PIECE_BYTES);
  const head: Buffer[] = [];
  let headLeft = section.storedSize;
  let list: PageList | undefined;
  let piece = 0;
  let filled = 0;
  let decoder: ZstdDecoder | undefined;

  function decode(bytes: Buffer, { pages, digests }: PageList, zstd: ZstdDecoder): void {
    for (let input = bytes; piece < digests.length; piece++, filled = 0) {
      const whole = output.subarray(0, pieceSize({ pages }, piece));
      try {
        const step = zstd.step(input, whole.subarray(filled));
        input = input.subarray(step.consumed);
        filled += step.produced;
      } catch (error) {
        throw hasCode(error, "MALFORMED") ? damaged(error) : error;
      }
      if (filled < whole.length) return;
      if (!digest("sha256", whole).equals(digests[piece])) throw damaged();
      onPiece(piece, whole);
    }
  }

  function receive(bytes: Buffer): void {
    const forHead = Math.min(headLeft, bytes.length);
    if (!list) {
      head.push(bytes.subarray(0, forHead));
      headLeft -= forHead;
      if (headLeft > 0) return;
      const encoded = unpackSection(Buffer.concat(head), section, "the start-up pack's page list");
      list = decodePageList(encoded);
      onList(list, encoded);
    }
    decoder ??= new ZstdDecoder();
    decode(bytes.subarray(forHead), list, decoder);
  }

  try {
    await source.readRange(layer.digest, section.offset, layer.size - section.offset, receive, options);
    if (!list || piece < list.digests.length) throw damaged();
  } finally {
    decoder?.close();
  }
}
