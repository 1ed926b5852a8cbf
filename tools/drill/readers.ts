// The drill's readers: a process for each kind, with a thread for each reader.
import { type ChildProcess, fork } from "node:child_process";
import { once } from "node:events";
import type { Random } from "../testbed/random.js";
import type { Kind, Order, Tally } from "./reader-process.js";

const KINDS: Kind[] = ["read", "mmap", "readdir"];

export class Readers {
  readonly #processes: { child: ChildProcess; died: Promise<never> }[];

  constructor(count: number, source: string, random: Random) {
    this.#processes = KINDS.slice(0, count).map((kind, i) => {
      const share = String(Math.ceil((count - i) / KINDS.length));
      const child = fork(new URL("reader-process.js", import.meta.url), [kind, share, `${random(2 ** 30)}`, source], {
        env: { ...process.env, UV_THREADPOOL_SIZE: share },
        execArgv: [],
      });
      const died = once(child, "exit").then(([status, signal]) => {
        throw new Error(`the ${kind} readers ended with ${signal ?? status}`);
      });
      died.catch(() => {});
      return { child, died };
    });
  }

  /** Rejects if a process has died, as one does of a mapped page that cannot be read. */
  tell(order: Order): Promise<Tally[]> {
    const ask = ({ child, died }: { child: ChildProcess; died: Promise<never> }) => {
      child.send(order, () => {});
      return Promise.race([died, once(child, "message").then(([tally]) => tally as Tally)]);
    };
    return Promise.all(this.#processes.map(ask));
  }

  close(): void {
    for (const { child } of this.#processes) child.kill("SIGKILL");
  }
}
