// Finding paths in a tree that is held in memory. Nothing leads out of the root.
import { posix } from "node:path";
import { LazuliError } from "../errors.js";
import { checkLimit } from "./limits.js";
import { type ByteString, type Node, toByteString } from "./tree.js";

/** As in Linux. */
const MAX_SYMLINKS = 40;

/** The names in `path`, with `.`, `..` and repeated slashes resolved by spelling alone. */
export function pathNames(path: ByteString): ByteString[] {
  const names: ByteString[] = [];
  for (const name of path.split("/")) {
    if (name === "..") names.pop();
    else if (name !== "" && name !== ".") names.push(name);
  }
  return names;
}

export interface WalkHooks {
  /** Supplies a node for a name that `directory` lacks. */
  missing?(directory: Map<ByteString, Node>, name: ByteString): Node;
  symlink?(node: Node): void;
}

/** The node that `names` lead to through any symlinks. A loop, or a file on the way, leads nowhere. */
export function follow(root: Node, names: ByteString[], hooks: WalkHooks = {}): Node | undefined {
  const trail = [root];
  const todo = names.toReversed();
  let symlinks = 0;
  for (let name = todo.pop(); name !== undefined; name = todo.pop()) {
    const { children } = trail[trail.length - 1];
    if (!children) return undefined;
    if (name === ".." && trail.length > 1) trail.pop();
    if (name === ".." || name === "." || name === "") continue;
    const node = children.get(name) ?? hooks.missing?.(children, name);
    if (!node) return undefined;
    if (node.target === undefined) {
      checkLimit("pathDepth", trail.push(node), "directories in a path");
      continue;
    }
    if (++symlinks > MAX_SYMLINKS) return undefined;
    hooks.symlink?.(node);
    if (node.target.startsWith("/")) trail.length = 1;
    todo.push(...node.target.split("/").reverse());
  }
  return trail.at(-1);
}

/** The node called `path`, which is not followed if it is a symlink. */
export function findNode(root: Node, path: ByteString): Node | undefined {
  const names = pathNames(path);
  const last = names.pop();
  return last === undefined ? root : follow(root, names)?.children?.get(last);
}

/** Reads one path a line, as people type them. Blank lines, and lines that start with `#`, are passed over. */
export function parsePathList(list: Uint8Array): string[] {
  const text = new TextDecoder().decode(list);
  if (text.includes("\0")) {
    throw new LazuliError("USAGE", "the list of paths holds NUL bytes", { remedy: "Save it as UTF-8, a path a line." });
  }
  const lines = text.split(/[\r\n]+/).map((line) => line.trim());
  return lines.filter((line) => line !== "" && !line.startsWith("#"));
}

/** The nodes for a prefetch table: what each of `paths` leads to, after the symlinks on the way. */
export function resolveHints(root: Node, paths: readonly string[]): { nodes: Node[]; unmatched: string[] } {
  const nodes = new Set<Node>();
  const unmatched: string[] = [];
  for (const path of paths) {
    const found: Node[] = [];
    const node = follow(root, toByteString(posix.join("/", path)).split("/"), { symlink: (link) => found.push(link) });
    if (node) for (const each of [...found, node]) nodes.add(each);
    else unmatched.push(path);
  }
  return { nodes: [...nodes], unmatched };
}

/** `node` and every name below it, parents first. */
export function* namedNodes(node: Node, path: ByteString = ""): Generator<[path: ByteString, node: Node]> {
  yield [path || "/", node];
  for (const [name, child] of node.children ?? []) yield* namedNodes(child, `${path}/${name}`);
}
