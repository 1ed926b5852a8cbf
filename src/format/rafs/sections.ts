// Finds the sections of a Nydus blob. A tar header follows each, so a blob is read from its end.
import { LazuliError } from "../../errors.js";
import { decodeUnit } from "../../native/decode.js";
import { digest } from "../../native/digest.js";
import type { Infer } from "../../native/struct.js";
import { Codec } from "../extents.js";
import { checkLimit } from "../limits.js";
import { isTarHeader, TAR_BLOCK, TAR_FIELDS, tarNumber, tarText } from "../tar/header.js";
import type { Compressor } from "../tree.js";
import { SectionName, TocEntry, TocFlag } from "./layout.js";

/** The section called `name`, with its header, if it is the last one and lies wholly in `tail`. */
export function lastSection(tail: Buffer, name: string): Buffer | undefined {
  const header = tail.subarray(-TAR_BLOCK);
  if (!isTarHeader(header) || tarText(header, TAR_FIELDS.name) !== name) return undefined;
  const size = tarNumber(header, TAR_FIELDS.size);
  return size >= 0 && size + TAR_BLOCK <= tail.length ? tail.subarray(-size - TAR_BLOCK) : undefined;
}

/** The entry for `name` in a table of contents that `lastSection` gave. */
export function tocEntry(toc: Buffer, name: string): Infer<typeof TocEntry> | undefined {
  for (let at = 0; at + TocEntry.size <= toc.length - TAR_BLOCK; at += TocEntry.size) {
    const entry = TocEntry.read(toc, at);
    if (entry.name === name) return entry;
  }
  return undefined;
}

export function decodeSection(compressor: Compressor, stored: Buffer, size: number, what: string): Buffer {
  checkLimit("metadataBytes", size, `bytes in ${what}`);
  const bytes = Buffer.allocUnsafeSlow(size);
  decodeUnit(Codec[compressor], stored, bytes);
  return bytes;
}

/** The bootstrap that `--blob-inline-meta` put in `blob`, if it has one. */
export function inlinedBootstrap(blob: Buffer): Buffer | undefined {
  const toc = lastSection(blob, SectionName.toc);
  if (!toc) return lastSection(blob, SectionName.bootstrap)?.subarray(0, -TAR_BLOCK);
  const entry = tocEntry(toc, SectionName.bootstrap);
  if (!entry) return undefined;
  const compressor = (["zstd", "lz4_block"] as const).find((name) => entry.flags & TocFlag[name]) ?? "none";
  const stored = blob.subarray(entry.offset, entry.offset + entry.storedSize);
  const bootstrap = decodeSection(compressor, stored, entry.size, "the inlined bootstrap");
  if (digest("sha256", bootstrap).equals(entry.sha256)) return bootstrap;
  throw new LazuliError("DIGEST_MISMATCH", "the inlined bootstrap does not match the digest in its blob");
}
