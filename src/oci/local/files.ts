// Reading and writing the files of layouts, archives and blob folders.
import { randomUUID } from "node:crypto";
import { constants } from "node:fs";
import { type FileHandle, lstat, open, rename, unlink, writeFile } from "node:fs/promises";
import { dirname } from "node:path";
import { hasCode, LazuliError } from "../../errors.js";
import { checkLimit } from "../../format/limits.js";
import { removeTemporary, temporary } from "../../temporary.js";

const PIECE_BYTES = 1024 * 1024;

/** A run of bytes in an open file. */
export interface Region {
  file: {
    read(into: Buffer, offset: number, length: number, position: number): Promise<{ bytesRead: number }>;
    close(): Promise<void>;
  };
  /** For messages. */
  name: string;
  start: number;
  size: number;
}

/** Named files: those of a folder, or the members of an archive. */
export interface Files {
  /** The file stays open until `close`. */
  find(name: string): Promise<Region | undefined>;
  close(): void;
}

/** A whole regular file, or nothing if there is none at `path`. */
export async function openRegion(path: string): Promise<Region | undefined> {
  let file: FileHandle;
  try {
    // Without O_NONBLOCK, a FIFO in a file's place would hang us.
    file = await open(path, constants.O_RDONLY | constants.O_NONBLOCK);
  } catch (cause) {
    if (hasCode(cause, "ENOENT", "ENOTDIR")) return undefined;
    const code = hasCode(cause, "EACCES") ? "DENIED" : "HOST";
    throw new LazuliError(code, `${path} cannot be read (${(cause as NodeJS.ErrnoException).code})`, { cause });
  }
  const stats = await file.stat();
  if (stats.isFile()) return { file, name: path, start: 0, size: stats.size };
  await file.close();
  throw new LazuliError("USAGE", `${path} is ${stats.isDirectory() ? "a directory" : "not a regular file"}`);
}

/** Files that are opened on first use, each from the first of its `paths` that exists. */
export function filesAt(paths: (name: string) => string[]): Files {
  const opened = new Map<string, Promise<Region | undefined>>();
  let closed = false;
  const openFirst = async (name: string) => {
    let region: Region | undefined;
    try {
      for (const path of paths(name)) region ??= await openRegion(path);
      return region;
    } finally {
      if (!region) opened.delete(name);
    }
  };
  return {
    async find(name) {
      if (closed) throw new LazuliError("UNAVAILABLE", `${paths(name)[0]} was asked for after its source was closed`);
      const region = opened.get(name) ?? Promise.resolve(name).then(openFirst);
      opened.set(name, region);
      return region;
    },
    close() {
      closed = true;
      for (const region of opened.values()) region.then((found) => found?.file.close()).catch(() => {});
    },
  };
}

/** The bytes of `region` in pieces: new buffers, or slices of `reuse` that last until the next is asked for. */
export async function* readRegion({ file, name, start, size }: Region, reuse?: Buffer): AsyncGenerator<Buffer> {
  for (let done = 0; done < size; ) {
    const buffer = reuse ?? Buffer.allocUnsafeSlow(Math.min(PIECE_BYTES, size - done));
    const { bytesRead } = await file.read(buffer, 0, Math.min(buffer.length, size - done), start + done);
    if (bytesRead === 0) throw new LazuliError("MALFORMED", `${name} is cut short`);
    done += bytesRead;
    yield buffer.subarray(0, bytesRead);
  }
}

/** At most the first `count` bytes. */
export async function readHead(region: Region, count: number): Promise<Buffer> {
  const pieces: Buffer[] = [];
  for await (const piece of readRegion({ ...region, size: Math.min(count, region.size) })) pieces.push(piece);
  return Buffer.concat(pieces);
}

export async function readAll(region: Region): Promise<Buffer> {
  checkLimit("documentBytes", region.size, `bytes in ${region.name}`);
  return readHead(region, region.size);
}

export const isGzip = (head: Buffer) => head[0] === 0x1f && head[1] === 0x8b;

/** A system error in writing to `place`, for people. Any other error is given back as it is. */
export function writeFailure(place: string, cause: unknown, remedy?: string): unknown {
  if (!(cause instanceof Error && "syscall" in cause)) return cause;
  const code = hasCode(cause, "EACCES", "EPERM", "EROFS") ? "DENIED" : "HOST";
  return new LazuliError(code, `${place} cannot be written (${cause.message.split(",")[0]})`, { remedy, cause });
}

/** A name in `folder` for a file that is not whole yet. Give it to `removeTemporary` in the end. */
export function partialFile(folder: string): string {
  return temporary(`${folder}/.partial-${randomUUID()}`);
}

/** A regular file stays as it was unless all of `content` arrives. A FIFO, a device or a symlink is written through. */
export async function replaceFile(path: string, content: Parameters<typeof writeFile>[1]): Promise<void> {
  const old = await lstat(path).catch(() => undefined);
  const partial = old?.isFile() === false ? undefined : partialFile(dirname(path));
  try {
    await writeFile(partial ?? path, content, { mode: (old?.mode ?? 0o666) & 0o777, flush: Boolean(partial) });
    if (partial) await rename(partial, path);
  } catch (error) {
    throw writeFailure(path, error);
  } finally {
    if (partial) removeTemporary(partial);
  }
}

/** A file with no name, which goes when it is closed. /tmp is often memory, so /var/tmp comes first. */
export async function openScratchFile(): Promise<{ file: FileHandle; folder: string }> {
  const folders = process.env.TMPDIR ? [process.env.TMPDIR] : ["/var/tmp", "/tmp"];
  let failure: unknown;
  for (const folder of folders) {
    const path = `${folder}/lazuli-${randomUUID()}`;
    try {
      const file = await open(path, "wx+", 0o600);
      await unlink(path);
      return { file, folder };
    } catch (error) {
      failure = writeFailure(folder, error, "Set TMPDIR to a folder for temporary files.");
    }
  }
  throw failure;
}
