import { type FileInfo, listFiles, statFile } from "../image/files.js";
import { fileChunks, inspectImage } from "../image/inspect.js";
import type { Image } from "../image/types.js";
import { formatSize } from "../units.js";
import { defineCommand } from "./command.js";
import { printableJson } from "./json.js";
import { withImage, writeOut } from "./reading.js";
import { imageFlags, imageSpec, jsonFlag } from "./shared-flags.js";
import { table } from "./table.js";

/** Something for `--json`, and the same as tables. */
type Report = [json: unknown, ...tables: string[][][]];

const short = (digest: string) => digest.slice(0, "sha256:".length + 12);

async function summary(image: Image): Promise<Report> {
  const about = await inspectImage(image);
  const { startupPackBytes: pack, blobs, hints } = about;
  const facts = [
    ["Manifest", about.manifest ?? ""],
    ["Format", about.lazyMetadata ? `${about.format}, with lazy metadata` : about.format],
    ["Entries", String(about.entries)],
    ["Size", `${formatSize(about.fileBytes)} of files; ${formatSize(about.storedBytes ?? 0)} of layers`],
    ["Chunk size", `${about.chunkSize / 1024} KiB`],
    ["Start-up pack", pack === undefined ? "none" : formatSize(pack)],
    ...(hints.length > 0 ? hints : ["none"]).map((path, i) => [i === 0 ? "Prefetch" : "", path]),
  ];
  const rows = blobs.map(({ digest, compressor, zran, storedSize, size }) => [
    short(digest),
    zran ? "original gzip" : compressor,
    formatSize(storedSize),
    formatSize(size),
  ]);
  return [about, facts, [["BLOB", "COMPRESSION", "STORED", "SIZE"], ...rows]];
}

function fileRow({ type, mode, uid, gid, size, mtime, name, target }: FileInfo): string[] {
  const time = new Date(mtime * 1000).toJSON()?.replace(".000", "") ?? String(mtime);
  const shown = target === undefined ? name : `${name} -> ${target}`;
  return [type, (mode & 0o7777).toString(8).padStart(4, "0"), `${uid}:${gid}`, String(size), time, shown];
}

function fileJson({ rawName, xattrs, ...rest }: FileInfo) {
  const values = [...xattrs].map(([name, value]) => [name, value.toString("base64")]);
  return { ...rest, rawName: rawName.toString("base64"), xattrs: Object.fromEntries(values) };
}

async function place(image: Image, path: string): Promise<Report> {
  const info = await statFile(image, path, { follow: false });
  if (info.type === "directory") {
    const entries = await listFiles(image, path);
    return [{ ...fileJson(info), entries: entries.map(fileJson) }, entries.map(fileRow)];
  }
  const xattrs = [...info.xattrs].map(([name, value]) => [name, `0x${value.toString("hex")}`]);
  if (info.type !== "file") return [fileJson(info), [fileRow(info)], xattrs];
  const chunks = await fileChunks(image, path);
  const rows = chunks.map(({ offset, size, blob, blobOffset, digest = "" }) =>
    [offset, size, short(blob), blobOffset, digest].map(String),
  );
  return [
    { ...fileJson(info), chunks },
    [fileRow(info)],
    xattrs,
    [["OFFSET", "SIZE", "BLOB", "AT", "DIGEST"], ...rows],
  ];
}

export default defineCommand({
  operands: "REF [PATH]",
  flags: { ...imageFlags, ...jsonFlag },
  async run(values, [reference, path]) {
    const report = (image: Image) => (path === undefined ? summary(image) : place(image, path));
    const [json, ...tables] = await withImage(imageSpec(reference, values), report);
    const shown = tables.filter((rows) => rows.length > 0).map((rows) => `${table(rows)}\n`);
    await writeOut([values.json ? `${printableJson(json, 2)}\n` : shown.join("\n")]);
  },
});
