// Follows the dynamic loader ahead of itself: what it must read of a program, and of every library that this needs.
import { posix } from "node:path";
import { fileOffset, readDynamic, readSegments, SEGMENT, SEGMENT_FLAG, type Segment, TAG } from "../../format/elf.js";
import type { DeviceRange, Inode, TreeView } from "../../format/rafs/view.js";
import { resolvePath } from "../../format/rafs/walk.js";
import { type ByteString, PAGE, S_IFMT, S_IFREG, toByteString } from "../../format/tree.js";
import type { ImageConfig } from "../../oci/types.js";
import { RANK } from "../fetch/rank.js";
import type { GuessParts } from "./guesser.js";

const LIBRARY_FOLDERS = ["x86_64-linux-gnu/", "aarch64-linux-gnu/", "../lib64/", ""].flatMap((folder) => [
  `/lib/${folder}`,
  `/usr/lib/${folder}`,
  `/usr/local/lib/${folder}`,
]);
const DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/** The most that is taken as certain of one table or segment. */
const MAX_PART = 8 * 2 ** 20;
/** Of writable data, relocations surely touch the start. */
const MAX_DATA = 2 ** 20;
/** Half of the kernel's readahead. */
const AROUND = 64 * 1024;
/** What is fetched of both ends of a file: at least so many bytes, and otherwise in units of a request's cost. */
const ENDS = { least: 96 * 1024, each: 2, between: 12 };
const MAX_NEEDED = 256;

type Part = [offset: number | undefined, length: number];

export class Programs {
  readonly #parts: GuessParts;
  readonly #tree: TreeView;
  readonly #seen = new Set<number>();
  /** The kinds of file, as in `Row`, among which there was a program or a library. */
  readonly #kinds = new Set<number>();

  constructor(parts: GuessParts, tree: TreeView) {
    this.#tree = tree;
    this.#parts = parts;
  }

  async followEntryPoint({ config }: ImageConfig): Promise<void> {
    const [program] = [...(config?.Entrypoint ?? []), ...(config?.Cmd ?? [])];
    if (!program) return;
    const path = config?.Env?.findLast((variable) => variable.startsWith("PATH="))?.slice(5) ?? DEFAULT_PATH;
    const folders = program.includes("/") ? [config?.WorkingDir ?? "/"] : path.split(":");
    await this.#followName(toByteString(program), folders.map(toByteString));
  }

  async #followName(name: ByteString, folders: ByteString[]): Promise<void> {
    for (const folder of folders.slice(0, 64)) {
      const found = resolvePath(this.#tree, name.startsWith("/") ? name : `${folder}/${name}`);
      if (found && (found.inode.mode & S_IFMT) === S_IFREG) return this.follow(found.inode, () => found.path);
    }
  }

