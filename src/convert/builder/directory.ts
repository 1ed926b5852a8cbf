// A directory as the entries of a layer.
import { closeSync, lstatSync, openSync, readdirSync, readlinkSync, readSync } from "node:fs";
import { LazuliError } from "../../errors.js";
import { OPAQUE_MARKER } from "../../format/layer.js";
import type { Entry } from "../../format/tar/reader.js";
import { type ByteString, fromByteString, S_IFREG, toByteString } from "../../format/tree.js";
import { readXattrs } from "../../native/xattr.js";
import type { EntryStream } from "../decompress.js";

const NANOSECONDS = 1_000_000_000n;

/** With `overlayfs`, a directory that the kernel marked as opaque gets OCI's marker. */
export async function* readDirectory(directory: string, { overlayfs = false } = {}): EntryStream {
  const root = `${toByteString(directory)}/`;
  const buffer = Buffer.allocUnsafeSlow(1 << 20);
  const firstNames = new Map<string, ByteString>();
  const todo: ByteString[] = ["."];
  for (let path = todo.pop(); path !== undefined; path = todo.pop()) {
    const file = Buffer.from(root + path, "latin1");
    const stats = lstatSync(file, { bigint: true });
    const inode = `${stats.dev}:${stats.ino}`;
    const link = firstNames.get(inode);
    if (link === undefined && stats.nlink > 1 && !stats.isDirectory()) firstNames.set(inode, path);
    const entry: Entry = {
      path,
      link,
      mode: Number(stats.mode),
      uid: Number(stats.uid),
      gid: Number(stats.gid),
      mtime: Number(stats.mtimeNs / NANOSECONDS),
      mtimeNsec: Number(stats.mtimeNs % NANOSECONDS),
      size: stats.isFile() ? Number(stats.size) : 0,
      // The C library's encoding agrees with the kernel's on the 32 bits that Linux uses.
      rdev: Number(stats.rdev & 0xffffffffn),
      target: stats.isSymbolicLink() ? readlinkSync(file, "latin1") : undefined,
      xattrs: readXattrs(root + path),
    };
    if (stats.mtimeNs < 0n) Object.assign(entry, { mtime: 0, mtimeNsec: 0 });
    yield [entry];

    if (stats.isDirectory()) {
      for (const name of readdirSync(file, "latin1").sort().reverse()) todo.push(`${path}/${name}`);
      if (overlayfs && entry.xattrs?.get("trusted.overlay.opaque")?.toString() === "y") {
        yield [{ ...entry, path: `${path}/${OPAQUE_MARKER}`, mode: S_IFREG }];
      }
    } else if (link === undefined && entry.size > 0) {
      const fd = openSync(file, "r");
      try {
        for (let left = entry.size; left > 0; ) {
          const count = readSync(fd, buffer, 0, Math.min(left, buffer.length), null);
          if (count === 0) throw new LazuliError("BUSY", `${fromByteString(root + path)} shrank while it was read`);
          left -= count;
          yield [buffer.subarray(0, count)];
        }
      } finally {
        closeSync(fd);
      }
    }
  }
}
