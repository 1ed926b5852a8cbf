// The entry of the serving process. The first image's first request goes out before anything else is loaded.
import { serveImage } from "../image/open.js";
import type { Log } from "../log.js";
import { readFrameSync } from "./frames.js";
import { type Request, SERVER_FD } from "./messages.js";

// For credential helpers, and for the widest search for an authority: see spawn.ts.
if (process.env.LAZULI_DEFERRED_CA_CERTS) process.env.NODE_EXTRA_CA_CERTS = process.env.LAZULI_DEFERRED_CA_CERTS;

const first = readFrameSync(SERVER_FD) as Request | undefined;
if (first) {
  const backlog: Parameters<Log>[] = [];
  let sink: Log = (...event) => void backlog.push(event);
  const log: Log = (...event) => sink(...event);
  const early = first.op === "open" ? serveImage(first.args.spec, log) : undefined;
  // Its failure is reported as the answer to `first`.
  early?.catch(() => {});

  setImmediate(async () => {
    const { serve } = await import("./serving.js");
    sink = serve(first, early);
    for (const event of backlog.splice(0)) sink(...event);
  });
}
