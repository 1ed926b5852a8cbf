import { promisify } from "node:util";
import { gzip } from "node:zlib";
import { ociDigest } from "#src/native/digest.js";
import { makeDocument } from "#src/oci/manifest.js";
import { MEDIA } from "#src/oci/media.js";
import { hostPlatform } from "#src/oci/platform.js";
import type { Registry } from "./registry.js";

/** Stores an ordinary image of one layer as `NAME:latest`, and returns that layer. */
export async function putPlainImage(registry: Registry, name: string, tar: Buffer, command: string[] = []) {
  const packed = await promisify(gzip)(tar, { chunkSize: 1 << 20 });
  const layer = { mediaType: MEDIA.ociLayerGzip, digest: registry.putBlob(name, packed), size: packed.length };
  const config = makeDocument(MEDIA.ociConfig, {
    ...hostPlatform(),
    config: { Cmd: command },
    rootfs: { type: "layers", diff_ids: [ociDigest(tar)] },
  });
  registry.putBlob(name, config.bytes);
  const manifest = { schemaVersion: 2, mediaType: MEDIA.ociManifest, config: config.descriptor, layers: [layer] };
  registry.putManifest(name, "latest", MEDIA.ociManifest, makeDocument(MEDIA.ociManifest, manifest).bytes);
  return layer;
}
