// Reads the parts of a Lazuli image that a digest of their own pins, straight from its source.
import { decodeHead, HEAD_ANNOTATION, type Head, parseSection, type Section, unpackSection } from "../format/head.js";
import { gunzipInto } from "../native/zlib.js";
import { readBytes } from "../oci/manifest.js";
import type { BlobSource, Descriptor } from "../oci/types.js";

type Decode = Parameters<typeof unpackSection>[3];

export async function fetchSection(source: BlobSource, blob: string, section: Section, what: string, decode?: Decode) {
  return unpackSection(await readBytes(source, blob, section.offset, section.storedSize), section, what, decode);
}

/** The head in a bootstrap `layer`, if it has one. */
export async function fetchHead(source: BlobSource, layer: Descriptor): Promise<Head | undefined> {
  const annotation = layer.annotations?.[HEAD_ANNOTATION];
  if (annotation === undefined) return undefined;
  const what = `the head of ${source.name}`;
  return decodeHead(await fetchSection(source, layer.digest, parseSection(annotation, what), what, gunzipInto));
}
