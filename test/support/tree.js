// A full description of a directory tree, for comparing a mount with what it should hold.
// Every call is asynchronous, so the registry behind a mount may run in the test's own process.
import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { createReadStream } from "node:fs";
import { lstat, readdir, readlink } from "node:fs/promises";
import { isDeepStrictEqual, promisify } from "node:util";
import { self } from "#src/native/library.js";

const listXattrs = promisify(self().func("intptr_t llistxattr(const void *, void *, size_t)").async);
const getXattr = promisify(self().func("intptr_t lgetxattr(const void *, const void *, void *, size_t)").async);

const TYPES = { 1: "fifo", 2: "char", 4: "directory", 6: "block", 8: "file", 10: "symlink", 12: "socket" };
const cString = (text) => Buffer.from(`${text}\0`, "latin1");

async function readXattrs(path) {
  const size = await listXattrs(cString(path), null, 0);
  if (size <= 0) return {};
  const [names, value] = [Buffer.alloc(size), Buffer.alloc(65536)];
  const xattrs = {};
  const listed = names.toString("latin1", 0, await listXattrs(cString(path), names, size));
  for (const name of listed.split("\0").slice(0, -1).sort()) {
    const length = await getXattr(cString(path), cString(name), value, value.length);
    xattrs[name] = length < 0 ? "unreadable" : value.toString("hex", 0, length);
  }
  return xattrs;
}

async function hashFile(path) {
  const hash = createHash("sha256");
  for await (const bytes of createReadStream(path, { highWaterMark: 1 << 18 })) hash.update(bytes);
  return hash.digest("hex");
}

/**
 * Maps each path below `root` ("/" is `root` itself) to `{ type, mode, uid, gid, mtimeNs, xattrs }`, with `size` and
 * `sha256` for a file, `target` for a symlink, `rdev` for a device, and for all but directories `nlink` and `links`,
 * the sorted paths of that inode. Paths and targets are raw bytes, one per character; xattr values are hex.
 */
export async function describeTree(root) {
  const prefix = Buffer.from(root).toString("latin1");
  const tree = new Map();
  const linksByInode = new Map();
  const queue = ["/"];

  async function describe(path) {
    const raw = Buffer.from(prefix + path, "latin1");
    const stats = await lstat(raw, { bigint: true });
    const type = TYPES[Number(stats.mode >> 12n)];
    const entry = {
      type,
      mode: Number(stats.mode & 0o7777n),
      uid: Number(stats.uid),
      gid: Number(stats.gid),
      mtimeNs: stats.mtimeNs,
      xattrs: await readXattrs(prefix + path),
    };
    assert.ok(!tree.has(path), `${path} is listed twice`);
    tree.set(path, entry);
    if (type === "directory") {
      for (const name of await readdir(raw, "latin1")) queue.push(`${path === "/" ? "" : path}/${name}`);
      return;
    }
    const inode = `${stats.dev}:${stats.ino}`;
    if (!linksByInode.has(inode)) linksByInode.set(inode, []);
    Object.assign(entry, { nlink: Number(stats.nlink), links: linksByInode.get(inode) });
    entry.links.push(path);
    if (type === "file") Object.assign(entry, { size: Number(stats.size), sha256: await hashFile(raw) });
    if (type === "symlink") entry.target = await readlink(raw, "latin1");
    if (type === "char" || type === "block") entry.rdev = Number(stats.rdev);
  }

  while (queue.length > 0) await Promise.all(queue.splice(-16).map(describe));
  for (const links of linksByInode.values()) links.sort();
  return new Map([...tree].sort(([a], [b]) => (a < b ? -1 : 1)));
}

/** One line for each difference. `ignore(path, field, expectedEntry)` leaves a field out; "presence" is a whole path. */
export function treeDifferences(actual, expected, ignore = () => false) {
  const show = (value) => JSON.stringify(value, (_, v) => (typeof v === "bigint" ? String(v) : v));
  const differences = [];
  for (const path of new Set([...expected.keys(), ...actual.keys()])) {
    const [got, wanted] = [actual.get(path), expected.get(path)];
    if (!got || !wanted) {
      if (!ignore(path, "presence", wanted)) differences.push(`${show(path)} is ${got ? "extra" : "missing"}`);
      continue;
    }
    for (const field of new Set([...Object.keys(wanted), ...Object.keys(got)])) {
      if (isDeepStrictEqual(got[field], wanted[field]) || ignore(path, field, wanted)) continue;
      differences.push(`${show(path)}: ${field} is ${show(got[field])}, not ${show(wanted[field])}`);
    }
  }
  return differences;
}

/** Fails with the first differences between two trees, each a directory or what `describeTree` returned. */
export async function assertSameTree(actual, expected, ignore) {
  const trees = [actual, expected].map((tree) => (tree instanceof Map ? tree : describeTree(tree)));
  const differences = treeDifferences(...(await Promise.all(trees)), ignore);
  assert.ok(differences.length === 0, `${differences.length} differences:\n${differences.slice(0, 30).join("\n")}`);
}
