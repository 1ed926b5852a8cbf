// A chunk dictionary: a lazy image whose chunks a conversion refers to rather than storing them again.
import { LazuliError } from "../errors.js";
import type { HeadDevice } from "../format/head.js";
import { loadTree } from "../format/rafs/load.js";
import type { Blob, Chunk, Tree } from "../format/tree.js";
import { readBootstrapLayer } from "../image/foreign/translate.js";
import { ociDigest } from "../native/digest.js";
import { bootstrapLayer, resolveManifest } from "../oci/manifest.js";
import { MEDIA } from "../oci/media.js";
import { openSource } from "../oci/open.js";
import { readGivenFile } from "../oci/settings.js";
import type { Descriptor, ImageSource, ImageTarget } from "../oci/types.js";
import { type BlobSettings, blobSettings, chunkDictionary } from "./blob.js";
import type { ConvertOptions } from "./options.js";
import { fetchHead } from "./sections.js";

export interface Dictionary {
  /** Of its bootstrap. */
  digest: string;
  /** The conversion's settings. The dictionary decides the chunk size and the digester where the user did not. */
  settings: BlobSettings;
  chunks: Map<string, Chunk>;
  blobCount: number;
  /** For those of its blobs that have an extent table. */
  devices: HeadDevice[];
  /** Makes one of its blobs present in `target`. */
  provide(blob: Blob, target: ImageTarget): Promise<Descriptor>;
  close(): void;
}

function makeDictionary(bootstrap: Buffer, devices: HeadDevice[], options: ConvertOptions, source?: ImageSource) {
  const tree: Tree = loadTree(bootstrap);
  if (tree.blobs.some((blob) => blob.metaBlob)) {
    throw new LazuliError("UNSUPPORTED", "an image made with --oci-ref cannot be a chunk dictionary");
  }
  const { chunkSize = tree.chunkSize, digester = tree.digester } = options;
  const settings = blobSettings({ ...options, chunkSize, digester });
  const provide = async ({ id, storedSize }: Blob, target: ImageTarget) => {
    const digest = `sha256:${id}`;
    const descriptor = {
      mediaType: MEDIA.nydusBlob,
      digest,
      size: source ? await source.blobSize(digest) : storedSize,
    };
    if (source) await target.copyBlob(source, descriptor);
    else if (!(await target.hasBlob(digest))) {
      throw new LazuliError("NOT_FOUND", `${target.name} lacks the chunk dictionary's blob ${digest}`, {
        remedy: "Name the dictionary by its image, so that its blobs can be copied.",
      });
    }
    return descriptor;
  };
  const chunks = chunkDictionary(tree, settings);
  const close = () => source?.close();
  return { digest: ociDigest(bootstrap), settings, chunks, blobCount: tree.blobs.length, devices, provide, close };
}

/** `name` is a reference, or as Nydus spells it: `bootstrap:registry:REF` or `bootstrap:local:FILE`. */
export async function openDictionary(name: string, options: ConvertOptions): Promise<Dictionary> {
  const file = /^bootstrap:local:(.*)/s.exec(name)?.[1];
  if (file !== undefined) return makeDictionary(readGivenFile(file), [], options);
  const reference = name.replace(/^bootstrap:registry:/, "");
  const source = await openSource(reference, options.chunkDictAccess ?? options.targetAccess);
  try {
    const platform = options.platform?.split(",")[0];
    const { manifest } = await resolveManifest((digest) => source.readManifest(digest), { platform, preferLazy: true });
    const layer = bootstrapLayer(manifest);
    if (!layer) {
      throw new LazuliError("NOT_LAZY", `the chunk dictionary ${reference} is not lazy`, {
        remedy: "Convert it first.",
      });
    }
    const { bootstrap } = await readBootstrapLayer(source, layer);
    return makeDictionary(bootstrap, (await fetchHead(source, layer))?.devices ?? [], options, source);
  } catch (error) {
    source.close();
    throw error;
  }
}
