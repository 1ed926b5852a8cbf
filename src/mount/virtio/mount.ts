import { serveImage } from "../../image/open.js";
import { specOf } from "../../image/spec.js";
import type { ImageSpec, ImageStats } from "../../image/types.js";
import type { Log } from "../../log.js";
import type { AccessOptions } from "../../oci/types.js";
import { fuseHandler } from "../fuse/handler.js";
import { guestFileSystem } from "./image.js";
import { type DeviceServer, serveDevice } from "./server.js";

export interface VirtiofsMount {
  stats(): Promise<ImageStats>;
  /** Replaces the registry credentials, as after a rotation. */
  setAccess(access: AccessOptions): void;
  /** Removes the socket. A guest that still uses the device will wait for ever. */
  close(): Promise<void>;
}

/**
 * Serves an image, from this process, to the VMs that connect to the vhost-user socket `socket`: several at once or one
 * after another. The socket appears once the image can be mounted, and only its owner can connect to it.
 */
export async function mountVirtiofs(
  spec: ImageSpec | string,
  socket: string,
  { log }: { log?: Log | undefined } = {},
): Promise<VirtiofsMount> {
  const image = await serveImage(specOf(spec), log);
  let server: DeviceServer;
  try {
    server = serveDevice(socket, () => fuseHandler(guestFileSystem(image), { log }), log);
  } catch (error) {
    await image.close();
    throw error;
  }
  return {
    stats: () => image.stats(),
    setAccess: (access) => image.setAccess(access),
    close() {
      server.close();
      return image.close();
    },
  };
}
