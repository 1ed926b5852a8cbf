// The entry points of this layer. Only the code that reads a registry is loaded ahead of need.
import { LazuliError } from "../errors.js";
import { blobId } from "../format/rafs/blob-id.js";
import { checkLayoutName, parseReference } from "./reference.js";
import { RegistrySource } from "./registry/source.js";
import type { AccessOptions, Backend, BlobSource, ImageSource, ImageTarget } from "./types.js";

/** It makes no request. */
export async function openSource(reference: string, access: AccessOptions = {}): Promise<ImageSource> {
  const parsed = parseReference(reference);
  if (parsed.transport === "registry") return RegistrySource.open(parsed, access);
  if (parsed.transport === "oci") return new (await import("./local/layout.js")).LayoutSource(parsed);
  return (await import("./local/archive.js")).openArchive(parsed);
}

/** An archive is written whole by `commit`, so that must be the last write. */
export async function openTarget(reference: string, access: AccessOptions = {}): Promise<ImageTarget> {
  const parsed = parseReference(reference);
  if (parsed.transport === "registry")
    return (await import("./registry/target.js")).RegistryTarget.open(parsed, access);
  if (parsed.digest) throw new LazuliError("USAGE", `the target ${reference} should be named by a tag, not a digest`);
  if (parsed.tag !== undefined) checkLayoutName(parsed.tag);
  if (parsed.transport === "oci") return new (await import("./local/layout-target.js")).LayoutTarget(parsed);
  if (parsed.transport === "oci-archive") return (await import("./local/archive-target.js")).ArchiveTarget.open(parsed);
  throw new LazuliError("UNSUPPORTED", `${reference} can be a source, but not a target`, {
    remedy: "Write oci-archive:FILE instead.",
  });
}

export async function openBackend(backend: Backend): Promise<BlobSource> {
  switch (backend.type) {
    case "registry":
      return openSource(backend.repository, backend.access);
    case "s3":
      return (await import("./backends.js")).openS3(backend);
    case "http-proxy":
      return (await import("./backends.js")).openHttpProxy(backend);
    case "localfs": {
      const [{ LocalBlobs }, { filesAt }] = await Promise.all([import("./local/blobs.js"), import("./local/files.js")]);
      const { dirs, blobFile } = backend;
      const files = filesAt((id) => (blobFile ? [blobFile] : dirs.map((dir) => `${dir}/${id}`)));
      return new LocalBlobs(blobFile ?? dirs.join(", "), files, blobId);
    }
  }
}
