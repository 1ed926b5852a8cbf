import { hash } from "node:crypto";
import { createRequire } from "node:module";
import { builtFile } from "../package.js";

export type DigestAlgorithm = "sha256" | "blake3";

let blake: typeof import("@napi-rs/blake-hash") | undefined;

/** The 32-byte digest of `bytes`. */
export function digest(algorithm: DigestAlgorithm, bytes: Uint8Array): Buffer {
  if (algorithm === "sha256") return hash("sha256", bytes, "buffer");
  blake ??= createRequire(builtFile("package.js"))("@napi-rs/blake-hash") as NonNullable<typeof blake>;
  return blake.blake3(Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length));
}

export function sha256Hex(bytes: Uint8Array | string): string {
  return hash("sha256", bytes);
}

/** A digest as OCI spells it: `sha256:` and lowercase hex. */
export function ociDigest(bytes: Uint8Array | string): string {
  return `sha256:${sha256Hex(bytes)}`;
}
