// What earlier conversions made of a layer. It is only a short cut: a record that is gone or damaged is a miss.
import { randomUUID } from "node:crypto";
import { mkdir, readFile, rename, rm, utimes, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { deserialize, serialize } from "node:v8";
import { cacheDirectory } from "../image/cache/directory.js";
import type { CacheOptions } from "../image/types.js";
import { digest, sha256Hex } from "../native/digest.js";
import { packageVersion } from "../package.js";
import type { BuiltBlob } from "./blob.js";
import { DIGEST_SIZE } from "./encode.js";

export class ConversionMemory {
  readonly #directory: string;

  constructor(options: CacheOptions) {
    this.#directory = join(cacheDirectory(options), "converted");
  }

  /** `key` is everything that the blob depends on, and who may know of it. */
  async recall(key: unknown): Promise<BuiltBlob | undefined> {
    try {
      const path = this.#path(key);
      const record = await readFile(path);
      const body = record.subarray(DIGEST_SIZE);
      if (!digest("sha256", body).equals(record.subarray(0, DIGEST_SIZE))) return undefined;
      await utimes(path, new Date(), new Date());
      return deserialize(body);
    } catch {
      return undefined;
    }
  }

  async remember(key: unknown, built: BuiltBlob): Promise<void> {
    const path = this.#path(key);
    const temporary = `${path}.${randomUUID()}`;
    try {
      const body = serialize(built);
      await mkdir(this.#directory, { recursive: true, mode: 0o700 });
      await writeFile(temporary, [digest("sha256", body), body], { mode: 0o600 });
      await rename(temporary, path);
    } catch {
      await rm(temporary, { force: true }).catch(() => {});
    }
  }

  #path(key: unknown): string {
    return join(this.#directory, sha256Hex(JSON.stringify([packageVersion(), key])));
  }
}
