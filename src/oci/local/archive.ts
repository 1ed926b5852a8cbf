// Reading an image in place from a tar archive: an OCI layout, or what `docker save` writes.
import { writeFile } from "node:fs/promises";
import { posix } from "node:path";
import { LazuliError } from "../../errors.js";
import { checkLimit } from "../../format/limits.js";
import { isTarHeader, TAR_BLOCK } from "../../format/tar/header.js";
import { type Entry, TarReader } from "../../format/tar/reader.js";
import { S_IFMT, S_IFREG } from "../../format/tree.js";
import { parseIndex } from "../manifest.js";
import type { LocalReference } from "../reference.js";
import type { ImageSource } from "../types.js";
import { dockerSaveAsLayout, savedImages } from "./docker-save.js";
import {
  type Files,
  isGzip,
  openRegion,
  openScratchFile,
  type Region,
  readAll,
  readHead,
  readRegion,
  writeFailure,
} from "./files.js";
import { isProper, LayoutSource, layoutImages } from "./layout.js";

const SCAN_BYTES = 16 * 1024;
const MAX_LINKS = 8;

/** Either kind of archive is read under either name, since Docker's have held a layout too since version 25. */
export async function openArchive(reference: LocalReference): Promise<ImageSource> {
  const files = await openTar(reference.path);
  try {
    const index = await files.find("index.json");
    if (index && parseIndex(await readAll(index)).manifests.length > 0) return new LayoutSource(reference, files);
    const list = await files.find("manifest.json");
    if (list)
      return new LayoutSource({ ...reference, tag: undefined }, await dockerSaveAsLayout(files, list, reference));
    throw new LazuliError("MALFORMED", `${reference.path} holds no image: it has no index.json or manifest.json`, {
      remedy: "Make the archive with 'docker save' or 'skopeo copy', not 'docker export'.",
    });
  } catch (error) {
    files.close();
    throw error;
  }
}

/** The names of each image in an archive of either kind. */
export async function archiveNames(path: string): Promise<string[][]> {
  const files = await openTar(path);
  try {
    const [index, list] = await Promise.all([files.find("index.json"), files.find("manifest.json")]);
    const images = index ? await layoutImages(index) : list ? await savedImages(list) : [];
    return images.filter(isProper).map(({ names }) => names);
  } finally {
    files.close();
  }
}

async function openTar(path: string): Promise<Files> {
  let archive = await openRegion(path);
  if (!archive) throw new LazuliError("NOT_FOUND", `the archive ${path} does not exist`, { remedy: "Check the path." });
  try {
    if (isGzip(await readHead(archive, 2))) archive = await inflate(archive);
    return members(archive, await scan(archive));
  } catch (error) {
    await archive.file.close();
    throw error;
  }
}

/** Members are read by range, which a compressed archive does not allow. */
async function inflate(archive: Region): Promise<Region> {
  const [{ createGunzip }, { pipeline }] = await Promise.all([import("node:zlib"), import("node:stream/promises")]);
  const { file, folder } = await openScratchFile();
  try {
    await pipeline(readRegion(archive), createGunzip({ chunkSize: 1024 * 1024 }), (plain) => writeFile(file, plain));
  } catch (cause) {
    await file.close();
    if (cause instanceof Error && "syscall" in cause)
      throw writeFailure(folder, cause, "Unpack the archive with gunzip.");
    throw new LazuliError("MALFORMED", `${archive.name} is a damaged gzip file`, { cause });
  }
  await archive.file.close();
  return { file, name: archive.name, start: 0, size: (await file.stat()).size };
}

const normalize = (...paths: string[]) => posix.resolve("/", ...paths);

/** Reads the headers, and seeks past the data. */
async function scan(archive: Region): Promise<Map<string, Entry>> {
  if (!isTarHeader(await readHead(archive, TAR_BLOCK))) {
    const remedy = "If it is compressed with anything but gzip, decompress it first.";
    throw new LazuliError("MALFORMED", `${archive.name} is not a tar archive`, { remedy });
  }
  const entries = new Map<string, Entry>();
  const reader = new TarReader();
  // The reader takes no more bytes once it has seen the end blocks.
  for (let last = -1; last < reader.offset && reader.offset < archive.size; ) {
    last = reader.offset;
    const rest = { ...archive, start: reader.offset, size: archive.size - reader.offset };
    for (const piece of reader.push(await readHead(rest, SCAN_BYTES))) {
      if (typeof piece === "object" && "path" in piece) entries.set(normalize(piece.path), piece);
    }
    checkLimit("archiveMembers", entries.size, `files in ${archive.name}`);
    reader.skipData();
  }
  if (reader.offset > archive.size) throw new LazuliError("MALFORMED", `${archive.name} is cut short`);
  return entries;
}

function members(archive: Region, entries: Map<string, Entry>): Files {
  return {
    async find(name) {
      let entry = entries.get(normalize(name));
      // `docker save` stores a repeated layer as a symlink.
      for (let links = 0; entry && (entry.link || entry.target) && links < MAX_LINKS; links++) {
        entry = entries.get(entry.link ? normalize(entry.link) : normalize(entry.path, "..", entry.target ?? ""));
      }
      if (entry?.offset === undefined || (entry.mode & S_IFMT) !== S_IFREG) return undefined;
      return { file: archive.file, name: `${name} in ${archive.name}`, start: entry.offset, size: entry.size };
    },
    close: () => void archive.file.close().catch(() => {}),
  };
}
