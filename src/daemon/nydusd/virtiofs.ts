// Images as the root, or as subdirectories, of one virtio-fs device.
import { serveImage } from "../../image/open.js";
import type { Log } from "../../log.js";
import { CombinedFileSystem } from "../../mount/fuse/combined.js";
import { fuseHandler } from "../../mount/fuse/handler.js";
import { guestFileSystem } from "../../mount/virtio/image.js";
import { type DeviceServer, serveDevice } from "../../mount/virtio/server.js";
import type { Transport } from "./transport.js";

export function virtiofsTransport(socket: string, log: Log): Transport {
  const combined = new CombinedFileSystem();
  let server: DeviceServer | undefined;
  return {
    inherited: new Map(),
    async share(spec, path, makeRoom) {
      const image = await serveImage(spec, log);
      try {
        await makeRoom();
        combined.attach(path, guestFileSystem(image));
      } catch (error) {
        await image.close();
        throw error;
      }
      return {
        pinned: image.pinned,
        stats: () => image.stats(),
        setAccess: async (access) => image.setAccess(access),
        close() {
          combined.detach(path);
          return image.close();
        },
      };
    },
    publish() {
      server = serveDevice(socket, () => fuseHandler(combined, { log }), log);
    },
    close: async () => server?.close(),
  };
}
