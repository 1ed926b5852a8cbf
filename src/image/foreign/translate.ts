// Images that other tools built, in the terms of the one read path.
import { LazuliError } from "../../errors.js";
import { type ExtentTable, extentAt } from "../../format/extents.js";
import { checkLimit } from "../../format/limits.js";
import { type BlobMeta, chunkExtents, needsChunkInfo } from "../../format/rafs/chunk-extents.js";
import { BOOTSTRAP_PATH } from "../../format/rafs/layout.js";
import { bootstrapVersion, loadTree, nameInlinedBlob, openBootstrapFile } from "../../format/rafs/load.js";
import { blocksIn, malformed, readTree } from "../../format/rafs/reader.js";
import { readBlobs, readChunks } from "../../format/rafs/tables.js";
import { pathOf, walkTree } from "../../format/rafs/walk.js";
import { writeBootstrap } from "../../format/rafs/write.js";
import { type Blob, type Chunk, fromByteString, type Node, PAGE, S_IFMT, S_IFREG } from "../../format/tree.js";
import { alignUp } from "../../native/struct.js";
import { bootstrapLayer, readBlob } from "../../oci/manifest.js";
import type { BlobSource, Descriptor, Manifest } from "../../oci/types.js";
import type { Translation } from "../types.js";
import { readArchive } from "./archive.js";
import { copiedBlobMeta, fetchBlobMeta, tablesId } from "./blob-meta.js";
import { isEstargz } from "./detect.js";

export interface TranslateOptions {
  /** Fetch each blob's own `blob.meta`, as nydusd does, and compare it with the bootstrap. */
  thorough?: boolean;
}

/** The bootstrap in `layer`, and the copies of `blob.meta` beside it, by path. The layer's digest is checked. */
export async function readBootstrapLayer(source: BlobSource, layer: Descriptor) {
  const wanted = (path: string) => path === BOOTSTRAP_PATH || /^image\/[0-9a-f]{64}\.blob\.meta$/.test(path);
  const files = await readArchive(await readBlob(source, layer), "the bootstrap layer", wanted);
  const bootstrap = files.get(BOOTSTRAP_PATH);
  if (!bootstrap) throw new LazuliError("MALFORMED", `the bootstrap layer holds no ${BOOTSTRAP_PATH}`);
  return { bootstrap, files };
}

export async function translateImage(
  source: BlobSource,
  manifest: Manifest,
  { thorough = false }: TranslateOptions = {},
): Promise<Translation> {
  const layer = bootstrapLayer(manifest);
  if (!layer) {
    if (isEstargz(manifest)) return (await import("./estargz.js")).translateEstargz(source, manifest);
    const remedy = "Convert it first with 'lazuli convert'.";
    throw new LazuliError("NOT_LAZY", `${source.name} is neither a Nydus nor an eStargz image`, { remedy });
  }
  const { bootstrap, files } = await readBootstrapLayer(source, layer);
  if (bootstrapVersion(bootstrap) === 5) return translateV5(bootstrap);
  return translateV6(bootstrap, readBlobs(bootstrap), (blob) => {
    if (thorough) return fetchBlobMeta(source, blob);
    if (!needsChunkInfo(blob)) return undefined;
    const copy = files.get(`image/${tablesId(blob)}.blob.meta`);
    return copy ? copiedBlobMeta(blob, copy) : fetchBlobMeta(source, blob);
  });
}

/** `file` is a bootstrap, or a blob that has one inlined. An inlined one takes its blob's id from `fileName`. */
export async function translateBootstrap(file: Buffer, source: BlobSource, fileName?: string): Promise<Translation> {
  const { bootstrap, blobId } = openBootstrapFile(file, fileName);
  if (bootstrapVersion(bootstrap) === 5) return translateV5(bootstrap, blobId);
  const blobs = readBlobs(bootstrap);
  nameInlinedBlob(blobs, blobId);
  return translateV6(bootstrap, blobs, (blob) => (needsChunkInfo(blob) ? fetchBlobMeta(source, blob) : undefined));
}

