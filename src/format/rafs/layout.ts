// The disk structures of a RAFS v6 bootstrap, which is an EROFS image, and of its blobs.
import type { DigestAlgorithm } from "../../native/digest.js";
import { chars, type Field, type Infer, i64, raw, struct, u8, u16, u32, u64 } from "../../native/struct.js";
import { type Compressor, PAGE, S_IFBLK, S_IFCHR, S_IFDIR, S_IFIFO, S_IFLNK, S_IFREG, S_IFSOCK } from "../tree.js";

/** By their numbers on disk. */
export const COMPRESSORS: readonly Compressor[] = ["none", "lz4_block", "gzip", "zstd"];
export const DIGESTERS: readonly DigestAlgorithm[] = ["blake3", "sha256"];

export const MIN_CHUNK_SIZE = PAGE;
export const MAX_CHUNK_SIZE = 2 ** 24;
/** A chunk index has one byte for the device, and upstream stops one short of its range. */
export const MAX_BLOBS = 254;
export const MAX_NAME_BYTES = 255;
export const MAX_TARGET_BYTES = 4095;
export const MAX_XATTR_VALUE_BYTES = 65535;

/** Where the tar of the bootstrap layer holds the bootstrap. */
export const BOOTSTRAP_PATH = "image/image.boot";

export const EROFS_MAGIC = 0xe0f5e1e2;
export const FEATURE_COMPAT_RAFS = 0x40000000;
/** Chunked files and a device table. */
export const FEATURE_INCOMPAT_RAFS = 0xc;

export const SUPERBLOCK_OFFSET = 1024;
/** `struct erofs_super_block`. */
export const Superblock = struct({
  magic: u32,
  checksum: u32,
  featureCompat: u32,
  blockBits: u8,
  extSlots: u8,
  rootNid: u16,
  names: u64,
  buildTime: u64,
  buildTimeNsec: u32,
  blocks: u32,
  metaBlock: u32,
  xattrBlock: u32,
  uuidAndName: 32,
  featureIncompat: u32,
  compression: u16,
  devices: u16,
  deviceSlot: u16,
  reserved: 38,
});

export const EXTENDED_SUPERBLOCK_OFFSET = SUPERBLOCK_OFFSET + Superblock.size;
export const ExtendedSuperblock = struct({
  flags: u64,
  blobTableOffset: u64,
  blobTableSize: u32,
  chunkSize: u32,
  chunkTableOffset: u64,
  chunkTableSize: u64,
  prefetchTableOffset: u64,
  prefetchTableSize: u32,
  reserved: 204,
});

/** The flags of the extended superblock, which v5 shares. Compressors and digesters go by their names. */
export const SuperFlag = {
  none: 0x1,
  lz4_block: 0x2,
  blake3: 0x4,
  sha256: 0x8,
  explicitOwners: 0x10,
  hasXattr: 0x20,
  gzip: 0x40,
  zstd: 0x80,
  inlinedChunkDigest: 0x100,
  tarfs: 0x200,
  notEncrypted: 0x1000000,
  encrypted: 0x2000000,
} as const;

export const DEVICE_TABLE_OFFSET = EXTENDED_SUPERBLOCK_OFFSET + ExtendedSuperblock.size;
/** `struct erofs_deviceslot`. */
export const DeviceSlot = struct({ id: chars(64), blocks: u32, mappedBlock: u32, reserved: 56 });

export const BlobEntry = struct({
  id: chars(64),
  index: u32,
  chunkSize: u32,
  chunkCount: u32,
  compressor: u32,
  digester: u32,
  features: u32,
  storedSize: u64,
  deviceSize: u64,
  tocSize: u32,
  infoCompressor: u32,
  infoOffset: u64,
  infoStoredSize: u64,
  infoSize: u64,
  tocDigest: raw(32),
  metaDigest: raw(32),
  metaSize: u64,
  cipherIv: 8,
  cipher: u32,
  reserved: 36,
});

