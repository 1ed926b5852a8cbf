// The supervisor's part in a handover, as nydus-snapshotter runs it.
//
// nydusd parks its FUSE descriptor and its state there. Ours stay with the serving process, which outlives the daemon,
// so all that is parked is a mark of who made the mounts, and the one descriptor that the protocol insists on.
import { closeSync, openSync } from "node:fs";
import { Socket } from "node:net";
import { text } from "node:stream/consumers";
import { LazuliError } from "../../errors.js";
import { connectUnix, send } from "../../native/sockets.js";

const MARK = "lazuli";
const PATIENCE_MS = 5000;

export function sendToSupervisor(path: string): void {
  const fds = [connectUnix(path)];
  try {
    fds.push(openSync("/dev/null", "r"));
    send(fds[0], Buffer.from(MARK), [fds[1]]);
  } finally {
    for (const fd of fds) closeSync(fd);
  }
}

export async function receiveFromSupervisor(path: string): Promise<void> {
  const state = await text(new Socket({ fd: connectUnix(path), signal: AbortSignal.timeout(PATIENCE_MS) }));
  if (state !== "" && state !== MARK) {
    const remedy = "Stop their containers, and start them again under Lazuli.";
    throw new LazuliError("UNSUPPORTED", "mounts that Nydus's own nydusd made cannot be taken over", { remedy });
  }
}
