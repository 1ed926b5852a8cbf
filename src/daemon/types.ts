// The contract of the process that holds mounts while a child serves them.
import type { ImageSpec, ImageStats } from "../image/types.js";
import type { Log } from "../log.js";
import type { AccessOptions, ImageConfig } from "../oci/types.js";

export type Driver = "erofs" | "fuse";

export interface HostOptions {
  /**
   * A private folder through which the next host finds the serving process. With it, mounts outlive this process:
   * a host started on the same folder takes them over, and replaces the server with one of its own version.
   */
  stateDir?: string | undefined;
  log?: Log | undefined;
}

export interface MountOptions {
  /** Default "auto": EROFS where the host allows it, else FUSE. */
  driver?: Driver | "auto" | undefined;
  /** Let set-user-id bits and device nodes work, as a container's root needs. Use it only below a private folder. */
  rootfs?: boolean | undefined;
  /** Put EROFS on loop devices, as kernels before 6.12 need, even where it could mount files. */
  loop?: boolean | undefined;
}

/** An image that the serving process has opened. Its start-up pack streams from then on. */
export interface ServedImage {
  /** Opens the same image again, from the cache alone if it is there. */
  readonly pinned: ImageSpec;
  /** Where and how it is mounted, once it is. */
  readonly mounted: { path: string; driver: Driver } | undefined;
  /** Resolves when it is closed, or when someone else unmounts it. */
  readonly ended: Promise<void>;
  /** Mounts it read-only on the existing folder `path`. An image is mounted at most once. */
  mount(path: string, options?: MountOptions): Promise<void>;
  config(): Promise<ImageConfig | undefined>;
  stats(): Promise<ImageStats>;
  setAccess(access: AccessOptions): Promise<void>;
  /** Unmounts it. Files that are still open keep working until they are closed. */
  close(): Promise<void>;
}

export interface MountHost {
  /** All open images, those taken over from an earlier host among them. */
  readonly images: readonly ServedImage[];
  /** The process id of the serving process, which is restarted whenever it dies. */
  readonly serverPid: number | undefined;
  open(spec: ImageSpec): Promise<ServedImage>;
  /** Lets go, leaving the mounts served for the next host on this `stateDir`. */
  detach(): Promise<void>;
  /** Closes every image and ends the serving process. */
  close(): Promise<void>;
}