export const BlobFeature = {
  aligned: 0x1,
  inlinedBootstrap: 0x2,
  chunkInfoV2: 0x4,
  zran: 0x8,
  /** The data is in an untouched layer, and the tables in a meta blob. */
  separate: 0x10,
  inlinedChunkDigest: 0x20,
  tarfs: 0x40,
  batch: 0x80,
  encrypted: 0x100,
  chunkDictGenerated: 0x200,
  external: 0x800,
  hasTarHeader: 0x10000000,
  hasToc: 0x20000000,
  capTarToc: 0x40000000,
} as const;

/** An inode lies at `metaBlock * 4096 + nid * SLOT_SIZE`. */
export const SLOT_SIZE = 32;
/** In an inode's `format`, bit 0 marks the extended form and bits 1 to 3 hold the layout. */
export const INODE_EXTENDED = 1;
export const InodeLayout = { plain: 0, inline: 2, chunked: 4 } as const;
/** In a chunked inode's `data`: 8-byte indexes follow. The low five bits are log2(chunk size / block size). */
export const CHUNK_FORMAT_INDEXES = 0x20;

/** `struct erofs_inode_compact`. `data` is the first block, the device number or the chunk format. */
export const CompactInode = struct({
  format: u16,
  xattrCount: u16,
  mode: u16,
  nlink: u16,
  size: u32,
  reserved: 4,
  data: u32,
  ino: 4,
  uid: u16,
  gid: u16,
  reserved2: 4,
});

/** `struct erofs_inode_extended`. */
export const ExtendedInode = struct({
  format: u16,
  xattrCount: u16,
  mode: u16,
  reserved: 2,
  size: u64,
  data: u32,
  ino: 4,
  uid: u32,
  gid: u32,
  mtime: i64,
  mtimeNsec: u32,
  nlink: u32,
  reserved2: 16,
});

/** `struct erofs_inode_chunk_index`, with the chunk's position in its blob in the bytes that Linux ignores. */
export const ChunkIndex = struct({ indexLow: u16, device: u8, indexHigh: u8, block: u32 });

/** `struct erofs_dirent`. */
export const Dirent = struct({ nid: u64, nameOffset: u16, fileType: u8, reserved: 1 });
/** The `S_IFMT` bits for each `fileType`. */
export const DIRENT_TYPES: readonly number[] = [0, S_IFREG, S_IFDIR, S_IFCHR, S_IFBLK, S_IFIFO, S_IFSOCK, S_IFLNK];

/** `struct erofs_xattr_ibody_header`. With its entries it takes `12 + 4 * (xattrCount - 1)` bytes. */
export const XattrHeader = struct({ nameFilter: 4, sharedCount: u8, reserved: 7 });
/** `struct erofs_xattr_entry`. The rest of the name and the value follow, padded together to 4 bytes. */
export const XattrEntry = struct({ nameSize: u8, prefix: u8, valueSize: u16 });
/** By `prefix`. */
export const XATTR_PREFIXES: readonly (string | undefined)[] = [
  undefined,
  "user.",
  "system.posix_acl_access",
  "system.posix_acl_default",
  "trusted.",
  undefined,
  "security.",
];

/** The number of the prefix of `name`, or -1 if EROFS cannot store that name. */
export function xattrPrefix(name: string): number {
  return XATTR_PREFIXES.findIndex(
    (prefix) => prefix && (prefix.endsWith(".") ? name.startsWith(prefix) && name !== prefix : name === prefix),
  );
}

/** A row of the chunk table, and of a v5 file's chunk list. */
export const ChunkRecord = struct({
  digest: raw(32),
  blobIndex: u32,
  flags: u32,
  storedSize: u32,
  size: u32,
  storedOffset: u64,
  deviceOffset: u64,
  fileOffset: u64,
  index: u32,
  crc32: u32,
});
export const ChunkFlag = { compressed: 0x1, hole: 0x2, encrypted: 0x4, batch: 0x8, crc32: 0x10 } as const;

function unsigned(size: number): Field<number> {
  return { size, read: (b, at) => b.readUIntLE(at, size), write: (b, at, v) => b.writeUIntLE(v, at, size) };
}

