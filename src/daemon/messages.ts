// What a holder and its server say to each other.
import type { ErrorCode } from "../errors.js";
import type { ImageSpec, ImageStats } from "../image/types.js";
import type { Log } from "../log.js";
import type { DeviceLayout } from "../mount/erofs.js";
import type { Readahead } from "../mount/readahead.js";
import type { AccessOptions, ImageConfig } from "../oci/types.js";
import type { Driver } from "./types.js";

/** The server's end of the socket. */
export const SERVER_FD = 3;

export interface MountRecord {
  path: string;
  /** `major:minor`, by which it is told from a later mount on the same path. */
  device: string;
  /** To be restored when the replay is over. */
  readahead?: Readahead | undefined;
}

/** All that is known of an image, beside its session's descriptors. It is also what one holder hands the next. */
export interface ImageRecord {
  id: number;
  pinned: ImageSpec;
  /** What its session serves, once it has one. */
  driver?: Driver | undefined;
  mount?: MountRecord | undefined;
  /** It is unmounted, and is served only for files that are still open. */
  closed?: boolean | undefined;
}

/** The requests to a server. One that a dying server left unanswered is put to the next, so each may come twice. */
export interface Calls {
  /** Answered once the server has loaded its code. */
  ping(args: object): null;
  /** Takes connections from the next holder on this socket file. */
  listen(args: { path: string }): null;
  /** These images are opened after the others, and one at a time. It comes before any of them. */
  suspect(args: { ids: number[] }): null;
  /** Answers with the pinned spec. */
  open(args: { id: number; spec: ImageSpec }): ImageSpec;
  /** Opens an image that an earlier server had, trying until it can. */
  reopen(args: { id: number; spec: ImageSpec }): null;
  /** Serves the session whose descriptors come with this, in place of any other. */
  attach(args: { id: number; driver: Driver }): null;
  layout(args: { id: number }): DeviceLayout;
  /** From now on the image ends when its session does. */
  mounted(args: { id: number; mount: MountRecord }): null;
  config(args: { id: number }): ImageConfig | null;
  stats(args: { id: number }): ImageStats;
  /** Answers with the pinned spec. */
  setAccess(args: { id: number; access: AccessOptions }): ImageSpec;
  /** Ends the image: before the answer, unless its files are still open. */
  release(args: { id: number }): null;
}

export type Args<Op extends keyof Calls> = Parameters<Calls[Op]>[0];
export type Result<Op extends keyof Calls> = ReturnType<Calls[Op]>;
export type Request = { [Op in keyof Calls]: { call: number; op: Op; args: Args<Op> } }[keyof Calls];

/** How far an attempt to open the image with the id `opening` has come. */
export interface OpeningNotice {
  opening: number;
  name: string;
  state: "begun" | "done" | "failed";
}

export type Notice =
  | OpeningNotice
  | { answer: number; value?: unknown; error?: { code: ErrorCode; message: string; remedy?: string | undefined } }
  | { log: Parameters<Log> }
  | { ended: number };
