// Builds a blob and a bootstrap, as files, from one directory or tar.
import { createHash } from "node:crypto";
import { createReadStream } from "node:fs";
import { lstat, open, rename, stat } from "node:fs/promises";
import { dirname, join } from "node:path";
import { LazuliError } from "../../errors.js";
import { eachNode, mergeTrees } from "../../format/merge.js";
import { resolveHints } from "../../format/paths.js";
import { isBlobId } from "../../format/rafs/blob-id.js";
import type { Blob, Tree } from "../../format/tree.js";
import { partialFile, replaceFile } from "../../oci/local/files.js";
import { digestHex } from "../../oci/reference.js";
import { unreadable } from "../../oci/settings.js";
import { removeTemporary } from "../../temporary.js";
import { type BlobOptions, blobSettings, buildBlob, chunkDictionary, type StoreBlob } from "../blob.js";
import { readLayer } from "../decompress.js";
import type { ConvertOptions } from "../options.js";
import { buildZranBlob } from "../zran.js";
import {
  type BuildResult,
  checkSameVersion,
  markImplied,
  readBootstrapFile,
  refuseLinksBelow,
  restoreImplied,
  serialize,
} from "./bootstraps.js";
import { readDirectory } from "./directory.js";

export interface CreateOptions
  extends Pick<ConvertOptions, "fsVersion" | "compressor" | "digester" | "chunkSize" | "prefetchPaths"> {
  /** A directory, or a plain, gzip or zstd tar, which may be a FIFO. */
  source: string;
  /** "ref" writes only an index into a gzipped tar (ZRAN). */
  type: "directory" | "tar" | "ref";
  /** Where the bootstrap goes. Without it, into the blob. */
  bootstrap?: string | undefined;
  /** The blob's file, which may be a FIFO; or else `blobDir`, where it is named by its id. */
  blob?: string | undefined;
  blobDir?: string | undefined;
  /** Default: the blob's SHA-256. */
  blobId?: string | undefined;
  /** Default "oci". With "none", whiteouts are kept for a later merge, as they are in any tar without a parent. */
  whiteouts?: "oci" | "overlayfs" | "none" | undefined;
  /** A bootstrap to lay the source over. */
  parentBootstrap?: string | undefined;
  /** A bootstrap whose chunks are referred to rather than stored again. */
  chunkDict?: string | undefined;
  /** Make root the owner of everything. */
  rootOwned?: boolean | undefined;
}

const usage = (problem: string) => new LazuliError("USAGE", problem);

const isDirectory = async (path: string) => (await stat(path).catch((cause) => unreadable(path, cause))).isDirectory();

function storeIn(path: string, mode = 0o666): StoreBlob {
  return async (content) => {
    const hash = createHash("sha256");
    const file = await open(path, "w", mode & 0o777);
    let size = 0;
    try {
      for await (const bytes of content) {
        hash.update(bytes);
        size += bytes.length;
        await file.writeFile(bytes);
      }
    } finally {
      await file.close();
    }
    return { digest: `sha256:${hash.digest("hex")}`, size };
  };
}

async function checkOptions({ source, type, blob, blobDir, blobId, ...options }: CreateOptions): Promise<void> {
  if ((blob === undefined) === (blobDir === undefined)) throw usage("give either --blob or --blob-dir");
  if (blobDir !== undefined && !(await isDirectory(blobDir))) throw usage(`${blobDir} is not a directory`);
  if (blobId !== undefined && !isBlobId(blobId)) throw usage(`"${blobId}" cannot be a blob id`);
  if (type === "ref" && (options.fsVersion === 5 || options.chunkDict !== undefined)) {
    throw usage("an index into a gzip layer needs --fs-version 6, and takes no --chunk-dict");
  }
  if (options.whiteouts === "none" && options.parentBootstrap !== undefined) {
    throw usage("--parent-bootstrap applies whiteouts, so it excludes --whiteout-spec none");
  }
  if ((await isDirectory(source)) !== (type === "directory")) {
    throw usage(`${source} is ${type === "directory" ? "not " : ""}a directory: give the right --type`);
  }
}

export async function create(options: CreateOptions): Promise<BuildResult> {
  await checkOptions(options);
  const { source, type, blobDir = "", whiteouts = "oci" } = options;
  const [parent, dictionary] = await Promise.all(
    [options.parentBootstrap, options.chunkDict].map((path) => (path === undefined ? path : readBootstrapFile(path))),
  );
  // What must equal the parent's and the dictionary's is theirs by default.
  const model = parent ?? dictionary;
  const settings = blobSettings({
    fsVersion: options.fsVersion ?? model?.fsVersion,
    compressor: options.compressor ?? (model?.fsVersion === 5 ? model.tree.compressor : undefined),
    digester: options.digester ?? model?.tree.digester,
    chunkSize: options.chunkSize ?? model?.tree.chunkSize,
  });
  const { fsVersion } = settings;
  checkSameVersion([parent, dictionary], fsVersion);

  let [blobs, unmatched]: [Blob[], string[]] = [[], []];
  function finish(layer: Tree): Buffer {
    if (options.rootOwned) eachNode(layer.root, (node) => Object.assign(node, { uid: 0, gid: 0 }));
    let tree = layer;
    if (parent) restoreImplied(parent.tree.root);
    else refuseLinksBelow(layer.root);
    if (parent || (type === "directory" && whiteouts !== "none")) {
      tree = mergeTrees(parent ? [parent.tree, layer] : [layer], layer);
    } else markImplied(layer.root);
    const hints = resolveHints(tree.root, options.prefetchPaths ?? []);
    [blobs, unmatched] = [tree.blobs, hints.unmatched];
    return serialize({ ...tree, prefetch: hints.nodes }, fsVersion);
  }

  const blobOptions: BlobOptions = {
    ...settings,
    dictionary: dictionary && chunkDictionary(dictionary.tree, settings),
    inlineBootstrap: options.bootstrap === undefined ? finish : undefined,
  };
  // As in `replaceFile`, but the blob takes its place only once the bootstrap is written too.
  const old = options.blob === undefined ? undefined : await lstat(options.blob).catch(() => undefined);
  const inPlace = old?.isFile() === false ? options.blob : undefined;
  const path = inPlace ?? partialFile(options.blob === undefined ? blobDir : dirname(options.blob));
  const store = storeIn(path, old?.mode);
  try {
    const bytes = () => createReadStream(source, { highWaterMark: 1 << 19 });
    const entries = () =>
      type === "tar" ? readLayer(bytes()) : readDirectory(source, { overlayfs: whiteouts === "overlayfs" });
    const { blob, stored, trees } = await (type === "ref"
      ? buildZranBlob(bytes(), blobOptions, store)
      : buildBlob([entries()], blobOptions, store));
    blob.id = options.blobId ?? blob.id;
    const isNeeded = blob.chunkCount > 0 || options.bootstrap === undefined || options.blob !== undefined;
    const name = type === "ref" ? digestHex(stored.digest) : blob.id;
    if (options.bootstrap !== undefined) await replaceFile(options.bootstrap, finish(trees[0]));
    if (!inPlace && isNeeded) await rename(path, options.blob ?? join(blobDir, name));
    return { blobs: blobs.map(({ id }) => id), fsVersion, compressor: blob.compressor, unmatched };
  } finally {
    if (!inPlace) removeTemporary(path);
  }
}
