// Checks a lazy image from its source, never from the cache: every digest, and that its two sets of tables (ours, and
// those that Nydus reads) and its start-up pack all stand for the same bytes.
import { createHash } from "node:crypto";
import { pipeline } from "node:stream/promises";
import { createGunzip } from "node:zlib";
import { LazuliError } from "../../errors.js";
import { decodeExtentTable, type ExtentTable } from "../../format/extents.js";
import { HEAD_ANNOTATION } from "../../format/head.js";
import { PAGES_PER_PIECE, type PackedPage } from "../../format/pack.js";
import { blocksIn, readTree } from "../../format/rafs/reader.js";
import type { Inode, TreeView } from "../../format/rafs/view.js";
import { walkTree } from "../../format/rafs/walk.js";
import { PAGE, S_IFMT, S_IFREG } from "../../format/tree.js";
import { checkCoverage, translateImage } from "../../image/foreign/translate.js";
import { packLayer, streamPack } from "../../image/pack/stream.js";
import type { Translation } from "../../image/types.js";
import { digest } from "../../native/digest.js";
import { bootstrapLayer, digestMismatch, readBlob, readConfig, resolveManifest } from "../../oci/manifest.js";
import { MEDIA } from "../../oci/media.js";
import { openSource } from "../../oci/open.js";
import { mapConcurrently } from "../../oci/stream.js";
import type { AccessOptions, Descriptor, ImageSource, Manifest } from "../../oci/types.js";
import { fetchHead, fetchSection } from "../sections.js";
import { compareTrees, sourceTree } from "./compare.js";
import { DeviceChecker, type Span, spanKey } from "./device.js";

export interface CheckOptions {
  target: string;
  /** An ordinary image whose tree the target must equal. */
  source?: string | undefined;
  targetAccess?: AccessOptions | undefined;
  sourceAccess?: AccessOptions | undefined;
  /** `os/architecture[/variant]`. Default: this host's. */
  platform?: string | undefined;
}

export interface CheckResult {
  /** The digest of the manifest that was checked. */
  manifest: string;
  entries: number;
  blobs: number;
  chunks: number;
  /** Bytes of all blobs, as stored. */
  storedBytes: number;
  /** How the tree differs from the source's: "PATH: what". */
  differences: string[];
}

const disagree = (what: string) => new LazuliError("MALFORMED", `the image disagrees with itself: ${what}`);

/** Rejects at the first digest or table that is wrong. A tree that differs from the source's is not an error. */
export async function check(options: CheckOptions): Promise<CheckResult> {
  const { platform } = options;
  const opened: ImageSource[] = [];
  const open = async (reference: string, access: AccessOptions | undefined, preferLazy: boolean) => {
    const source = await openSource(reference, access);
    opened.push(source);
    return { source, ...(await resolveManifest((wanted) => source.readManifest(wanted), { platform, preferLazy })) };
  };
  try {
    const { source, document, manifest } = await open(options.target, options.targetAccess, true);
    const plain = options.source === undefined ? undefined : await open(options.source, options.sourceAccess, false);
    const translation = await translateImage(source, manifest, { thorough: true });
    const tree = readTree(blocksIn(translation.bootstrap));
    const [{ chunkDigests, ...counts }, root] = await Promise.all([
      checkData(source, manifest, translation, tree),
      plain && sourceTree(plain.source, plain.manifest, tree.chunkSize),
      checkDiffIds(source, manifest),
    ]);
    const exact = bootstrapLayer(manifest)?.annotations?.[HEAD_ANNOTATION] !== undefined;
    const differences = root ? [...compareTrees(tree, root, { chunkDigests, exact })] : [];
    return { manifest: document.descriptor.digest, ...counts, differences };
  } finally {
    for (const source of opened) source.close();
  }
}

/** containerd refuses an image whose bootstrap layer does not unpack to its diff id. */
async function checkDiffIds(source: ImageSource, manifest: Manifest): Promise<void> {
  const ids = (await readConfig(source, manifest)).rootfs.diff_ids;
  if (ids.length !== manifest.layers.length)
    throw disagree(`${manifest.layers.length} layers have ${ids.length} diff ids`);
  const layer = bootstrapLayer(manifest);
  if (!layer) return;
  const hash = createHash("sha256");
  await pipeline(source.openBlob(layer), createGunzip(), hash);
  const [stated, actual] = [ids[manifest.layers.indexOf(layer)], `sha256:${hash.digest("hex")}`];
  if (stated !== actual) throw digestMismatch("the bootstrap layer's tar", stated, actual);
}

/** Where each chunk of `file` lies. */
function chunksOf(tree: TreeView, file: Inode) {
  return Array.from({ length: Math.ceil(file.size / tree.chunkSize) }, (_, i) => {
    const [range, another] = tree.ranges(file, i * tree.chunkSize, tree.chunkSize);
    if (another) throw disagree(`inode ${file.nid} has smaller chunks than the image`);
    return { device: range.device, offset: range.offset, size: range.length };
  });
}

interface Index {
  table: ExtentTable;
  /** The blob with its ZRAN windows, if it has any. */
  windowBlob: string | undefined;
}

