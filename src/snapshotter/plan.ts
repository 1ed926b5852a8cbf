// Which layers of an image need no download, and what stands for them.
import { isEstargz } from "../image/foreign/detect.js";
import { ociDigest, sha256Hex } from "../native/digest.js";
import { bootstrapLayer, isLazyEntry } from "../oci/manifest.js";
import { ANNOTATION, MEDIA } from "../oci/media.js";
import { formatPlatform } from "../oci/platform.js";
import type { Descriptor, Document, Index, Manifest } from "../oci/types.js";

export interface LazyPlan {
  /** A "nydus" image's layers cannot be unpacked. The others are ordinary tar layers as well. */
  kind: "nydus" | "estargz" | "merged index" | "referrer";
  /** How many layers, from the bottom, it stands for. Those above, as a commit adds, are unpacked. */
  depth: number;
  /** The same for two plans only if they give the same tree. */
  identity: string;
  /** The digest of the manifest to serve or, for a referrer, of its subject. */
  manifest: string;
  manifestText?: string;
}

export function chainId(parent: string | undefined, diffId: string): string {
  return parent ? ociDigest(`${parent} ${diffId}`) : diffId;
}

export function isNydusLayer({ mediaType, annotations }: Partial<Descriptor>): boolean {
  return mediaType === MEDIA.nydusBlob || [ANNOTATION.blob, ANNOTATION.bootstrap].some((name) => annotations?.[name]);
}

/** Serves `layers` in place of the manifest's own. `document` is given if they are the same. */
function planLayers(kind: LazyPlan["kind"], manifest: Manifest, layers: Descriptor[], document?: Document): LazyPlan {
  const manifestText = document?.bytes.toString() ?? JSON.stringify({ ...manifest, layers });
  const pinned = layers.map(({ digest, annotations }) => [digest, Object.entries(annotations ?? {}).sort()]);
  const identity = sha256Hex(JSON.stringify(pinned));
  return { kind, depth: layers.length, identity, manifest: ociDigest(manifestText), manifestText };
}

/** The plan that an image's own layers allow. */
export function ownPlan(document: Document, manifest: Manifest): LazyPlan | undefined {
  const bootstrap = bootstrapLayer(manifest);
  const { layers } = manifest;
  const end = bootstrap
    ? layers.indexOf(bootstrap) + 1
    : layers.findIndex((layer) => !isEstargz({ ...manifest, layers: [layer] }));
  const lazy = end < 0 ? layers : layers.slice(0, end);
  if (lazy.length === 0) return undefined;
  return planLayers(
    bootstrap ? "nydus" : "estargz",
    manifest,
    lazy,
    lazy.length === layers.length ? document : undefined,
  );
}

/** A Nydus image read from its bootstrap layer alone: without the annotations of ours, which no diff id covers. */
export function barePlan(manifest: Manifest, depth: number): LazyPlan {
  const layers = manifest.layers.slice(0, depth).map((layer) => {
    const kept = Object.entries(layer.annotations ?? {}).filter(([name]) => name.includes("/nydus-"));
    return { ...layer, annotations: Object.fromEntries(kept) };
  });
  return planLayers("nydus", manifest, layers);
}

/** The lazy twin that `index` holds for the plain manifest `digest`. */
export function twinPlan({ manifests }: Index, digest: string, { layers }: Manifest): LazyPlan | undefined {
  const platformOf = ({ platform }: Descriptor) => platform && formatPlatform(platform);
  const plain = manifests.find((entry) => entry.digest === digest);
  const twin = plain && manifests.find((entry) => isLazyEntry(entry) && platformOf(entry) === platformOf(plain));
  return twin && { kind: "merged index", depth: layers.length, identity: twin.digest, manifest: twin.digest };
}

/** Whoever may push to a repository may attach a referrer, so the identity holds only within that one. */
export function referrerPlan(repository: string, digest: string, { layers }: Manifest): LazyPlan {
  return { kind: "referrer", depth: layers.length, identity: `${repository}@${digest}`, manifest: digest };
}
