// A lazy image's tree as one tar.
import { blocksIn, readTree } from "../format/rafs/reader.js";
import type { Inode } from "../format/rafs/view.js";
import { pathOf, walkTree } from "../format/rafs/walk.js";
import { fitsTar, TAR_END, tarHeader, tarPadding } from "../format/tar/writer.js";
import { type ByteString, S_IFDIR, S_IFLNK, S_IFMT, S_IFREG } from "../format/tree.js";
import { readBootstrap } from "../image/files.js";
import { settle } from "../image/pending.js";
import type { Image } from "../image/types.js";

const PIECE_BYTES = 1 << 20;
const GROUP_BYTES = 4 << 20;
/** Reads run this far ahead of the output, so that those of many small files become one request. */
const GROUPS_AHEAD = 4;

type Piece = Buffer | { file: Inode; offset: number; size: number };

function* pieces(bootstrap: Buffer): Generator<Piece> {
  const tree = readTree(blocksIn(bootstrap));
  const firstNames = new Map<number, ByteString>();
  for (const visit of walkTree(tree)) {
    const { inode } = visit;
    if (!fitsTar(inode.mode)) continue;
    const type = inode.mode & S_IFMT;
    const name = pathOf(visit).slice(1);
    const link = firstNames.get(inode.nid);
    // Only the count of links says which names to remember. Where it is too low, the file is written again.
    if (link === undefined && inode.nlink > 1 && type !== S_IFDIR) firstNames.set(inode.nid, name);
    const path = type === S_IFDIR ? `${name || "."}/` : name;
    const target = type === S_IFLNK ? tree.target(inode) : undefined;
    yield tarHeader({ ...inode, path, link, target, xattrs: tree.xattrs(inode) });
    if (type !== S_IFREG || link !== undefined) continue;
    for (let offset = 0; offset < inode.size; offset += PIECE_BYTES) {
      yield { file: inode, offset, size: Math.min(PIECE_BYTES, inode.size - offset) };
    }
    yield tarPadding(inode.size);
  }
  yield TAR_END;
}

/** The tar of all that `image` holds, in buffers that the caller owns. Sockets are left out, as tar has none. */
export async function* tarImage(image: Image): AsyncGenerator<Buffer> {
  let group: Piece[] = [];
  let groupBytes = 0;
  /** Starts to fill one buffer with the pieces gathered so far. */
  const fill = () => {
    const out = Buffer.allocUnsafeSlow(groupBytes);
    const reads: Promise<unknown>[] = [];
    let at = 0;
    for (const piece of group) {
      const into = out.subarray(at, at + (Buffer.isBuffer(piece) ? piece.length : piece.size));
      if (Buffer.isBuffer(piece)) piece.copy(into);
      else reads.push(settle(() => image.readFile(piece.file, piece.offset, into)));
      at += into.length;
    }
    [group, groupBytes] = [[], 0];
    const filled = Promise.all(reads).then(() => out);
    filled.catch(() => {});
    return filled;
  };

  const ahead: Promise<Buffer>[] = [];
  for (const piece of pieces(await readBootstrap(image))) {
    group.push(piece);
    groupBytes += Buffer.isBuffer(piece) ? piece.length : piece.size;
    if (groupBytes >= GROUP_BYTES && ahead.push(fill()) > GROUPS_AHEAD) yield ahead.shift() as Promise<Buffer>;
  }
  yield* [...ahead, fill()];
}
