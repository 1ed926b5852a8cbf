import { create } from "../convert/builder/create.js";
import { LazuliError } from "../errors.js";
import { parseSize } from "../units.js";
import { defineCommand } from "./command.js";
import {
  batchFlag,
  buildFlags,
  buildOptions,
  refuseBatches,
  reportUnmatched,
  unsupported,
  writeOutputJson,
} from "./nydus/common.js";

const TYPES = {
  "dir-rafs": "directory",
  directory: "directory",
  "tar-rafs": "tar",
  "targz-rafs": "tar",
  "estargz-rafs": "tar",
  "targz-ref": "ref",
  "estargz-ref": "ref",
} as const;

export default defineCommand({
  operands: "SOURCE",
  flags: {
    type: {
      value: "TYPE",
      short: "t",
      aliases: ["source-type"],
      choices: Object.keys(TYPES) as (keyof typeof TYPES)[],
      help: "What SOURCE is, and what to make of it (default: dir-rafs)",
    },
    bootstrap: { value: "FILE", short: "B", help: "Where the bootstrap goes" },
    "blob-inline-meta": { aliases: ["inline-bootstrap"], help: "Put the bootstrap in the blob instead" },
    blob: { value: "FILE", short: "b", help: "Where the blob goes" },
    "blob-dir": { value: "DIR", short: "D", help: "Or the folder in which it is named by its id" },
    "blob-id": { value: "ID", help: "Default: the blob's SHA-256" },
    "fs-version": { value: "N", short: "v", choices: ["6", "5"], help: "The RAFS version (default: 6)" },
    compressor: { value: "NAME", choices: ["zstd", "lz4_block", "gzip", "none"], help: "Default: zstd" },
    digester: { value: "NAME", choices: ["sha256", "blake3"], help: "Default: sha256" },
    "chunk-size": { value: "SIZE", help: "A power of two from 4K to 16M (default: 1M)" },
    "whiteout-spec": { value: "NAME", choices: ["oci", "overlayfs", "none"], help: "Default: oci" },
    repeatable: { help: "Make root the owner of everything" },
    ...buildFlags,
    features: { value: "NAME", choices: ["blob-toc"], help: "Always on" },
    "aligned-chunk": { help: "Always on" },
    "disable-check": { help: "Ignored" },
    ...batchFlag,
    // Nydus's converter would go on without encrypting if the help did not name this flag.
    encrypt: { short: "E", help: "Refused" },
  },
  async run(values, [source]) {
    refuseBatches(values["batch-size"]);
    if (values.encrypt) throw unsupported("--encrypt");
    const { bootstrap, "fs-version": version, "chunk-size": chunkSize } = values;
    if (values["blob-inline-meta"] === (bootstrap !== undefined)) {
      throw new LazuliError("USAGE", "give either --bootstrap or --blob-inline-meta");
    }
    const result = await create({
      source,
      type: TYPES[values.type ?? "dir-rafs"],
      bootstrap,
      blob: values.blob,
      blobDir: values["blob-dir"],
      blobId: values["blob-id"],
      fsVersion: version === undefined ? version : (Number(version) as 5 | 6),
      compressor: values.compressor,
      digester: values.digester,
      chunkSize: chunkSize === undefined ? chunkSize : parseSize(chunkSize, "--chunk-size"),
      whiteouts: values["whiteout-spec"],
      rootOwned: values.repeatable,
      ...(await buildOptions(values)),
    });
    // A converter gives each layer the whole image's list.
    if (values["whiteout-spec"] !== "none") reportUnmatched(result);
    await writeOutputJson(values["output-json"], bootstrap, result);
  },
});
