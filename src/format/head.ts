// The head: the few kilobytes that let an image be mounted before its bootstrap has arrived.
// The manifest pins the head, the head pins each device's extent table, and the tables pin every byte.
import { LazuliError } from "../errors.js";
import { sha256Hex } from "../native/digest.js";
import { zstdCompress, zstdDecompress } from "../native/zstd.js";
import { checkLimit } from "./limits.js";

/** On the bootstrap layer: a `Section` that holds the head as one gzip member. */
export const HEAD_ANNOTATION = "containerd.io/snapshot/lazuli-head";
/** On the layer of a start-up pack: a `Section` that holds the pack's page list as a zstd frame. */
export const PACK_ANNOTATION = "containerd.io/snapshot/lazuli-pack";

/** A compressed part of a blob, which is fetched whole. */
export interface Section {
  offset: number;
  storedSize: number;
  size: number;
  /** Hex SHA-256 of the decompressed bytes. */
  sha256: string;
}

export interface HeadDevice {
  /** The OCI digest of the blob that holds the data. */
  blob: string;
  /** Bytes of the device; a multiple of 4096. */
  size: number;
  /** The device's encoded extent table, as a zstd frame in `blob`, which also holds its ZRAN windows. */
  index: Section & { blob: string };
}

export interface Head {
  version: 1;
  bootstrap: {
    size: number;
    /** The bytes before the chunk table: all that a mount ever reads. */
    treeSize: number;
    /** Its encoded extent table, in base64. The units are gzip members of the bootstrap layer. */
    table: string;
  };
  /** In the order of the bootstrap's device table. */
  devices: HeadDevice[];
}

const isSize = (value: unknown) => Number.isSafeInteger(value) && (value as number) >= 0;
const isDigest = (value: unknown) => typeof value === "string" && /^sha256:[0-9a-f]{64}$/.test(value);

function checkSection(section: Section, what: string): Section {
  if (![section?.offset, section?.storedSize, section?.size].every(isSize) || !isDigest(`sha256:${section.sha256}`)) {
    throw new LazuliError("MALFORMED", `${what} has no valid position or digest`);
  }
  checkLimit("metadataBytes", Math.max(section.size, section.storedSize), `bytes in ${what}`);
  return section;
}

export function formatSection({ offset, storedSize, size, sha256 }: Section): string {
  return [offset, storedSize, size, sha256].join(",");
}

export function parseSection(annotation: string, what: string): Section {
  const [offset, storedSize, size, sha256] = annotation.split(",");
  return checkSection({ offset: Number(offset), storedSize: Number(storedSize), size: Number(size), sha256 }, what);
}

/** Compresses `bytes` with zstd for storing at `offset` of a blob. */
export function packSection(bytes: Buffer, offset: number, level = 3): { stored: Buffer; section: Section } {
  const stored = zstdCompress(bytes, level);
  return { stored, section: { offset, storedSize: stored.length, size: bytes.length, sha256: sha256Hex(bytes) } };
}

/** Decodes a section's stored bytes and checks them against its digest. */
export function unpackSection(
  stored: Buffer,
  section: Section,
  what: string,
  decode: (stored: Buffer, into: Buffer) => number = zstdDecompress,
): Buffer {
  const bytes = Buffer.allocUnsafeSlow(section.size);
  let cause: unknown;
  try {
    if (decode(stored, bytes) === bytes.length && sha256Hex(bytes) === section.sha256) return bytes;
  } catch (error) {
    cause = error;
  }
  if (cause instanceof LazuliError && cause.code === "HOST") throw cause;
  throw new LazuliError("DIGEST_MISMATCH", `${what} does not match its digest sha256:${section.sha256}`, { cause });
}

export function encodeHead(head: Head): Buffer {
  return Buffer.from(JSON.stringify(head));
}

export function decodeHead(bytes: Buffer): Head {
  let head: Head;
  try {
    head = JSON.parse(bytes.toString());
  } catch (cause) {
    throw new LazuliError("MALFORMED", "the image's head is not JSON", { cause });
  }
  if (head?.version !== 1) {
    throw new LazuliError("UNSUPPORTED", "the image's head has an unknown version", { remedy: "Upgrade Lazuli." });
  }
  const { bootstrap, devices } = head;
  const sound =
    isSize(bootstrap?.size) &&
    isSize(bootstrap.treeSize) &&
    bootstrap.treeSize <= bootstrap.size &&
    typeof bootstrap.table === "string" &&
    Array.isArray(devices) &&
    devices.every((device) => isDigest(device?.blob) && isSize(device.size) && isDigest(device.index?.blob));
  if (!sound) throw new LazuliError("MALFORMED", "the image's head lacks a size or a digest");
  checkLimit("metadataBytes", bootstrap.size, "bytes in the bootstrap");
  checkLimit("layers", devices.length, "blobs in the image");
  for (const device of devices) checkSection(device.index, `the index of ${device.blob}`);
  const tableBytes = devices.reduce((sum, { index }) => sum + index.size, 0);
  checkLimit("metadataBytes", tableBytes, "bytes in the tables of the image's blobs");
  return head;
}
