// The names that OCI, Docker and Nydus give to documents, layers and annotations.

export const MEDIA = {
  ociManifest: "application/vnd.oci.image.manifest.v1+json",
  ociIndex: "application/vnd.oci.image.index.v1+json",
  ociConfig: "application/vnd.oci.image.config.v1+json",
  ociLayer: "application/vnd.oci.image.layer.v1.tar",
  ociLayerGzip: "application/vnd.oci.image.layer.v1.tar+gzip",
  ociLayerZstd: "application/vnd.oci.image.layer.v1.tar+zstd",
  ociEmpty: "application/vnd.oci.empty.v1+json",
  dockerManifest: "application/vnd.docker.distribution.manifest.v2+json",
  dockerIndex: "application/vnd.docker.distribution.manifest.list.v2+json",
  dockerConfig: "application/vnd.docker.container.image.v1+json",
  dockerLayerGzip: "application/vnd.docker.image.rootfs.diff.tar.gzip",
  nydusBlob: "application/vnd.oci.image.layer.nydus.blob.v1",
  /** The config of the lazy entry in a `--merge-platform` index. containerd does not unpack it. */
  nydusConfig: "application/vnd.nydus.image.config.v1+json",
  /** The `artifactType` of that entry. */
  nydusArtifact: "application/vnd.nydus.image.manifest.v1+json",
} as const;

const SNAPSHOT = "containerd.io/snapshot/";

export const ANNOTATION = {
  // On layers.
  blob: `${SNAPSHOT}nydus-blob`,
  bootstrap: `${SNAPSHOT}nydus-bootstrap`,
  fsVersion: `${SNAPSHOT}nydus-fs-version`,
  /** The digest of the gzip layer that a ZRAN blob indexes. */
  ref: `${SNAPSHOT}nydus-ref`,
  encryptedBlob: `${SNAPSHOT}nydus-encrypted-blob`,
  emptyLayer: `${SNAPSHOT}nydus-empty-layer`,
  stargzToc: `${SNAPSHOT}stargz/toc.digest`,
  // On manifests.
  sourceDigest: `${SNAPSHOT}nydus-source-digest`,
  sourceReference: `${SNAPSHOT}nydus-source-reference`,
  builderVersion: `${SNAPSHOT}nydus-builder-version`,
  // On the entries of an index.
  refName: "org.opencontainers.image.ref.name",
  imageName: "io.containerd.image.name",
  referenceType: "vnd.docker.reference.type",
} as const;

/** How `--merge-platform` marked its lazy entries, in `os.features`, before it used `artifactType`. */
export const NYDUS_OS_FEATURE = "nydus.remoteimage.v1";

export function isIndex(mediaType: string): boolean {
  return mediaType === MEDIA.ociIndex || mediaType === MEDIA.dockerIndex;
}

export function isManifest(mediaType: string): boolean {
  return mediaType === MEDIA.ociManifest || mediaType === MEDIA.dockerManifest;
}
