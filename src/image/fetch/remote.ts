// One image's way to its blobs. Everything that it fetches passes here, to be measured, counted and cancelled.
import { setMaxListeners } from "node:events";
import { hasCode } from "../../errors.js";
import { type Section, unpackSection } from "../../format/head.js";
import { droppedBuffer } from "../../native/memory.js";
import { readBytes } from "../../oci/manifest.js";
import type { BlobSource, ImageSource, RangeOptions } from "../../oci/types.js";
import { Link } from "./link.js";

/** How often bytes that fail their digest are fetched before the read fails. */
export const ATTEMPTS = 4;

/** Calls `fetch` again while what it brings is damaged. */
export async function untilIntact<T>(fetch: () => Promise<T>): Promise<T> {
  for (let attempt = 1; ; attempt++) {
    try {
      return await fetch();
    } catch (error) {
      if (attempt === ATTEMPTS || !hasCode(error, "DIGEST_MISMATCH")) throw error;
    }
  }
}

/** For what is decoded before a digest can be compared, so that damage on the way mostly shows as a malformation. */
export function againIfDamaged<T>(fetch: () => Promise<T>): Promise<T> {
  return fetch().catch((error) => (hasCode(error, "MALFORMED", "DIGEST_MISMATCH") ? fetch() : Promise.reject(error)));
}

export class Remote<Source extends BlobSource = BlobSource> implements BlobSource {
  readonly link: Link;
  readonly counts = { fetchedBytes: 0, requests: 0, failedFetches: 0 };
  /** Set once programs may depend on the image. A new server, or new credentials, must then not give up sooner. */
  inService = false;
  readonly #closing = new AbortController();
  #source: Source;

  constructor(source: Source) {
    this.#source = source;
    this.link = Link.to(source);
    setMaxListeners(0, this.#closing.signal);
  }

  get name(): string {
    return this.#source.name;
  }

  /** Aborted when the image is closed. */
  get signal(): AbortSignal {
    return this.#closing.signal;
  }

  /** Moves to `source`, with the ranges that are under way: they may be waiting for its very credentials. */
  replace(source: Source): void {
    const earlier = this.#source;
    this.#source = source;
    (this.signal.aborted ? source : earlier).close();
  }

  async readManifest(this: Remote<ImageSource>, ...asked: Parameters<ImageSource["readManifest"]>) {
    this.counts.requests++;
    const document = await this.#source.readManifest(...asked);
    this.counts.fetchedBytes += document.bytes.length;
    return document;
  }

  async readRange(
    blob: string,
    offset: number,
    length: number,
    onData: (bytes: Buffer) => void,
    options: RangeOptions = {},
  ): Promise<void> {
    this.counts.requests++;
    const count = (bytes: Buffer) => {
      this.counts.fetchedBytes += bytes.length;
      onData(bytes);
      droppedBuffer(bytes.length);
    };
    const defaults = { signal: this.signal, patient: () => this.inService };
    try {
      await this.#readOnLatest(blob, offset, length, count, { ...defaults, ...options });
    } catch (error) {
      if (!this.signal.aborted) this.counts.failedFetches++;
      throw error;
    }
  }

  async #readOnLatest(
    blob: string,
    offset: number,
    length: number,
    onData: (bytes: Buffer) => void,
    how: RangeOptions,
  ) {
    let done = 0;
    const receive = (bytes: Buffer) => {
      done += bytes.length;
      onData(bytes);
    };
    for (let source = this.#source; ; source = this.#source) {
      try {
        return await this.link.read(source, { blob, offset: offset + done, length: length - done }, receive, how);
      } catch (error) {
        if (source === this.#source || !hasCode(error, "UNAVAILABLE")) throw error;
      }
    }
  }

  /** The checked content of a section of `blob`. */
  readSection(blob: string, section: Section, what: string, decode?: (stored: Buffer, into: Buffer) => number) {
    return untilIntact(async () => {
      const stored = await readBytes(this, blob, section.offset, section.storedSize);
      return unpackSection(stored, section, what, decode);
    });
  }

  scope(): Promise<string> {
    return this.#source.scope();
  }

  blobSize(blob: string): Promise<number> {
    return this.#source.blobSize(blob);
  }

  warmUp(count: number): void {
    this.#source.warmUp(count);
  }

  close(): void {
    this.#closing.abort();
    this.#source.close();
  }
}
