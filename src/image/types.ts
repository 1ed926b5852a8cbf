// The contract between an open image and whatever serves it.
import type { ExtentTable } from "../format/extents.js";
import type { PackedRead } from "../format/pack.js";
import type { Inode, TreeView } from "../format/rafs/view.js";
import type { AccessOptions, Backend, Document, ImageConfig } from "../oci/types.js";

export interface CacheOptions {
  /** Default: `LAZULI_CACHE_DIR`, else /var/cache/lazuli for root and ~/.cache/lazuli for others. */
  cacheDir?: string | undefined;
  /** Bytes. Default: `LAZULI_CACHE_LIMIT`, else a tenth of the cache's file system. */
  cacheLimit?: number | undefined;
}

/** Which image to open, and how. Plain data, so that it can be sent to the serving process and stored. */
export interface ImageSpec extends CacheOptions {
  origin:
    | {
        reference: string;
        access?: AccessOptions | undefined;
        /** `os/architecture[/variant]`. Default: this host's. */
        platform?: string | undefined;
        /** The digest of the manifest or index to use, whatever the reference's tag names now. */
        manifest?: string | undefined;
        /** The text of that document, if the caller has it already. It is checked against the digest. */
        manifestText?: string | undefined;
      }
    /** A bootstrap file, as `nydusd` is given one. With `sha256`, only a file with that hash will do. */
    | { bootstrap: string; sha256?: string | undefined; backend: Backend };
  /**
   * In `pinned`: the part of the cache that the image was opened in, which it keeps when credentials rotate.
   * Absent if its blobs were only taken to be public.
   */
  scope?: string | undefined;
  /** Paths to fetch in the background, before those of the image's own prefetch table. */
  prefetchPaths?: string[] | undefined;
  /** Fetch the whole image in the background, after which it needs no registry. */
  fill?: boolean | undefined;
}

export interface ImageDevice {
  readonly size: number;
  /** Fills `into` with verified bytes from `offset`, or throws `Pending`. The range must lie within the device. */
  read(offset: number, into: Buffer): void;
}

export interface ImageStats {
  /** Bytes and requests that went over the network. */
  fetchedBytes: number;
  requests: number;
  /** Time during which at least one read waited for the network. */
  waitedMs: number;
  /** Reads answered, those among them that had to wait, and their bytes. */
  reads: number;
  misses: number;
  readBytes: number;
  failedFetches: number;
  /** Decompressed bytes of file data: in the cache, and in all. */
  localBytes: number;
  totalBytes: number;
  /** The files that were waited for longest, longest first. */
  slowest: { path: string; waitedMs: number }[];
}

export interface Image {
  /** Opens this very image again, from the cache alone if it is there. It may hold credentials. */
  readonly pinned: ImageSpec;
  /** Absent for an image opened from a bootstrap file. */
  readonly manifest: Document | undefined;
  /** Its methods throw `Pending` while metadata is on its way. */
  readonly tree: TreeView;
  /** Device 0 is the bootstrap; then come the blobs, as in its device table. */
  readonly devices: readonly ImageDevice[];
  config(): Promise<ImageConfig | undefined>;
  /** Copies verified bytes of `file` from `offset` to `into` and returns their count, or throws `Pending`. */
  readFile(file: Inode, offset: number, into: Buffer): number;
  /** For each device, its cache file if that is whole and checked, so that the kernel can read it without us. */
  sealedFiles(): (string | undefined)[];
  /**
   * Set while a program follows the start-up pack, which holds single pages: kernel readahead would wait for their
   * neighbours. Resolves when the start is over or the program strays.
   */
  readonly replay: Promise<void> | undefined;
  /** During `replay`: the parts of files that are worth reading ahead of the program, in order. */
  readonly replayReads: PackedRead[];
  /** During `replay`: whether some pages of this range are in the pack while others would need a request. */
  straddlesPack(file: Inode, offset: number, length: number): boolean;
  /** Replaces the registry credentials, as after a rotation. */
  setAccess(access: AccessOptions): void;
  stats(): Promise<ImageStats>;
  close(): Promise<void>;
}

/** An image that has no head, in the terms of the one read path. The same image always translates the same. */
export interface Translation {
  /** A v6 bootstrap with 4096-byte blocks, whose prefetch table holds the image's hints. */
  bootstrap: Buffer;
  /** In the order of its device table. `blob` is the OCI digest of the blob that holds the data. */
  devices: { blob: string; size: number; table: ExtentTable }[];
}
