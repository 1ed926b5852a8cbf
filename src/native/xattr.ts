import { hasCode } from "../errors.js";
import { checked, libc } from "./syscalls.js";

const list = libc("intptr_t llistxattr(const void *, void *, size_t)");
const get = libc("intptr_t lgetxattr(const void *, const void *, void *, size_t)");

/** The most that Linux returns for a list or a value. */
const scratch = Buffer.allocUnsafeSlow(65536);
const cString = (bytes: string) => Buffer.from(`${bytes}\0`, "latin1");

/** The extended attributes of `path` itself. The path and the names are raw bytes, one per character. */
export function readXattrs(path: string): Map<string, Buffer> {
  const file = cString(path);
  let names: string[];
  try {
    names = scratch.toString("latin1", 0, checked("llistxattr", list()(file, scratch, scratch.length))).split("\0");
  } catch (error) {
    if (hasCode(error, "ENOTSUP")) return new Map();
    throw error;
  }
  const value = (name: string) => checked("lgetxattr", get()(file, cString(name), scratch, scratch.length));
  return new Map(names.slice(0, -1).map((name) => [name, Buffer.from(scratch.subarray(0, value(name)))]));
}
