import { printable } from "../errors.js";
import { listCache, pruneCache } from "../image/cache/manage.js";
import { formatSize, parseSize } from "../units.js";
import { defineCommand, defineGroup } from "./command.js";
import { printableJson } from "./json.js";
import { cacheFlags, cacheOptions, jsonFlag } from "./shared-flags.js";
import { table } from "./table.js";

const list = defineCommand({
  flags: { ...cacheFlags, ...jsonFlag },
  async run(values) {
    const listing = listCache(cacheOptions(values));
    if (values.json) return console.log(printableJson(listing, 2));
    const rows = listing.images.map(({ name, digest, size, lastUsed, inUse }) => [
      name,
      digest?.slice(0, "sha256:".length + 12) ?? "",
      formatSize(size),
      inUse ? "in use" : lastUsed.replace(/\.\d+/, ""),
    ]);
    if (rows.length > 0) console.log(table([["IMAGE", "DIGEST", "SIZE", "LAST USED"], ...rows]));
    console.log(
      `${printable(listing.directory)} holds ${formatSize(listing.size)} of at most ${formatSize(listing.limit)}`,
    );
  },
});

const prune = defineCommand({
  flags: {
    keep: { value: "SIZE", help: "Stop once the cache holds no more than this (default: 0)" },
    "cache-dir": cacheFlags["cache-dir"],
    ...jsonFlag,
  },
  async run(values) {
    const result = pruneCache({ cacheDir: values["cache-dir"], keep: parseSize(values.keep ?? "0", "--keep") });
    console.log(
      values.json ? printableJson(result) : `Freed ${formatSize(result.freed)}; ${formatSize(result.size)} remain`,
    );
  },
});

export default defineGroup({
  list: ["List the cached images, and say how full the cache is", async () => ({ default: list })],
  prune: ["Remove what no mount uses, least recently used first", async () => ({ default: prune })],
});
