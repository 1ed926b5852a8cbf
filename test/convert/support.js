import { readFileSync } from "node:fs";
import { join } from "node:path";
import { after } from "node:test";
import { convert } from "#src/convert/convert.js";
import { readFile } from "#src/image/files.js";
import { openImage } from "#src/image/open.js";
import { removeDir, tempDir } from "#tools/testbed/scratch.js";
import { blobPath, findTag, makeImage, readJson } from "../support/images.js";

/** A layout in a folder of its own, with a cache beside it. */
export class Place {
  constructor(dir) {
    this.dir = dir;
    this.layout = join(dir, "layout");
    this.cacheDir = join(dir, "cache");
    this.source = `oci:${this.layout}:latest`;
    this.target = `oci:${this.layout}:lazy`;
  }

  make(layers, options) {
    makeImage(this.layout, layers, options);
    return this;
  }

  convert(options) {
    return convert({ source: this.source, target: this.target, cacheDir: this.cacheDir, ...options });
  }

  /** The manifest or index that a descriptor or a tag names. */
  json(what = "lazy") {
    return readJson(this.layout, typeof what === "string" ? findTag(this.layout, what) : what);
  }

  blob({ digest }) {
    return readFileSync(blobPath(this.layout, digest));
  }

  /** Calls `use` with the open image, and closes it. */
  async open(use, origin = {}) {
    const image = await openImage({ origin: { reference: this.target, ...origin }, cacheDir: this.cacheDir });
    try {
      return await use(image);
    } finally {
      await image.close();
    }
  }

  read(path, origin) {
    return this.open((image) => readFile(image, path), origin);
  }
}

/** Returns a function that makes a new `Place`. All are removed after the file's tests. */
export function places() {
  const root = tempDir();
  after(() => removeDir(root));
  return () => new Place(tempDir(root));
}
