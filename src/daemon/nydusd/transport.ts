// How a daemon's images reach their readers: as mounts on this host, or through a virtio-fs device.
import type { ImageSpec } from "../../image/types.js";
import type { ServedImage } from "../types.js";

export interface Share extends Pick<ServedImage, "pinned" | "stats" | "setAccess" | "close"> {
  /** Resolves when it is closed, or when someone else unmounts it. */
  readonly ended?: Promise<void>;
}

/** Paths are absolute and normalised, and count from the root of the mount point or the device. */
export interface Transport {
  /** What an earlier daemon left mounted, by path. */
  readonly inherited: ReadonlyMap<string, Share>;
  /** A private folder that lasts as long as the mounts do, if they can outlive this process. */
  readonly stateDir?: string;
  /** Opens an image, then runs `makeRoom`, then shows the image at `path`. */
  share(spec: ImageSpec, path: string, makeRoom: () => Promise<void>): Promise<Share>;
  /** Lets readers in, once the image of the command line is there. */
  publish?(): void;
  /** Lets go, leaving the mounts to the next daemon. Absent if they cannot outlive this process. */
  detach?(): Promise<void>;
  /** Called once the shares are closed. */
  close(): Promise<void>;
}
