// The serving process: answers its holder's calls, and outlives the holder for as long as it has mounts.
// It must never touch one of its own mounts, as it would wait for itself.

import { describeError, LazuliError } from "../errors.js";
import type { Image } from "../image/types.js";
import type { Log } from "../log.js";
import { trimWhenIdle } from "../native/memory.js";
import { Channel } from "./channel.js";
import { type Args, type Calls, type Notice, type Request, type Result, SERVER_FD } from "./messages.js";
import { Opener } from "./opener.js";
import { Served } from "./served.js";

type Handlers = { [Op in keyof Calls]: (args: Args<Op>, fds: number[]) => Result<Op> | Promise<Result<Op>> };

/** Takes over the socket, from which `first` was read. `early` is its image, if it opens one. Returns the log. */
export function serve(first: Request, early: Promise<Image> | undefined): Log {
  trimWhenIdle();
  const images = new Map<number, Served>();
  const log: Log = (...event) => channel.send({ log: event });
  const opener = new Opener((notice) => channel.send(notice), log);
  let orphaned = false;
  let stopListening = () => {};

  function add(id: number, spec: Args<"open">["spec"], opening?: Promise<Image>): Served {
    const served = new Served({ id, pinned: spec }, opening, (pinned) => opener.open(id, pinned), log);
    images.set(id, served);
    served.ended.then(() => {
      images.delete(id);
      channel.send({ ended: id });
      exitIfDone();
    });
    return served;
  }

  function exitIfDone(): void {
    if (!orphaned || images.size > 0) return;
    stopListening();
    process.exit(0);
  }

  function served(id: number): Served {
    const found = images.get(id);
    if (!found) throw new LazuliError("NOT_FOUND", "the image is closed");
    return found;
  }

  const handlers: Handlers = {
    ping: () => null,
    async listen({ path }) {
      const { offerMounts } = await import("./handover.js");
      stopListening = offerMounts(path, () => {
        channel.poll();
        return orphaned ? [...images.values()] : undefined;
      });
      return null;
    },
    suspect: ({ ids }) => opener.suspect(ids) ?? null,
    async open({ id, spec }) {
      const opening = opener.open(id, spec, early);
      early = undefined;
      return (await add(id, spec, opening).image()).pinned;
    },
    reopen: ({ id, spec }) => add(id, spec) && null,
    attach: ({ id, driver }, [fuse, journal]) => served(id).attach(driver, { fuse, journal }) ?? null,
    layout: ({ id }) => served(id).layout(),
    mounted: ({ id, mount }) => served(id).mounted(mount) ?? null,
    config: async ({ id }) => (await (await served(id).image()).config()) ?? null,
    stats: async ({ id }) => (await served(id).image()).stats(),
    setAccess: ({ id, access }) => served(id).setAccess(access),
    async release({ id }) {
      await images.get(id)?.release();
      return null;
    },
  };

  async function answer({ call, op, args }: Request, fds: number[]): Promise<void> {
    try {
      channel.send({ answer: call, value: await handlers[op](args as never, fds) });
    } catch (thrown) {
      const { code, message, remedy } =
        thrown instanceof LazuliError ? thrown : new LazuliError("HOST", describeError(thrown));
      channel.send({ answer: call, error: { code, message, remedy } });
    }
  }

  const channel: Channel<Request, Notice> = new Channel<Request, Notice>(SERVER_FD, {
    message: answer,
    closed() {
      orphaned = true;
      for (const image of images.values()) image.orphan();
      exitIfDone();
    },
  });
  process.on("uncaughtException", (error) => {
    log("error", "the server failed", { cause: describeError(error), stack: error?.stack ?? "" });
    process.exit(1);
  });
  answer(first, []);
  return log;
}
