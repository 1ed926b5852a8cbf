// Where the devices of an image come from: from its head, or from a translation of its own metadata.
import { LazuliError } from "../errors.js";
import { Codec, ExtentTableBuilder, encodeExtentTable } from "../format/extents.js";
import { decodeHead, parseSection } from "../format/head.js";
import { digest, sha256Hex } from "../native/digest.js";
import { gunzipInto } from "../native/zlib.js";
import type { Descriptor } from "../oci/types.js";
import type { Cache } from "./cache/cache.js";
import type { Entry } from "./cache/entry.js";
import type { DeviceOrigin } from "./device.js";
import type { Remote } from "./fetch/remote.js";
import type { Translation } from "./types.js";

export interface Layout {
  /** The bootstrap, then the blobs. */
  origins: DeviceOrigin[];
  /** The bytes at the start of the bootstrap that hold the tree. */
  treeSize: number;
  /** It was made from another format's metadata, and validated on the way. */
  translated: boolean;
}

/** A blob's files are named by the hash of its table, so an image can only write what that table vouches for. */
function blobOrigin(
  cache: Cache,
  tableHash: string,
  origin: Omit<DeviceOrigin, "entry" | "table" | "fetchTable">,
  fetchTable: () => Promise<Buffer>,
): DeviceOrigin {
  const entry = cache.entry(`blob-${tableHash}`);
  return {
    ...origin,
    entry,
    table: () => entry.read("table"),
    async fetchTable() {
      const table = await fetchTable();
      entry.write("table", table);
      return table;
    },
  };
}

function bootstrapOrigin(
  table: Buffer,
  origin: Omit<DeviceOrigin, "windowBlob" | "tableBytes" | "table" | "fetchTable">,
): DeviceOrigin {
  return { ...origin, windowBlob: origin.blob, tableBytes: 0, table: () => table, fetchTable: async () => table };
}

/** For an image whose bootstrap `layer` names a head in `annotation`. */
export async function layoutFromHead(
  layer: Descriptor,
  annotation: string,
  { entry, cache, remote }: { entry: Entry; cache: Cache; remote: Remote },
): Promise<Layout> {
  const cached = entry.read("head");
  const what = "the image's head";
  const bytes = cached ?? (await remote.readSection(layer.digest, parseSection(annotation, what), what, gunzipInto));
  const { bootstrap, devices } = decodeHead(bytes);
  if (!cached) entry.write("head", bytes);
  const blobs = devices.map(({ blob, size, index }) =>
    blobOrigin(
      cache,
      index.sha256,
      { size, blob, windowBlob: index.blob, tableBytes: index.storedSize, source: remote },
      () => remote.readSection(index.blob, index, `the index of blob ${blob}`),
    ),
  );
  const table = Buffer.from(bootstrap.table, "base64");
  const first = bootstrapOrigin(table, { size: bootstrap.size, entry, blob: layer.digest, source: remote });
  return { origins: [first, ...blobs], treeSize: bootstrap.treeSize, translated: false };
}

/** What is kept of a translation, beside the bootstrap and the tables that it gave. */
interface Summary {
  size: number;
  table: string;
  devices: { blob: string; size: number; tableHash: string }[];
}

const SLICE = 256 * 1024;

function summarize({ bootstrap, devices }: Translation) {
  const builder = new ExtentTableBuilder();
  for (let offset = 0; offset < bootstrap.length; offset += SLICE) {
    const slice = bootstrap.subarray(offset, offset + SLICE);
    builder.addUnit({ codec: Codec.none, storedOffset: offset, storedSize: slice.length, size: slice.length });
    builder.addExtent(offset, slice.length, digest("sha256", slice));
  }
  const tables = devices.map(({ table }) => encodeExtentTable(table));
  const summary: Summary = {
    size: bootstrap.length,
    table: encodeExtentTable(builder.finish("sha256")).toString("base64"),
    devices: devices.map(({ blob, size }, i) => ({ blob, size, tableHash: sha256Hex(tables[i]) })),
  };
  return { bootstrap, tables, summary: Buffer.from(JSON.stringify(summary)) };
}

/** How long a translation stays in memory, for the tables and the bootstrap to be taken from it. */
const KEEP_MS = 2000;

/** For any other image. It is translated once, and again only if the cache loses a part of the result. */
export async function layoutFromTranslation(
  translate: () => Promise<Translation>,
  { entry, cache, remote }: { entry: Entry; cache: Cache; remote: Remote },
): Promise<Layout> {
  // A translation reads tables that no digest pins, so it is trusted only for the source that they came from.
  const record = `translation-${sha256Hex(remote.name).slice(0, 32)}`;
  let summary = entry.read(record);
  let held: Promise<ReturnType<typeof summarize>> | undefined;
  const release = () => {
    held = undefined;
  };
  const make = async () => {
    const result = summarize(await translate());
    entry.write(record, result.summary);
    if (summary && !summary.equals(result.summary)) {
      const remedy = "Mount the image again.";
      throw new LazuliError("MALFORMED", "the image's metadata differs from when it was mounted", { remedy });
    }
    for (const table of result.tables) cache.entry(`blob-${sha256Hex(table)}`).write("table", table);
    return result;
  };
  const translation = () => {
    if (!held) {
      held = make();
      held.then(() => setTimeout(release, KEEP_MS).unref(), release);
    }
    return held;
  };
  summary ??= (await translation()).summary;
  const { size, table, devices }: Summary = JSON.parse(summary.toString());
  const blobs = devices.map(({ blob, size, tableHash }, i) =>
    blobOrigin(
      cache,
      tableHash,
      { size, blob, windowBlob: blob, tableBytes: 0, source: remote },
      async () => (await translation()).tables[i],
    ),
  );
  const source: DeviceOrigin["source"] = {
    readRange: async (_, offset, length, onData) =>
      onData((await translation()).bootstrap.subarray(offset, offset + length)),
  };
  const first = bootstrapOrigin(Buffer.from(table, "base64"), { size, entry, blob: "of the bootstrap", source });
  return { origins: [first, ...blobs], treeSize: size, translated: true };
}
