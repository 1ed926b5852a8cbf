import { createRequire } from "node:module";
import type * as Koffi from "koffi";
import { LazuliError } from "../errors.js";
import { builtFile } from "../package.js";

/** Runs `make` at the first call and keeps its result, so that only what is used gets loaded. */
export function once<T>(make: () => T): () => T {
  let made: { value: T } | undefined;
  return () => {
    made ??= { value: make() };
    return made.value;
  };
}

/** Loaded at its first use, so that a start's first request need not wait for it. */
export const koffi = once((): typeof Koffi => createRequire(builtFile("package.js"))("koffi"));

/** Opens a shared library of the host, or says which package holds it. */
export function systemLibrary(file: string, debianPackage: string): Koffi.LibraryHandle {
  try {
    // Later Nodes export a zstd of their own. Without `deep`, the library's calls to itself would end up there.
    return koffi().load(file, { deep: true });
  } catch (cause) {
    const remedy = `Install it (on Debian and Ubuntu: apt install ${debianPackage}).`;
    throw new LazuliError("HOST", `this host has no ${file}`, { remedy, cause });
  }
}

/** The symbols of the running process: the C library, and the zlib built into Node. */
export const self = once(() => koffi().load(null));
