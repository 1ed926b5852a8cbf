// Reading an OCI image layout, from a folder or from an archive.
import { hasCode, LazuliError } from "../../errors.js";
import { documentOf, parseIndex } from "../manifest.js";
import { ANNOTATION } from "../media.js";
import { digestHex, formatReference, type LocalReference, parseReference } from "../reference.js";
import { referrersByTag } from "../referrers.js";
import type { Descriptor, Document, ImageSource } from "../types.js";
import { LocalBlobs } from "./blobs.js";
import { type Files, filesAt, type Region, readAll } from "./files.js";

export function blobPath(digest: string): string {
  return `blobs/${digest.split(":")[0]}/${digestHex(digest)}`;
}

export interface Named<Image> {
  image: Image;
  names: string[];
}

/** The digests in a layout's index.json, with their names. */
export async function layoutImages(index: Region): Promise<Named<string>[]> {
  return parseIndex(await readAll(index), index.name).manifests.map(({ digest, annotations }) => ({
    image: digest,
    names: [annotations?.[ANNOTATION.refName] ?? [], annotations?.[ANNOTATION.imageName] ?? []].flat(),
  }));
}

/** Tags made from a digest hold what belongs to another image: its referrers, or its original layers. */
export const isProper = ({ names }: Named<unknown>) => !names.some((name) => /^sha\d+-[a-f\d]{64}/.test(name));

/** The image that `tag` names. With no tag: the only one, or else `latest`. */
export function pickImage<Image>(images: Named<Image>[], { tag, ...place }: LocalReference): Image {
  const expand = (name: string) => {
    try {
      return formatReference(parseReference(name));
    } catch (error) {
      if (hasCode(error, "USAGE")) return name;
      throw error;
    }
  };
  const proper = images.filter(isProper);
  const wanted = tag ?? "latest";
  const found =
    (tag === undefined && new Set(proper.map(({ image }) => image)).size === 1 ? proper[0] : undefined) ??
    images.findLast(({ names }) => names.includes(wanted)) ??
    images.findLast(({ names }) => names.some((name) => /[:/]/.test(name) && expand(name) === expand(wanted)));
  if (found) return found.image;
  const name = formatReference(place);
  const known = [...new Set(proper.flatMap(({ names }) => names))].slice(0, 10).join(", ");
  const remedy = known ? `Write ${name}:NAME with one of: ${known}.` : undefined;
  if (tag === undefined && proper.length > 1)
    throw new LazuliError("USAGE", `${name} holds several images`, { remedy });
  throw new LazuliError("NOT_FOUND", `${name} holds no image${tag ? ` named ${tag}` : ""}`, { remedy });
}

export class LayoutSource extends LocalBlobs implements ImageSource {
  readonly #reference: LocalReference;
  readonly #files: Files;

  constructor(reference: LocalReference, files: Files = filesAt((name) => [`${reference.path}/${name}`])) {
    super(formatReference(reference), files, blobPath);
    this.#reference = reference;
    this.#files = files;
  }

  async readManifest(digest = this.#reference.digest): Promise<Document> {
    return digest ? documentOf(await readAll(await this.region(digest)), digest) : this.readTag(this.#reference.tag);
  }

  referrers(digest: string): Promise<Descriptor[]> {
    return referrersByTag((tag) => this.readTag(tag), digest);
  }

  async readTag(tag: string | undefined): Promise<Document> {
    const index = await this.#files.find("index.json");
    if (!index) {
      throw new LazuliError("NOT_FOUND", `${this.#reference.path} is not an OCI layout: it has no index.json`, {
        remedy: "Check the path. An archive is written oci-archive:FILE or docker-archive:FILE.",
      });
    }
    return this.readManifest(pickImage(await layoutImages(index), { ...this.#reference, tag }));
  }
}
