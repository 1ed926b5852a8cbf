import type { AccessOptions } from "../oci/types.js";
import type { ImageSpec } from "./types.js";

/** A reference stands for its spec with all defaults. */
export function specOf(image: ImageSpec | string): ImageSpec {
  return typeof image === "string" ? { origin: { reference: image } } : image;
}

/** `spec` with other credentials and connection settings, if its origin takes any. */
export function withAccess(spec: ImageSpec, access: AccessOptions): ImageSpec {
  const { origin } = spec;
  if ("reference" in origin) return { ...spec, origin: { ...origin, access } };
  if (!("access" in origin.backend)) return spec;
  return { ...spec, origin: { ...origin, backend: { ...origin.backend, access } } };
}
