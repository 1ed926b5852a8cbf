// A ZRAN image reads its data from gzip layers that its manifest does not list, since containerd would download them.
import { hasCode, LazuliError } from "../errors.js";
import { makeDocument, parseManifest } from "./manifest.js";
import { ANNOTATION, MEDIA } from "./media.js";
import { digestHex } from "./reference.js";
import { referrersTag } from "./referrers.js";
import { mapConcurrently } from "./stream.js";
import type { Descriptor, Document, ImageSource, ImageTarget } from "./types.js";

/**
 * Copies the original layers that `lazy` names, if any, and lists them in a companion manifest, tagged
 * `sha256-<hex of lazy>.layers`, so that a registry's garbage collector keeps them. Call it before `commit`.
 */
export async function keepOriginalLayers(source: ImageSource, target: ImageTarget, lazy: Document): Promise<void> {
  const named = parseManifest(lazy.bytes).layers.flatMap(({ annotations }) => annotations?.[ANNOTATION.ref] ?? []);
  if (named.length === 0) return;
  const layers = await mapConcurrently([...new Set(named)], async (digest): Promise<Descriptor> => {
    digestHex(digest);
    const size = await source.blobSize(digest).catch((cause) => {
      if (!hasCode(cause, "NOT_FOUND")) throw cause;
      const remedy = "Copy the original image into that repository, or convert it again.";
      const message = `${source.name} lacks the original layer ${digest}, which its ZRAN index points into`;
      throw new LazuliError("NOT_FOUND", message, { remedy, cause });
    });
    const layer = { mediaType: MEDIA.ociLayerGzip, digest, size };
    await target.copyBlob(source, layer);
    return layer;
  });
  // An image's config type is the one that every registry accepts. With no platform in it, no runtime takes it for one.
  const config = makeDocument(MEDIA.ociConfig, {});
  if (!(await target.hasBlob(config.descriptor.digest))) await target.writeBlob([config.bytes]);
  const companion = { schemaVersion: 2, mediaType: MEDIA.ociManifest, config: config.descriptor, layers };
  await target.writeManifest(
    makeDocument(MEDIA.ociManifest, companion),
    `${referrersTag(lazy.descriptor.digest)}.layers`,
  );
}
