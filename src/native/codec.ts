/** How stored bytes are decoded. Extent tables hold these numbers. */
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
