// One look at a mount, compared with the source. Each call that may wait for the server takes a thread of Node's pool.
import { readdirSync } from "node:fs";
import { type FileHandle, open, opendir } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import { PAGE } from "#src/format/tree.js";
import { self } from "#src/native/library.js";
import { pick, type Random } from "../testbed/random.js";
import { FOLDERS } from "./sample.js";

export class WrongBytes extends Error {}

export interface Roots {
  source: string;
  mount: string;
}

const MOST_BYTES = 128 * 1024;
const [FADV_DONTNEED, PROT_READ, MAP_PRIVATE] = [4, 1, 2];
const advise = promisify(self().func("int posix_fadvise(int, long, long, int)").async);
const mmap = self().func("intptr_t mmap(void *, size_t, int, int, int, long)");
const munmap = self().func("int munmap(intptr_t, size_t)");
const memcpy = promisify(self().func("void *memcpy(void *, intptr_t, size_t)").async);

/** Opens a file or a folder for `use`, with its pages dropped from the kernel's cache so that the server is asked. */
async function uncached<T>(path: string, use: (file: FileHandle) => Promise<T>): Promise<T> {
  const file = await open(path);
  try {
    await advise(file.fd, 0, 0, FADV_DONTNEED);
    return await use(file);
  } finally {
    await file.close();
  }
}

type Fetch = (file: FileHandle, offset: number, length: number) => Promise<Buffer>;

const byRead: Fetch = async (file, offset, length) => {
  const { buffer, bytesRead } = await file.read(Buffer.alloc(length), 0, length, offset);
  return buffer.subarray(0, bytesRead);
};

/** A page that cannot be read is SIGBUS, which ends the process. */
const byMapping: Fetch = async (file, offset, length) => {
  const address = mmap(null, length, PROT_READ, MAP_PRIVATE, file.fd, offset);
  if (address === -1) throw new Error("mmap failed");
  const bytes = Buffer.alloc(length);
  await memcpy(bytes, address, length);
  munmap(address, length);
  return bytes;
};

/** Compares a range of a file, and returns its length. A mapping shows whole pages, with zeros after the file's end. */
export async function compareFile(roots: Roots, path: string, random: Random, mapped = false): Promise<number> {
  const original = await open(join(roots.source, path));
  const { size } = await original.stat();
  const unit = mapped ? PAGE : 1;
  const offset = size > MOST_BYTES ? random(Math.ceil(size / unit)) * unit : 0;
  const wanted = size > MOST_BYTES ? 1 + random(MOST_BYTES) : size;
  const length = mapped ? Math.ceil(Math.min(wanted, size - offset) / PAGE) * PAGE : wanted;
  const held = await byRead(original, offset, length).finally(() => original.close());
  const expected = mapped ? Buffer.concat([held], length) : held;
  const got = await uncached(join(roots.mount, path), (file) => (mapped ? byMapping : byRead)(file, offset, length));
  if (got.equals(expected)) return got.length;
  const at = offset + expected.findIndex((byte, i) => byte !== got[i]);
  throw new WrongBytes(`${path} (${size} bytes) differs at byte ${at}; ${got.length} of ${expected.length} bytes came`);
}

const listings = new Map<string, string[]>();

function namesIn(folder: string): string[] {
  if (!listings.has(folder)) listings.set(folder, readdirSync(folder).sort());
  return listings.get(folder) as string[];
}

function anyFile({ source }: Roots, random: Random): string {
  const folder = random(3) === 0 ? FOLDERS.small : FOLDERS.large;
  return join(folder, pick(random, namesIn(join(source, folder))));
}

async function compareFolder({ source, mount }: Roots, random: Random): Promise<number> {
  const path = pick(random, Object.values(FOLDERS));
  const names: string[] = [];
  await uncached(join(mount, path), async () => {
    for await (const { name } of await opendir(join(mount, path), { bufferSize: 128 })) names.push(name);
  });
  const listed = names.sort().join("/");
  if (listed === namesIn(join(source, path)).join("/")) return listed.length;
  throw new WrongBytes(`${path} lists other names: ${names.length} of them`);
}

/** Each returns the count of bytes that it compared. */
export const COMPARISONS = {
  read: (roots: Roots, random: Random) => compareFile(roots, anyFile(roots, random), random),
  mmap: (roots: Roots, random: Random) => compareFile(roots, anyFile(roots, random), random, true),
  readdir: compareFolder,
};
