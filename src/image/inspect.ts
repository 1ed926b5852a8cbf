// What an open image consists of, and where a file's bytes are stored.
import { HEAD_ANNOTATION } from "../format/head.js";
import { BlobFeature } from "../format/rafs/layout.js";
import { blocksIn, readTree } from "../format/rafs/reader.js";
import { readBlobs, readChunks } from "../format/rafs/tables.js";
import { pathOf, walkTree } from "../format/rafs/walk.js";
import { type Compressor, fromByteString, S_IFMT, S_IFREG } from "../format/tree.js";
import { bootstrapLayer, parseManifest } from "../oci/manifest.js";
import { ANNOTATION } from "../oci/media.js";
import { findInode, type Path, readBootstrap } from "./files.js";
import { packLayer } from "./pack/stream.js";
import type { Image } from "./types.js";

export interface ImageSummary {
  /** The digest of the manifest, if the image has one. */
  manifest: string | undefined;
  format: "rafs-v6" | "rafs-v5" | "estargz" | "bootstrap";
  /** Whether it can be mounted before its bootstrap has arrived. */
  lazyMetadata: boolean;
  entries: number;
  /** The sizes of all files, each counted once. */
  fileBytes: number;
  chunkSize: number;
  /** The layers of the manifest, as stored. */
  storedBytes: number | undefined;
  startupPackBytes: number | undefined;
  /** Those that hold file data. With `zran`, a blob is an untouched gzip layer. */
  blobs: { digest: string; compressor: Compressor; zran: boolean; storedSize: number; size: number }[];
  /** What mounts fetch in the background, most wanted first. */
  hints: string[];
}

export async function inspectImage(image: Image): Promise<ImageSummary> {
  const bootstrap = await readBootstrap(image);
  const tree = readTree(blocksIn(bootstrap));
  const hints = new Map<number, string | undefined>(tree.prefetch().map((nid) => [nid, undefined]));
  let [entries, fileBytes] = [0, 0];
  for (const visit of walkTree(tree)) {
    const { inode, first } = visit;
    entries++;
    if (first && (inode.mode & S_IFMT) === S_IFREG) fileBytes += inode.size;
    if (first && hints.has(inode.nid)) hints.set(inode.nid, fromByteString(pathOf(visit)));
  }
  const manifest = image.manifest && parseManifest(image.manifest.bytes);
  const annotations = manifest && bootstrapLayer(manifest)?.annotations;
  const rafs = annotations?.[ANNOTATION.fsVersion] === "5" ? "rafs-v5" : "rafs-v6";
  return {
    manifest: image.manifest?.descriptor.digest,
    format: annotations ? rafs : manifest ? "estargz" : "bootstrap",
    lazyMetadata: annotations?.[HEAD_ANNOTATION] !== undefined,
    entries,
    fileBytes,
    chunkSize: tree.chunkSize,
    storedBytes: manifest?.layers.reduce((sum, { size }) => sum + size, 0),
    startupPackBytes: manifest && packLayer(manifest)?.size,
    blobs: readBlobs(bootstrap).map(({ id, compressor, features, storedSize, deviceSize: size }) => {
      const digest = `sha256:${id}`;
      const layer = manifest?.layers.find((each) => each.digest === digest);
      return {
        digest,
        compressor,
        zran: (features & BlobFeature.zran) !== 0,
        storedSize: layer?.size ?? storedSize,
        size,
      };
    }),
    hints: [...hints.values()].filter((path) => path !== undefined),
  };
}

export interface FileChunk {
  /** In the file. */
  offset: number;
  size: number;
  blob: string;
  /** In the blob, once that is decompressed. */
  blobOffset: number;
  /** `algorithm:hex`. Only RAFS v6 keeps it where this can see it. */
  digest: string | undefined;
}

export async function fileChunks(image: Image, path: Path): Promise<FileChunk[]> {
  const [{ inode }, bootstrap] = await Promise.all([findInode(image, path, "file"), readBootstrap(image)]);
  const tree = readTree(blocksIn(bootstrap));
  const blobs = readBlobs(bootstrap);
  const records = readChunks(bootstrap, blobs);
  const chunks: FileChunk[] = [];
  for (let offset = 0; offset < inode.size; ) {
    const [{ device, offset: blobOffset, length: size }] = tree.ranges(inode, offset, tree.chunkSize);
    const { id, digester } = blobs[device - 1];
    const digest = records[device - 1].get(blobOffset)?.digest.toString("hex");
    chunks.push({ offset, size, blob: `sha256:${id}`, blobOffset, digest: digest && `${digester}:${digest}` });
    offset += size;
  }
  return chunks;
}