  /** `file` may be no program, if it was not named as one but comes with its `kind`. */
  async follow(file: Inode, path: () => ByteString, kind?: number): Promise<void> {
    if (this.#seen.has(file.nid)) return;
    this.#seen.add(file.nid);
    if (kind === undefined || this.#kinds.has(kind) || file.mode & 0o111) this.#wantEnds(file);
    const start = await this.#read(file, [0, PAGE]);
    const script = /^#!\s*(\/\S+)/.exec(start.toString("latin1", 0, 256));
    if (script && file.mode & 0o111) await this.#followName(script[1], ["/"]);
    const segments = readSegments(start);
    const dynamic = segments.find(({ type }) => type === SEGMENT.dynamic);
    if (segments.length === 0) return;
    if (kind !== undefined) this.#kinds.add(kind);
    const interpreter = segments.find(({ type }) => type === SEGMENT.interpreter);
    const named = interpreter && text(start.subarray(interpreter.offset));
    await Promise.all([
      dynamic && this.#followDynamic(file, path, segments, dynamic),
      named && this.#followName(named, ["/"]),
      this.#wantMapped(file, loadedParts(segments)),
    ]);
  }

  /** The loader goes straight from the start of a file to its end. If little lies between, one request takes it all. */
  #wantEnds(file: Inode): void {
    const { requestCost } = this.#parts.remote.link;
    const size = Math.min(file.size, Math.max(ENDS.least, ENDS.each * requestCost));
    const whole = file.size <= 2 * size + ENDS.between * requestCost;
    const parts: Part[] = [[0, whole ? file.size : size]];
    if (!whole) parts.push([file.size - size, size]);
    this.#want(file, parts, 1);
  }

  async #followDynamic(file: Inode, path: () => ByteString, segments: Segment[], dynamic: Segment): Promise<void> {
    const tags = readDynamic(await this.#read(file, [dynamic.offset, Math.min(dynamic.size, 2 * PAGE)]));
    const value = (tag: number) => tags.get(tag)?.[0];
    const at = (tag: number) => fileOffset(segments, value(tag) ?? -1);
    const strings = at(TAG.strings);
    if (strings === undefined) return;
    const names = async (tag: number) => {
      const offsets = (tags.get(tag) ?? []).slice(0, MAX_NEEDED);
      return Promise.all(offsets.map(async (offset) => text(await this.#read(file, [strings + offset, 1024]))));
    };
    const reading = Promise.all([names(TAG.needed), names(TAG.runpath), names(TAG.rpath)]);
    const hash = at(TAG.gnuHash) ?? at(TAG.hash);
    const symbols = at(TAG.symbols) ?? strings;
    const tables = this.#wantMapped(file, [
      [hash, symbols - (hash ?? symbols)],
      [symbols, strings - symbols],
      [strings, value(TAG.stringsSize) ?? 0],
      [at(TAG.versions), (strings - symbols) / 12 + PAGE],
      [at(TAG.relocations), value(TAG.relocationsSize) ?? 0],
      [at(TAG.packedRelocations), value(TAG.packedRelocationsSize) ?? 0],
      [at(TAG.pltRelocations), value(TAG.pltRelocationsSize) ?? 0],
      [at(TAG.init), PAGE],
      [at(TAG.fini), 1],
    ]);
    const [needed, ...searched] = await reading;
    const own = searched.flat().flatMap((list) => list.split(":"));
    const origin = own.length > 0 ? posix.dirname(path()) : "";
    const folders = [...own.map((folder) => folder.replace(/\$\{?ORIGIN\}?/, () => origin)), ...LIBRARY_FOLDERS];
    await Promise.all([tables, ...needed.map((name) => this.#followName(name, folders))]);
  }

  #ranges(file: Inode, [offset, length]: Part): DeviceRange[] {
    const valid = offset !== undefined && offset >= 0 && offset < file.size && length > 0;
    return valid ? this.#tree.ranges(file, offset, Math.min(Math.ceil(length), MAX_PART)) : [];
  }

  /** Never rejects: the ranges are listed only as the scheduler takes them. */
  #want(file: Inode, parts: Part[], urgency = 0): Promise<boolean> {
    const ranges = function* (programs: Programs) {
      for (const part of parts) yield* programs.#ranges(file, part);
    };
    return this.#parts.scheduler.wish({ ranges: ranges(this), rank: RANK.certain + urgency, kind: "likely" });
  }

  /** A fault on a mapped page makes the kernel read around it. */
  #wantMapped(file: Inode, parts: Part[]): Promise<boolean> {
    const around = ([offset, length]: Part): Part => {
      if (offset === undefined || length <= 0) return [offset, length];
      const start = Math.max(0, offset - AROUND);
      return [start, offset + length + AROUND - start];
    };
    return this.#want(file, parts.map(around));
  }

  /** What is read here leads to more wishes, so it goes before those for bare data. */
  async #read(file: Inode, part: Part): Promise<Buffer> {
    if (!(await this.#want(file, [part], 1))) return Buffer.alloc(0);
    const pieces = this.#ranges(file, part).map(({ device, offset, length }) => {
      const piece = Buffer.allocUnsafe(length);
      this.#parts.devices[device].read(offset, piece);
      return piece;
    });
    return Buffer.concat(pieces);
  }
}

function text(bytes: Buffer): ByteString {
  return bytes.toString("latin1", 0, 1024).split("\0", 1)[0];
}

/** Relocations write to the writable segments, and the kernel or the loader clears the end of their last page. */
function loadedParts(segments: Segment[]): Part[] {
  return segments
    .filter(({ type, flags }) => type === SEGMENT.load && flags & SEGMENT_FLAG.write)
    .slice(0, 4)
    .flatMap(({ offset, size }): Part[] => [
      [offset, Math.min(size, MAX_DATA)],
      [offset + size - 1, 1],
    ]);
}
