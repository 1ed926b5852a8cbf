// Temporary folders and ports.
import { once } from "node:events";
import { mkdtempSync, readFileSync } from "node:fs";
import { type AddressInfo, connect, createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { run } from "./process.js";

/** A new private folder. Remove it with `removeDir`. */
export function tempDir(parent = tmpdir()): string {
  return mkdtempSync(join(parent, "lazuli-"));
}

/** The mount points at or below `dir`, latest first. */
export function mountsUnder(dir: string): string[] {
  return readFileSync("/proc/self/mountinfo", "utf8")
    .trim()
    .split("\n")
    .map((line) => line.split(" ")[4].replace(/\\(\d{3})/g, (_, octal) => String.fromCharCode(Number(`0o${octal}`))))
    .filter((path) => `${path}/`.startsWith(`${dir}/`))
    .reverse();
}

/** Detaches whatever is still mounted in `dir`, and deletes it. */
export async function removeDir(dir: string): Promise<void> {
  const unmount = process.getuid?.() === 0 ? ["umount", "--lazy", "--no-canonicalize"] : ["fusermount3", "-uz"];
  // A mount may end by itself meanwhile; one that stays makes `rm` fail.
  for (const path of mountsUnder(dir)) await run([...unmount, path]).catch(() => {});
  await run(["rm", "-rf", "--one-file-system", dir]);
}

/** Makes SIGINT and SIGTERM remove `dir` and end the process. */
export function removeOnInterrupt(dir: string): void {
  for (const signal of ["SIGINT", "SIGTERM"] as const) {
    process.once(signal, () => removeDir(dir).finally(() => process.kill(process.pid, signal)));
  }
}

/** Calls `use` with a new folder, and removes that afterwards. */
export async function withTempDir<T>(use: (dir: string) => Promise<T>, parent?: string): Promise<T> {
  const dir = tempDir(parent);
  try {
    return await use(dir);
  } finally {
    await removeDir(dir);
  }
}

export async function freePort(): Promise<number> {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address() as AddressInfo;
  await once(server.close(), "close");
  return port;
}

/** Whether a loopback port or a Unix socket accepts connections. */
export async function accepts(address: number | string): Promise<boolean> {
  const socket = typeof address === "number" ? connect(address, "127.0.0.1") : connect(address);
  const connected = await once(socket, "connect").catch(() => false);
  socket.destroy();
  return connected !== false;
}
