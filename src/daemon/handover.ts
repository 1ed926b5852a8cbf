// How a new holder takes the mounts from a server whose holder is gone, whatever the version of either.
//
// The server sends one `Offer` for each mount, with its /dev/fuse and journal descriptors, and then one without an image.
// It serves on until the holder sends anything at all, and then exits.
import { closeSync, rmSync } from "node:fs";
import { hasCode, LazuliError } from "../errors.js";
import type { Session } from "../mount/session.js";
import { accept, connectUnix, listenUnix } from "../native/sockets.js";
import { watch } from "../native/syscalls.js";
import { Channel } from "./channel.js";
import type { ImageRecord } from "./messages.js";

/** Covers `Offer`, `ImageRecord`, the journal's layout and the numbering of FUSE nodes. */
const HANDOVER_VERSION = 1;

interface Offer {
  version: number;
  image?: ImageRecord;
  /** The server has a holder. */
  busy?: boolean;
}

export interface Held {
  readonly record: ImageRecord;
  session: Session | undefined;
}

/** The server's side. `held` gives nothing while there is a holder. Returns what removes the socket. */
export function offerMounts(path: string, held: () => Held[] | undefined): () => void {
  const version = HANDOVER_VERSION;
  let taker: Channel<unknown, Offer> | undefined;
  rmSync(path, { force: true });
  const listener = listenUnix(path);
  watch(listener, () => {
    const fd = accept(listener);
    if (fd === undefined) return;
    taker?.poll();
    const images = taker ? undefined : held();
    const channel = new Channel<unknown, Offer>(fd, {
      message: () => void (taker === channel && process.exit(0)),
      closed() {
        if (taker === channel) taker = undefined;
      },
    });
    if (images) taker = channel;
    for (const { record, session } of images ?? []) {
      if (session) channel.send({ version, image: record }, [session.fuse, session.journal]);
    }
    channel.send({ version, busy: !images });
  });
  return () => rmSync(path, { force: true });
}

export interface Takeover {
  images: Held[];
  /** Resolves when the old server is gone, and the sessions are free to be served. */
  retire(): Promise<void>;
}

/** The holder's side. It finds nothing if no server listens on `path`. */
export async function takeMounts(path: string): Promise<Takeover> {
  const images: Held[] = [];
  let fd: number;
  try {
    fd = connectUnix(path);
  } catch (error) {
    if (hasCode(error, "ENOENT", "ECONNREFUSED")) return { images, retire: async () => {} };
    throw error;
  }
  return new Promise((resolve, reject) => {
    let gone = () => {};
    const retired = new Promise<void>((done) => {
      gone = done;
    });
    const takeover = {
      images,
      retire() {
        channel.send({});
        return retired;
      },
    };
    const channel = new Channel<Offer, object>(fd, {
      message({ version, image, busy }, fds) {
        if (version === HANDOVER_VERSION && !busy) {
          if (image) images.push({ record: image, session: { fuse: fds[0], journal: fds[1] } });
          else resolve(takeover);
          return;
        }
        channel.close();
        for (const passed of fds) closeSync(passed);
        reject(
          busy
            ? new LazuliError("BUSY", `another Lazuli holds the mounts of ${path}`, { remedy: "Stop it first." })
            : new LazuliError("UNSUPPORTED", `the server on ${path} hands over in version ${version}`, {
                remedy: "Upgrade Lazuli, or unmount that server's images first.",
              }),
        );
      },
      closed() {
        gone();
        resolve(takeover);
      },
    });
  });
}
