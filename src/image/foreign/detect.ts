import { ANNOTATION } from "../../oci/media.js";
import type { Manifest } from "../../oci/types.js";

/** Whether every layer is eStargz, with a digest for its table of contents. */
export function isEstargz({ layers }: Manifest): boolean {
  return layers.length > 0 && layers.every((layer) => layer.annotations?.[ANNOTATION.stargzToc] !== undefined);
}
