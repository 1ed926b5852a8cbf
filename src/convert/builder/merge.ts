// Merges the bootstraps of layers into an image's bootstrap.
import { LazuliError } from "../../errors.js";
import { mergeTrees } from "../../format/merge.js";
import { resolveHints } from "../../format/paths.js";
import type { Blob } from "../../format/tree.js";
import { replaceFile } from "../../oci/local/files.js";
import { type BuildResult, checkSameVersion, readBootstrapFile, restoreImplied, serialize } from "./bootstraps.js";

/** What a bootstrap that was inlined in its blob could not know of that blob. Digests are hex. */
export interface BlobFacts {
  /** For ZRAN, this and `size` are those of the blob with the index. */
  digest?: string | undefined;
  size?: number | undefined;
  /** The id to give the blob in place of the file's name. */
  id?: string | undefined;
  tocDigest?: string | undefined;
  tocSize?: number | undefined;
}

export interface MergeOptions {
  /** Lowest first. Each `path` is a bootstrap, or a blob with one inlined, whose name is that blob's id. */
  layers: (BlobFacts & { path: string })[];
  /** Where the result goes. */
  bootstrap: string;
  /** A merged bootstrap that lies below the layers. */
  parentBootstrap?: string | undefined;
  /** The dictionary that the layers were built with. */
  chunkDict?: string | undefined;
  prefetchPaths?: readonly string[] | undefined;
}

function applyFacts(blob: Blob, { id, digest, size, tocDigest, tocSize }: BlobFacts): void {
  if (blob.metaBlob) {
    // The file is named after the gzip layer, which the bootstrap already knows.
    blob.id = id ?? blob.id;
    blob.metaBlob = { id: digest ?? blob.metaBlob.id, size: size ?? blob.metaBlob.size };
  } else {
    blob.id = digest ?? id ?? blob.id;
    blob.storedSize = size ?? blob.storedSize;
  }
  if (tocDigest !== undefined) blob.toc = { digest: Buffer.from(tocDigest, "hex"), size: tocSize ?? 0 };
}

export async function merge(options: MergeOptions): Promise<BuildResult> {
  const optional = (path?: string) => (path === undefined ? path : readBootstrapFile(path));
  const [parent, dictionary] = await Promise.all([options.parentBootstrap, options.chunkDict].map(optional));
  const borrowed = new Set(dictionary?.tree.blobs.map(({ id }) => id));
  const files = parent ? [parent] : [];
  for (const { path, ...facts } of options.layers) {
    const file = await readBootstrapFile(path);
    const own = file.inlinedIn ?? file.tree.blobs.findLast(({ id }) => !borrowed.has(id));
    if (own) applyFacts(own, facts);
    files.push(file);
  }
  const top = files.at(-1);
  if (!top) throw new LazuliError("USAGE", "there is no bootstrap to merge");
  const { fsVersion } = top;
  checkSameVersion(files, fsVersion);
  const trees = files.map(({ tree }) => tree);
  const known = new Map<string, Blob>();
  for (const blob of trees.flatMap(({ blobs }) => blobs)) {
    if ((known.get(blob.id) ?? blob).deviceSize !== blob.deviceSize) {
      const remedy = "Name each file after its blob's SHA-256, or give --blob-digests.";
      throw new LazuliError("USAGE", `two different blobs have the id ${blob.id}`, { remedy });
    }
    known.set(blob.id, blob);
  }
  for (const { root } of trees) restoreImplied(root);
  const tree = mergeTrees(trees, top.tree);
  const { nodes: prefetch, unmatched } = resolveHints(tree.root, options.prefetchPaths ?? []);
  await replaceFile(options.bootstrap, serialize({ ...tree, prefetch }, fsVersion));
  return { blobs: tree.blobs.map(({ id }) => id), fsVersion, compressor: tree.compressor, unmatched };
}
