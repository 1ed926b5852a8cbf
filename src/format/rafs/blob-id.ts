// A blob's id is its SHA-256 in hex or, outside a registry, any plain word. It becomes part of a URL or a file name.
import { LazuliError } from "../../errors.js";

export const isBlobId = (id: string) => /^\w[\w.-]{0,63}$/.test(id);

export function checkBlobId(id: string): string {
  if (!isBlobId(id)) throw new LazuliError("MALFORMED", `"${id}" is not a blob id`);
  return id;
}

/** The id behind a name of the form `sha256:ID`, which is how readers ask for a blob. */
export function blobId(digest: string): string {
  return checkBlobId(digest.slice("sha256:".length));
}
