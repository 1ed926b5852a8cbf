import { execFileSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

export const IMAGES = "v6-zstd v6-lz4 v6-none v6-batch v6-dict zran v5-zstd v5-lz4 estargz estargz-odd".split(" ");
export const BOOTSTRAPS = ["v6-sha256.boot", "v5-sha256.boot", "inline-toc", "inline-v5"];

/** Unpacks the images that fixtures/README.md describes into `dir`. */
export function unpackFixtures(dir) {
  execFileSync("tar", ["-xzf", fileURLToPath(new URL("fixtures/images.tar.gz", import.meta.url)), "-C", dir]);
  const layout = join(dir, "layout");
  const blobPath = (digest) => join(layout, "blobs", ...digest.split(":"));
  const blob = (digest) => readFileSync(blobPath(digest));
  const { manifests } = JSON.parse(readFileSync(join(layout, "index.json")));
  const named = (tag) => manifests.find(({ annotations }) => Object.values(annotations).includes(tag));
  return {
    files: join(dir, "files"),
    reference: (tag) => `oci:${layout}:${tag}`,
    manifest: (tag) => JSON.parse(blob(named(tag).digest)),
    blob,
    /** Runs `work` while byte `at` of a blob is flipped. */
    async damaged(digest, at, work) {
      const bytes = blob(digest);
      writeFileSync(blobPath(digest), Buffer.from(bytes).fill(bytes[at] ^ 0x10, at, at + 1));
      try {
        await work();
      } finally {
        writeFileSync(blobPath(digest), bytes);
      }
    },
  };
}