type MetaOf = (blob: Blob) => BlobMeta | Promise<BlobMeta> | undefined;

function deviceOf(blob: Blob, table: ExtentTable): Translation["devices"][number] {
  const { deviceOffset, size } = table.extents;
  const end = (deviceOffset.at(-1) ?? 0) + (size.at(-1) ?? 0);
  return { blob: `sha256:${blob.id}`, size: Math.max(PAGE, alignUp(end, PAGE)), table };
}

async function translateV6(bootstrap: Buffer, blobs: Blob[], metaOf: MetaOf): Promise<Translation> {
  const infoBytes = blobs.reduce(
    (sum, { chunkInfo }) => sum + Math.max(chunkInfo?.size ?? 0, chunkInfo?.storedSize ?? 0),
    0,
  );
  checkLimit("metadataBytes", infoBytes, "bytes in the tables of the image's blobs");
  const chunks = readChunks(bootstrap, blobs);
  const devices = await Promise.all(
    blobs.map(async (blob, i) => {
      const used = [...chunks[i].values()].sort((a, b) => a.deviceOffset - b.deviceOffset);
      return deviceOf(blob, chunkExtents(blob, used, used.length > 0 ? await metaOf(blob) : undefined));
    }),
  );
  checkCoverage(
    bootstrap,
    devices.map(({ table }) => table),
  );
  return { bootstrap, devices };
}

/** v5 packs its chunks in their devices. Nothing stored depends on that, so they move to page boundaries. */
function translateV5(bootstrap: Buffer, blobId?: string): Translation {
  const tree = loadTree(bootstrap);
  nameInlinedBlob(tree.blobs, blobId);
  const used = new Map(tree.blobs.map((blob) => [blob, new Set<Chunk>()]));
  const nodes: Node[] = [tree.root];
  for (const node of nodes) {
    for (const child of node.children?.values() ?? []) nodes.push(child);
    for (const chunk of node.chunks ?? []) used.get(chunk.blob)?.add(chunk);
  }
  const devices = [...used].map(([blob, set]) => {
    const chunks = [...set].sort((a, b) => a.storedOffset - b.storedOffset);
    let end = 0;
    for (const chunk of chunks) {
      chunk.deviceOffset = end;
      end += alignUp(chunk.size, PAGE);
    }
    const device = deviceOf(blob, chunkExtents(blob, chunks));
    blob.deviceSize = device.size;
    return device;
  });
  return { bootstrap: writeBootstrap(tree, { chunkTable: false }), devices };
}

/** Validates a v6 bootstrap, and that each byte of each file has a digest: a gap in a device would read as zeros. */
export function checkCoverage(bootstrap: Buffer, tables: ExtentTable[]): void {
  // For each extent, where the run of extents that touch it ends.
  const runEnds = tables.map(({ extents: { deviceOffset, size } }) => {
    const ends = size.map((length, i) => deviceOffset[i] + length);
    for (let i = ends.length - 2; i >= 0; i--) if (ends[i] === deviceOffset[i + 1]) ends[i] = ends[i + 1];
    return ends;
  });
  const tree = readTree(blocksIn(bootstrap));
  for (const visit of walkTree(tree)) {
    if (!visit.first || (visit.inode.mode & S_IFMT) !== S_IFREG) continue;
    for (const { device, offset, length } of tree.ranges(visit.inode, 0, visit.inode.size)) {
      const table = tables[device - 1];
      const extent = table && extentAt(table, offset);
      if (!(table?.extents.deviceOffset[extent] <= offset && offset + length <= runEnds[device - 1][extent])) {
        throw malformed(`it has no digest for some of ${fromByteString(pathOf(visit))}, which so cannot be verified`);
      }
    }
  }
}
