// An image as a guest is served it.
import { Pending } from "../../image/pending.js";
import type { Image } from "../../image/types.js";
import type { FileSystem } from "../fuse/file-system.js";
import { imageFileSystem } from "../fuse/image.js";

/** Reads of these sizes, one after the other, are the guest's readahead at full stride. */
const MIN_BYTES = 64 * 1024;
const MAX_BYTES = 1024 * 1024;

/**
 * A guest that reads a file in order sends one request at a time, and then works on the answer. Meanwhile the next
 * answer is read from the cache and checked against its digest, so that the guest waits for neither.
 */
export function guestFileSystem(image: Image): FileSystem {
  const fs = imageFileSystem(image);
  const { read } = fs;
  let spare: Buffer | undefined;
  /** The read that would follow the latest one, and its bytes once they are ready. */
  let next: { node: number; offset: number; size: number; bytes?: Buffer } | undefined;

  function prepare(wanted: NonNullable<typeof next>): void {
    if (wanted !== next) return;
    spare ??= Buffer.allocUnsafeSlow(MAX_BYTES);
    try {
      wanted.bytes = spare.subarray(0, read(wanted.node, wanted.offset, spare.subarray(0, wanted.size)));
    } catch (thrown) {
      // The guest's own request will meet the same miss or fault.
      if (thrown instanceof Pending) thrown.ready.catch(() => {});
    }
  }

  fs.read = (node, offset, into) => {
    const size = into.length;
    const foreseen = next?.node === node && next.offset === offset && next.size === size ? next : undefined;
    const count = foreseen?.bytes ? foreseen.bytes.copy(into) : read(node, offset, into);
    if (count < MIN_BYTES || size > MAX_BYTES) return count;
    next = { node, offset: offset + size, size };
    // While a program follows the start-up pack, a read that it never makes would count as straying.
    if (foreseen && !image.replay) setImmediate(prepare, next);
    return count;
  };
  return fs;
}
