// What the commands that read an image with no mount share.
import { createWriteStream } from "node:fs";
import { pipeline } from "node:stream/promises";
import { hasCode } from "../errors.js";
import { openImage } from "../image/open.js";
import type { Image, ImageSpec } from "../image/types.js";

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
  try {
    await pipeline(content, path === "-" ? process.stdout : createWriteStream(path));
  } catch (error) {
    if (path !== "-" || !hasCode(error, "EPIPE")) throw error;
  }
}
