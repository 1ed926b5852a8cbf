// Opens the server's images, so that its holder can tell which of them a crash came from. See suspects.ts.
import { setTimeout as sleep } from "node:timers/promises";
import { serveImage } from "../image/open.js";
import type { Image, ImageSpec } from "../image/types.js";
import type { Log } from "../log.js";
import type { OpeningNotice } from "./messages.js";
import { nameOf } from "./suspects.js";

/** The reads that waited for this server are answered before a suspect can crash it. */
const HEAD_START_MS = 1000;

export class Opener {
  readonly #notify: (notice: OpeningNotice) => void;
  readonly #log: Log;
  #suspects: number[] = [];
  #turn: Promise<unknown> = Promise.resolve();

  constructor(notify: (notice: OpeningNotice) => void, log: Log) {
    this.#notify = notify;
    this.#log = log;
  }

  suspect(ids: number[]): undefined {
    this.#suspects = ids;
    this.#turn = sleep(HEAD_START_MS);
  }

  /** One attempt, which may have `begun` already. */
  open(id: number, spec: ImageSpec, begun?: Promise<Image>): Promise<Image> {
    if (!this.#suspects.includes(id)) return this.#attempt(id, spec, begun);
    const opening = this.#turn.then(() => this.#attempt(id, spec, begun));
    this.#turn = opening.catch(() => {});
    return opening;
  }

  #attempt(id: number, spec: ImageSpec, begun: Promise<Image> | undefined): Promise<Image> {
    const notifier = (state: OpeningNotice["state"]) => () => this.#notify({ opening: id, name: nameOf(spec), state });
    notifier("begun")();
    const opening = begun ?? serveImage(spec, this.#log);
    opening.then(notifier("done"), notifier("failed"));
    return opening;
  }
}
