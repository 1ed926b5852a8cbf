import type { Compressor } from "../format/tree.js";
import type { CacheOptions } from "../image/types.js";
import type { DigestAlgorithm } from "../native/digest.js";
import type { AccessOptions, Descriptor } from "../oci/types.js";

export interface LayerProgress {
  /** The source layer's digest and size. */
  digest: string;
  size: number;
  /** Bytes of it that have been read. */
  read: number;
  /** A layer is "remembered" if the target already holds its earlier conversion. */
  state: "converting" | "converted" | "remembered";
}

export interface ConvertOptions extends CacheOptions {
  source: string;
  target: string;
  sourceAccess?: AccessOptions | undefined;
  targetAccess?: AccessOptions | undefined;
  /** `os/architecture[/variant]`, or several with commas between them. Default: this host's. */
  platform?: string | undefined;
  allPlatforms?: boolean | undefined;
  /** Default: 6. */
  fsVersion?: 5 | 6 | undefined;
  /** Default: zstd. */
  compressor?: Compressor | undefined;
  /** Default: sha256. */
  digester?: DigestAlgorithm | undefined;
  /** A power of two from 4 KiB to 16 MiB. Default: 1 MiB. */
  chunkSize?: number | undefined;
  /** Files and directories that every mount fetches in the background, most wanted first. */
  prefetchPaths?: readonly string[] | undefined;
  /** Write only an index into the original gzip layers (ZRAN). */
  ociRef?: boolean | undefined;
  /** Use OCI media types even if the source has Docker's. */
  oci?: boolean | undefined;
  /** Make each lazy manifest a referrer of its source. */
  withReferrer?: boolean | undefined;
  /** Write an index that holds the source's manifests beside the lazy ones. */
  mergePlatform?: boolean | undefined;
  /** A lazy image whose chunks are referred to rather than stored again. */
  chunkDict?: string | undefined;
  /** Default: `targetAccess`. */
  chunkDictAccess?: AccessOptions | undefined;
  onProgress?: ((progress: LayerProgress) => void) | undefined;
  /** Told of each of the result's `notes` as it arises. */
  onNote?: ((note: string) => void) | undefined;
}

export interface ConvertResult {
  /** What the target's name now stands for: a manifest or an index. */
  descriptor: Descriptor;
  /** Bytes in the layers that were read, and in those that stand for them. */
  sourceSize: number;
  targetSize: number;
  /** What was left out or done differently, and why. */
  notes: string[];
}
