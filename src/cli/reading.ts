// What the commands that read an image with no mount share.
import { pipeline } from "node:stream/promises";
import { hasCode } from "../errors.js";
import { openImage } from "../image/open.js";
import type { Image, ImageSpec } from "../image/types.js";
import { replaceFile } from "../oci/local/files.js";

export async function withImage<T>(spec: ImageSpec, work: (image: Image) => Promise<T>): Promise<T> {
  const image = await openImage(spec);
  try {
    return await work(image);
  } finally {
    await image.close();
  }
}

/** Writes to a file or a FIFO or, for "-", to stdout, whose reader may stop early as `head` does. */
export async function writeOut(content: AsyncIterable<Buffer> | Iterable<string>, path = "-"): Promise<void> {
  if (path !== "-") return replaceFile(path, content);
  try {
    await pipeline(content, process.stdout);
  } catch (error) {
    if (!hasCode(error, "EPIPE")) throw error;
  }
}