/** Chunk sizes are stored less one, so that 16 MiB fits in 24 bits. */
const sizeLessOne: Field<number> = {
  size: 3,
  read: (b, at) => b.readUIntLE(at, 3) + 1,
  write: (b, at, v) => b.writeUIntLE(v - 1, at, 3),
};

/** An entry of `blob.meta`. In a batch or ZRAN context, the chunk is at `contextOffset` of the decoded bytes. */
export const ChunkInfoV2 = struct({
  deviceBlock: u32,
  size: sizeLessOne,
  flags: u8,
  storedOffset: unsigned(5),
  storedSize: unsigned(3),
  contextOffset: u32,
  context: u32,
});
export const ChunkInfoFlag = { compressed: 0x1, zran: 0x2, batch: 0x4, encrypted: 0x8, crc32: 0x10 } as const;

type ChunkPlace = Pick<Infer<typeof ChunkInfoV2>, "deviceBlock" | "size" | "storedOffset" | "storedSize">;

/** The older entry of `blob.meta`, whose fields straddle bytes. A chunk is compressed if its sizes differ. */
export const ChunkInfoV1: Field<ChunkPlace> = {
  size: 16,
  read(bytes, at) {
    const [a, b, c, d] = [0, 4, 8, 12].map((word) => bytes.readUInt32LE(at + word));
    return {
      deviceBlock: ((a >>> 12) | (b << 20)) >>> 0,
      size: (((a & 0xf00) << 12) | (b >>> 12)) + 1,
      storedOffset: c + (d & 0xff) * 2 ** 32,
      storedSize: (((d & 0xf00) << 12) | (d >>> 12)) + 1,
    };
  },
  write(bytes, at, { deviceBlock, size, storedOffset, storedSize }) {
    bytes.writeInt32LE((((size - 1) >>> 12) & 0xf00) | (deviceBlock << 12), at);
    bytes.writeInt32LE((deviceBlock >>> 20) | ((size - 1) << 12), at + 4);
    bytes.writeUIntLE(storedOffset, at + 8, 5);
    bytes.writeUIntLE(((storedSize - 1) >>> 20) | (((storedSize - 1) & 0xfffff) << 4), at + 13, 3);
  },
};

export const BLOB_META_MAGIC = 0xb10bb10b;
/** Follows the stored table of chunk positions. `contextOffset` counts in the decompressed table. */
export const BlobMetaHeader = struct({
  magic: u32,
  features: u32,
  infoCompressor: u32,
  chunkCount: u32,
  infoOffset: u64,
  infoStoredSize: u64,
  infoSize: u64,
  contextOffset: u64,
  contextSize: u64,
  contextCount: u32,
  reserved: 4032,
  magic2: u32,
});

export const BatchContext = struct({ storedSize: u32, size: u32, reserved: 32 });

/** `inOffset` is the first whole byte; `bits` high bits of `byte`, the one before it, come first. */
export const ZranContext = struct({
  inOffset: u64,
  outOffset: u64,
  /** From the end of the array of contexts. */
  windowOffset: u64,
  inSize: u32,
  outSize: u32,
  windowSize: u32,
  byte: u8,
  bits: u8,
  reserved: 2,
});

export const TocEntry = struct({
  flags: u32,
  reserved: 4,
  name: chars(16),
  sha256: raw(32),
  offset: u64,
  storedSize: u64,
  size: u64,
  reserved2: 48,
});
export const TocFlag = { none: 1, zstd: 2, lz4_block: 4 } as const;

/** A blob's sections. Each is followed, with no padding, by a tar header that gives its name and size. */
export const SectionName = {
  chunks: "image.blob",
  chunkInfo: "blob.meta",
  chunkInfoHeader: "blob.meta.header",
  digests: "blob.digest",
  bootstrap: "image.boot",
  toc: "rafs.blob.toc",
  /** Lazuli's extent table. */
  index: "lazuli.index",
} as const;
