// A process of readers of one kind. Arguments: the kind, the count of readers, a seed, and the source folder.
import { setTimeout as sleep } from "node:timers/promises";
import { seeded } from "../testbed/random.js";
import { COMPARISONS, WrongBytes } from "./compare.js";

export type Kind = keyof typeof COMPARISONS;
/** Start on a mount; answer once every reader has finished a comparison; or end them all, and then answer. */
export type Order = { mount: string } | "settle" | "stop";

/** What happened since the last answer. */
export interface Tally {
  comparisons: number;
  bytes: number;
  wrong: string[];
  failed: string[];
}

/** Readers rest in between, so that the machine's time goes to the server. */
const MOST_REST_MS = { read: 100, mmap: 100, readdir: 250 };

const [kind, count, seed, source] = process.argv.slice(2) as [Kind, string, string, string];
const newTally = (): Tally => ({ comparisons: 0, bytes: 0, wrong: [], failed: [] });
const readers = Array.from({ length: Number(count) }, (_, i) => ({ random: seeded(Number(seed) + i), finished() {} }));
let tally = newTally();
let running: Promise<unknown> | undefined;
let stopping = false;

async function keepReading(reader: (typeof readers)[number], mount: string): Promise<void> {
  while (!stopping) {
    try {
      const bytes = await COMPARISONS[kind]({ source, mount }, reader.random);
      tally.bytes += bytes;
    } catch (error) {
      tally[error instanceof WrongBytes ? "wrong" : "failed"].push(`${kind}: ${(error as Error).message}`);
    }
    tally.comparisons++;
    reader.finished();
    await sleep(reader.random(MOST_REST_MS[kind]));
  }
}

process.on("message", async (order: Order) => {
  stopping = order === "stop";
  if (order === "stop") await running;
  else if (order === "settle") {
    await Promise.all(readers.map((reader) => new Promise<void>((resolve) => (reader.finished = resolve))));
  } else running = Promise.all(readers.map((reader) => keepReading(reader, order.mount)));
  process.send?.(tally);
  tally = newTally();
});
process.on("disconnect", () => process.kill(process.pid, "SIGKILL"));
