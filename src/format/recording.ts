// A recording: what a program used of an image, in order and by path, so that it also fits the image's next version.
import { LazuliError } from "../errors.js";
import type { ByteString } from "./tree.js";

export interface Use {
  /** Looked up; it need not exist. No folder on the way to it is a symlink. */
  path: ByteString;
  /** The folder was listed. */
  listed?: true;
  /** The file, which had `size` bytes, was read from `offset`. */
  read?: [offset: number, length: number, size: number];
}

export type Recording = Use[];

const VERSION = 1;

const escapePath = (path: ByteString) =>
  path.replace(/[^ -$&-~]/g, (byte) => `%${byte.charCodeAt(0).toString(16).padStart(2, "0")}`);

const unescapePath = (text: string) =>
  Buffer.from(text)
    .toString("latin1")
    .replace(/%([0-9a-f]{2})/gi, (_, hex) => String.fromCharCode(Number.parseInt(hex, 16)));

/** JSON with a line for each use. In paths, `%` and bytes outside printable ASCII are written as `%xx`. */
export function formatRecording(recording: Recording): string {
  const lines = recording.map((use) => JSON.stringify({ ...use, path: escapePath(use.path) }));
  return `{"version":${VERSION},"uses":[\n${lines.join(",\n")}\n]}\n`;
}

/** `name` is the file's, for messages. */
export function parseRecording(bytes: Uint8Array, name: string): Recording {
  const remedy = "Make one with 'lazuli optimize --save-recording FILE'.";
  const refuse = (defect: string) => new LazuliError("MALFORMED", `${name} is not a recording: ${defect}`, { remedy });
  let file: { version?: unknown; uses?: unknown } | null;
  try {
    file = JSON.parse(new TextDecoder().decode(bytes));
  } catch (error) {
    throw refuse((error as Error).message);
  }
  if (file?.version !== VERSION || !Array.isArray(file.uses)) throw refuse(`it lacks "version": ${VERSION} or "uses"`);
  return file.uses.map((use, i): Use => {
    const { path, listed, read } = use ?? {};
    const isRange = Array.isArray(read) && read.length === 3 && read.every((n) => Number.isSafeInteger(n) && n >= 0);
    if (typeof path !== "string" || !path.startsWith("/")) throw refuse(`use ${i + 1} has no absolute path`);
    if (read !== undefined && !isRange) throw refuse(`use ${i + 1} should read [offset, length, size]`);
    return { path: unescapePath(path), ...(listed && { listed: true }), ...(isRange && { read: read as never }) };
  });
}
