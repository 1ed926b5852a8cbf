// The layer that holds the bootstrap: an ordinary tar.gz, cut into gzip members so that it can also be read by range.
import { createHash } from "node:crypto";
import { promisify } from "node:util";
import { gzip } from "node:zlib";
import { Codec, ExtentTableBuilder, encodeExtentTable } from "../format/extents.js";
import { encodeHead, formatSection, HEAD_ANNOTATION, type HeadDevice } from "../format/head.js";
import { BOOTSTRAP_PATH } from "../format/rafs/layout.js";
import { treeSize } from "../format/rafs/write.js";
import { plainTarHeader } from "../format/tar/header.js";
import { TAR_END, tarPadding } from "../format/tar/writer.js";
import { digest, sha256Hex } from "../native/digest.js";

export const HEAD_PATH = "image/lazuli.head";

const TREE_SLICE = 64 * 1024;
/** No mount reads the chunk table, so it gets few members, which keeps the head small, and little effort. */
const TABLE_SLICE = 1024 * 1024;
const MEMBERS_AT_ONCE = 16;

const compress = (bytes: Buffer, level = 6) => promisify(gzip)(bytes, { level, chunkSize: TREE_SLICE });

export interface BootstrapLayer {
  content: Buffer[];
  /** The digest of its tar. */
  diffId: string;
  annotations: Record<string, string>;
}

/** With `devices`, in the order of its device table, a v6 bootstrap gets a head and is mounted before it arrives. */
export async function packBootstrap(bootstrap: Buffer, devices?: HeadDevice[]): Promise<BootstrapLayer> {
  const content: Buffer[] = [];
  const tar = createHash("sha256");
  let offset = 0;
  const append = (bytes: Buffer, member: Buffer) => {
    const place = { offset, storedSize: member.length, size: bytes.length };
    tar.update(bytes);
    content.push(member);
    offset += member.length;
    return place;
  };
  const add = async (...parts: Buffer[]) => append(Buffer.concat(parts), await compress(Buffer.concat(parts)));

  await add(plainTarHeader("image", 0, 0o755, "5"), plainTarHeader(BOOTSTRAP_PATH, bootstrap.length));
  const tree = devices ? treeSize(bootstrap) : bootstrap.length;
  const slices: { start: number; bytes: Buffer }[] = [];
  for (let start = 0; start < bootstrap.length; ) {
    const bytes = bootstrap.subarray(start, start + (devices && start < tree ? TREE_SLICE : TABLE_SLICE));
    slices.push({ start, bytes });
    start += bytes.length;
  }
  const table = new ExtentTableBuilder();
  while (slices.length > 0) {
    const group = slices.splice(0, MEMBERS_AT_ONCE);
    const members = await Promise.all(group.map(({ start, bytes }) => compress(bytes, start < tree ? 6 : 1)));
    for (const [i, { start, bytes }] of group.entries()) {
      const { offset: storedOffset, storedSize, size } = append(bytes, members[i]);
      table.addUnit({ codec: Codec.gzip, storedOffset, storedSize, size });
      table.addExtent(start, size, digest("sha256", bytes));
    }
  }

  const annotations: Record<string, string> = {};
  let lastFile = bootstrap;
  if (devices) {
    const encodedTable = encodeExtentTable(table.finish("sha256")).toString("base64");
    const about = { size: bootstrap.length, treeSize: tree, table: encodedTable };
    lastFile = encodeHead({ version: 1, bootstrap: about, devices });
    await add(tarPadding(bootstrap.length), plainTarHeader(HEAD_PATH, lastFile.length));
    annotations[HEAD_ANNOTATION] = formatSection({ ...(await add(lastFile)), sha256: sha256Hex(lastFile) });
  }
  await add(tarPadding(lastFile.length), TAR_END);
  return { content, diffId: `sha256:${tar.digest("hex")}`, annotations };
}
