// An eStargz image as a v6 bootstrap over its layers, built from their tables of contents.
import { LazuliError } from "../../errors.js";
import { type EstargzLayer, readFooter, readToc, TOC_NAME } from "../../format/estargz.js";
import { LayerBuilder } from "../../format/layer.js";
import { checkLimit } from "../../format/limits.js";
import { mergeTrees } from "../../format/merge.js";
import { writeBootstrap } from "../../format/rafs/write.js";
import type { Blob, Node, Tree } from "../../format/tree.js";
import { ociDigest } from "../../native/digest.js";
import { digestMismatch, readBytes } from "../../oci/manifest.js";
import { ANNOTATION } from "../../oci/media.js";
import { mapConcurrently } from "../../oci/stream.js";
import type { BlobSource, Descriptor, Manifest } from "../../oci/types.js";
import { againIfDamaged } from "../fetch/remote.js";
import type { Translation } from "../types.js";
import { readArchive } from "./archive.js";

/** Each file lies in one piece on its device, so this chunk size need not be the layers' own. */
const SETTINGS = { chunkSize: 4 << 20, compressor: "gzip", digester: "sha256" } as const;

const LAYERS_AT_ONCE = 16;

/** A table of contents is about a hundredth of its layer. Reading that much with the footer often saves a request. */
const tailSize = (layerSize: number) => Math.min(layerSize, Math.max(16384, Math.ceil(layerSize / 100)), 1 << 20);

async function fetchToc(source: BlobSource, layer: Descriptor, spend: (bytes: number) => void): Promise<EstargzLayer> {
  const { digest, size, annotations } = layer;
  const what = `the table of contents of layer ${digest}`;
  const tailAt = size - tailSize(size);
  const tail = await readBytes(source, digest, tailAt, size - tailAt);
  const { offset, end } = readFooter(tail, size);
  const rest = offset < tailAt ? [await readBytes(source, digest, offset, tailAt - offset)] : [];
  const stored = Buffer.concat([...rest, tail.subarray(Math.max(0, offset - tailAt), end - tailAt)]);
  const wanted = (path: string, bytes: number) => {
    spend(bytes);
    return path === TOC_NAME;
  };
  const json = (await readArchive(stored, what, wanted)).get(TOC_NAME);
  if (!json) throw new LazuliError("MALFORMED", `${what} holds no ${TOC_NAME}`);
  const pinned = annotations?.[ANNOTATION.stargzToc] ?? "";
  if (ociDigest(json) !== pinned) throw digestMismatch(what, pinned, ociDigest(json));
  return readToc(json, offset);
}

function layerTree({ entries, hinted, deviceSize }: EstargzLayer, { digest, size }: Descriptor): Tree {
  const { chunkSize, ...algorithms } = SETTINGS;
  const id = digest.slice(digest.indexOf(":") + 1);
  const blob: Blob = { id, chunkCount: 0, features: 0, storedSize: size, deviceSize, ...algorithms };
  // Only the place of a chunk goes into a bootstrap that has no chunk table.
  const unused = { index: 0, digest: Buffer.alloc(0), compressed: true, storedOffset: 0, storedSize: 0 };
  const builder = new LayerBuilder();
  const prefetch: Node[] = [];
  for (const [i, entry] of entries.entries()) {
    const file = builder.add(entry);
    if (!file) continue;
    if (i < hinted) prefetch.push(file);
    for (let at = 0; at < file.size; at += chunkSize) {
      const place = { deviceOffset: entry.deviceOffset + at, size: Math.min(chunkSize, file.size - at) };
      file.chunks?.push({ blob, ...place, ...unused });
    }
  }
  return { root: builder.root, blobs: [blob], prefetch, ...SETTINGS };
}

export async function translateEstargz(source: BlobSource, { layers }: Manifest): Promise<Translation> {
  let spent = 0;
  const spend = (bytes: number) => {
    spent += bytes;
    checkLimit("tocBytes", spent, "bytes in the image's tables of contents");
  };
  const tocs = await mapConcurrently(
    layers,
    (layer) => againIfDamaged(() => fetchToc(source, layer, spend)),
    LAYERS_AT_ONCE,
  );
  const trees = tocs.map((toc, i) => layerTree(toc, layers[i]));
  const tree = { ...mergeTrees(trees, SETTINGS), prefetch: trees.flatMap(({ prefetch }) => prefetch) };
  const devices = tree.blobs.map((blob) => {
    const at = trees.findIndex(({ blobs }) => blobs[0] === blob);
    return { blob: layers[at].digest, size: blob.deviceSize, table: tocs[at].table };
  });
  return { bootstrap: writeBootstrap(tree, { chunkTable: false }), devices };
}
