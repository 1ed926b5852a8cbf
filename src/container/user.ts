// Turns an image's User into ids, as Docker does.
import { close, fstat, readFile } from "node:fs";
import { promisify } from "node:util";
import { hasCode, LazuliError } from "../errors.js";
import { checkLimit } from "../format/limits.js";
import { openInRoot } from "../native/mounts.js";

export interface User {
  uid: number;
  gid: number;
  additionalGids: number[];
  home: string;
}

const isId = (text: string | undefined) => /^\d+$/.test(text ?? "") && Number(text) < 2 ** 32 - 1;

/** The rows of /etc/passwd or /etc/group below `root` whose third field is an id. */
async function readTable(root: string, path: string): Promise<string[][]> {
  let fd: number;
  try {
    fd = await openInRoot(root, path);
  } catch (error) {
    if (hasCode(error, "ENOENT", "ENOTDIR")) return [];
    throw error;
  }
  try {
    const stats = await promisify(fstat)(fd);
    if (!stats.isFile()) return [];
    checkLimit("documentBytes", stats.size, `bytes in the image's ${path}`);
    const lines = (await promisify(readFile)(fd, "utf8")).split("\n").filter((line) => !line.trim().startsWith("#"));
    return lines.map((line) => line.trim().split(":")).filter((row) => isId(row[2]));
  } finally {
    await promisify(close)(fd);
  }
}

/** Resolves `user[:group]` against the files of the container whose root is the folder `root`. */
export async function resolveUser(root: string, text = ""): Promise<User> {
  // The common case reads nothing, which on a cold start saves a request.
  if (text.trim() === "") return { uid: 0, gid: 0, additionalGids: [0], home: "/root" };
  const [user, group] = text.split(":").map((part) => part.trim());
  const [users, groups] = await Promise.all([readTable(root, "/etc/passwd"), readTable(root, "/etc/group")]);

  function find(rows: string[][], wanted: string, kind: string, file: string) {
    const row = rows.find(([name, , id]) => (isId(wanted) ? Number(id) === Number(wanted) : name === wanted));
    if (row || isId(wanted)) return { id: Number(row?.[2] ?? wanted), row };
    const remedy = "Give a name that it lists, or a number, with --user.";
    throw new LazuliError("NOT_FOUND", `the image's ${file} has no ${kind} "${wanted}"`, { remedy });
  }

  const { id: uid, row } = find(users, user || "0", "user", "/etc/passwd");
  const gid = group ? find(groups, group, "group", "/etc/group").id : isId(row?.[3]) ? Number(row?.[3]) : 0;
  const memberships = row && !group ? groups.filter(([, , , members]) => members?.split(",").includes(row[0])) : [];
  const additionalGids = [...new Set([gid, ...memberships.map(([, , id]) => Number(id))])];
  return { uid, gid, additionalGids, home: row?.[5] || "/" };
}
