// A timed start from an empty cache, which several suites are made of.
import { formatSize } from "#src/units.js";
import type { Link, Request } from "../testbed/link.js";
import { IMAGES, type LinkName } from "./catalog.js";
import type { Launch, Launcher } from "./launch.js";
import { measured } from "./measure.js";
import type { Bench, Contender } from "./types.js";
import { preload, prepared, type Variant } from "./variants.js";

export const START_METRICS = {
  seconds: "Seconds to the command's exit",
  megabytes: "MB downloaded",
  requests: "Requests",
  memory: "Peak memory (PSS), MB",
};

export interface Starter {
  id: string;
  label: string;
  variant: Variant;
  launcher: Launcher;
  defaultOn?: LinkName[];
  /** Default: the image's own. */
  command?(image: string): string[];
}

function printTrace(began: number, requests: Request[]): void {
  for (const { sentAt, answeredAt, bytes, line, range = "" } of requests) {
    const columns = [sentAt - began, answeredAt - began, formatSize(bytes)].map((text) => String(text).padStart(9));
    console.error(`${columns.join("")}  ${line.replace(/(?<=sha256:\w{12})\w+/, "")} ${range}`);
  }
}

/** Times one start of `name`, and closes `launch`. */
export async function timeStart(bench: Bench, launch: Launch, link: Link, name: string, command: string[]) {
  try {
    await link.takeTraffic();
    const began = Date.now();
    const { seconds, memory } = await measured(launch.pid, () => launch.run(`${link.host}/${name}`, command));
    const { bytes, requests } = await link.takeTraffic();
    if (bench.trace) printTrace(began, requests);
    return { figures: { seconds, megabytes: bytes / 1e6, requests: requests.length, memory }, requests };
  } finally {
    await launch.close();
  }
}

export function starting({ variant, launcher, command, ...names }: Starter): Contender {
  return {
    ...names,
    async prepare(bench, image) {
      const name = await prepared(bench, image, variant);
      const argv = command?.(image) ?? IMAGES[image].command;
      return async (dir, link) => {
        await preload(bench, image, variant);
        return (await timeStart(bench, await launcher(bench, dir), link, name, argv)).figures;
      };
    },
  };
}
