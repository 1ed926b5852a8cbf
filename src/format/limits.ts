import { LazuliError } from "../errors.js";

const KiB = 1024;
const MiB = 1024 * KiB;
const GiB = 1024 * MiB;

/** What an untrusted image may ask of us. Each is well above real use; docs/safety.md lists them. */
export const LIMITS = {
  /** A manifest, an index or an image configuration. */
  documentBytes: 8 * MiB,
  layers: 1024,
  /** Indexes inside an index, at any depth. */
  nestedIndexes: 64,
  /** Files in an OCI or Docker archive. */
  archiveMembers: 100_000,
  entries: 10_000_000,
  pathDepth: 1024,
  /** All extended attributes of one inode. */
  xattrBytes: 256 * KiB,
  /** The PAX or GNU headers of one tar entry. */
  tarHeaderBytes: 8 * MiB,
  fileBytes: 1024 * GiB,
  /** A bootstrap or what stands for one, and all the tables of an image's blobs, once decompressed. */
  metadataBytes: 2 * GiB - 1,
  /** The tables of contents of all of an eStargz image's layers, as JSON. */
  tocBytes: 384 * MiB,
  /** One blob, decompressed. Its sparse cache file must fit ext4, or the refusal would pass for a full disk. */
  deviceBytes: 8 * 1024 * GiB,
  /** Extents in one blob. */
  extents: 2 ** 24,
  /** The stored bytes, and the decoded bytes, of one chunk, batch or gzip span. */
  unitBytes: 32 * MiB,
  /** A start-up pack, stored or decompressed. */
  packBytes: 2 * GiB,
} as const;

/** Refuses `value` if it is past the limit `name`. `what` says what was counted: "entries in layer 3". */
export function checkLimit(name: keyof typeof LIMITS, value: number, what: string): void {
  if (!(value <= LIMITS[name]))
    throw new LazuliError("LIMIT", `${what}: ${value} is over the limit of ${LIMITS[name]}`);
}