/** The tables that the head names, once the head is seen to stand for the same bootstrap and blobs. */
async function readIndexes(source: ImageSource, manifest: Manifest, { bootstrap, devices }: Translation) {
  const layer = bootstrapLayer(manifest);
  const head = layer && (await fetchHead(source, layer));
  if (!layer || !head) return [];

  const whole = { offset: 0, size: bootstrap.length };
  const slices = new DeviceChecker(decodeExtentTable(Buffer.from(head.bootstrap.table, "base64")), [whole], "the head");
  for await (const bytes of source.openBlob(layer)) slices.push(bytes);
  const isSame = slices.finish().get(spanKey(whole))?.equals(digest("sha256", bootstrap));
  if (!isSame || head.bootstrap.size !== whole.size) throw disagree("its head stands for another bootstrap");
  if (head.devices.map(({ blob }) => blob).join() !== devices.map(({ blob }) => blob).join()) {
    throw disagree("its head and its bootstrap name different blobs");
  }
  const indexes = await mapConcurrently(head.devices, async ({ blob, size, index }): Promise<Index> => {
    const table = decodeExtentTable(await fetchSection(source, index.blob, index, `the index of blob ${blob}`));
    const { extents, units, windows } = table;
    if ((extents.deviceOffset.at(-1) ?? 0) + (extents.size.at(-1) ?? 0) > size) {
      throw disagree(`the index of blob ${blob} is larger than its device`);
    }
    return { table, windowBlob: windows.length === 0 && units.windowSize.some(Boolean) ? index.blob : undefined };
  });
  checkCoverage(
    bootstrap.subarray(0, head.bootstrap.treeSize),
    indexes.map(({ table }) => table),
  );
  return indexes;
}

/** The pages of the start-up pack, each with its SHA-256. */
async function readPack(source: ImageSource, manifest: Manifest) {
  const layer = packLayer(manifest);
  const packed: (PackedPage & { span: Span; sha256: Buffer })[] = [];
  let pages: PackedPage[] = [];
  const onPiece = (piece: number, bytes: Buffer) => {
    for (let at = 0; at < bytes.length; at += PAGE) {
      const page = pages[piece * PAGES_PER_PIECE + at / PAGE];
      const span = { offset: page.page * PAGE, size: PAGE };
      packed.push({ ...page, span, sha256: digest("sha256", bytes.subarray(at, at + PAGE)) });
    }
  };
  if (layer) await streamPack(source, layer, { onList: (list) => ({ pages } = list), onPiece });
  return packed;
}

async function checkData(source: ImageSource, manifest: Manifest, translation: Translation, tree: TreeView) {
  const { bootstrap, devices } = translation;
  const [indexes, packed] = await Promise.all([readIndexes(source, manifest, translation), readPack(source, manifest)]);
  const spans = devices.map(() => new Map<string, Span>());
  let entries = 0;
  for (const { inode, first } of walkTree(tree)) {
    entries++;
    if (!first || (inode.mode & S_IFMT) !== S_IFREG) continue;
    for (const chunk of chunksOf(tree, inode)) spans[chunk.device - 1].set(spanKey(chunk), chunk);
  }

  const unread = new Map(manifest.layers.map((layer) => [layer.digest, layer]));
  let storedBytes = 0;
  // The layers that a ZRAN image indexes are not among its own.
  const describe = async (blob: string): Promise<Descriptor> =>
    manifest.layers.find((layer) => layer.digest === blob) ?? {
      mediaType: MEDIA.ociLayerGzip,
      digest: blob,
      size: await source.blobSize(blob),
    };
  const stream = async (blob: Descriptor, checkers: DeviceChecker[]) => {
    unread.delete(blob.digest);
    storedBytes += blob.size;
    for await (const bytes of source.openBlob(blob)) for (const checker of checkers) checker.push(bytes);
    return checkers.map((checker) => checker.finish());
  };

  const digests = await mapConcurrently([...devices.entries()], async ([i, { blob, table }]) => {
    const pages = packed.filter(({ device }) => device === i + 1).map(({ span }) => span);
    const wanted = [...spans[i].values(), ...pages];
    const checkers = [new DeviceChecker(table, wanted, `the chunk table of blob ${blob}`)];
    if (indexes[i]) {
      const { table, windowBlob } = indexes[i];
      const windows = windowBlob === undefined ? undefined : await readBlob(source, await describe(windowBlob));
      checkers.push(new DeviceChecker(table, wanted, `the index of blob ${blob}`, windows));
    }
    const [theirs, ours = theirs] = await stream(await describe(blob), checkers);
    if (![...spans[i].keys()].every((key) => ours.get(key)?.equals(theirs.get(key) as Buffer))) {
      throw disagree(`the index and the chunk table of blob ${blob} differ`);
    }
    return ours;
  });
  await mapConcurrently([...unread.values()], (layer) => stream(layer, []));

  for (const { device, span, sha256 } of packed) {
    const inBootstrap = () => digest("sha256", bootstrap.subarray(span.offset, span.offset + PAGE));
    if (!(device === 0 ? inBootstrap() : digests[device - 1]?.get(spanKey(span)))?.equals(sha256)) {
      throw disagree(`the start-up pack has other bytes than device ${device} at ${span.offset}`);
    }
  }
  return {
    entries,
    blobs: devices.length,
    chunks: spans.reduce((sum, { size }) => sum + size, 0),
    storedBytes,
    chunkDigests: (file: Inode) =>
      chunksOf(tree, file).map((chunk) => digests[chunk.device - 1].get(spanKey(chunk)) as Buffer),
  };
}
