// Time and memory.
import { readdir, readFile } from "node:fs/promises";
import { setTimeout as sleep } from "node:timers/promises";

/** Rare enough to cost under 1% of a core. Servers grow as they work, and the last sample is taken at the end. */
const SAMPLE_MS = 200;

export async function timed(job: () => Promise<unknown>): Promise<number> {
  const began = performance.now();
  await job();
  return (performance.now() - began) / 1000;
}

/** A process may end at any moment, which empties its files. */
const readProc = (path: string) => readFile(`/proc/${path}`, "utf8").catch(() => "");

/** `pid` and its descendants. */
export async function processTree(pid: number): Promise<number[]> {
  const threads = await readdir(`/proc/${pid}/task`).catch(() => []);
  const lists = await Promise.all(threads.map((thread) => readProc(`${pid}/task/${thread}/children`)));
  const children = lists.join(" ").match(/\d+/g) ?? [];
  return [pid, ...(await Promise.all(children.map(Number).map(processTree))).flat()];
}

async function pssMegabytes(root: number | undefined): Promise<number> {
  let kibibytes = 0;
  for (const pid of root ? await processTree(root) : []) {
    kibibytes += Number(/^Pss: +(\d+)/m.exec(await readProc(`${pid}/smaps_rollup`))?.[1] ?? 0);
  }
  return (kibibytes * 1024) / 1e6;
}

/** Times `job`, and finds the peak of the proportional set size of the process `pid()` with its descendants. */
export async function measured(pid: () => number | undefined, job: () => Promise<unknown>) {
  let memory = 0;
  const done = new AbortController();
  const sampling = (async () => {
    while (!done.signal.aborted) {
      await sleep(SAMPLE_MS, undefined, { signal: done.signal }).catch(() => {});
      memory = Math.max(memory, await pssMegabytes(pid()));
    }
  })();
  const seconds = await timed(job).finally(() => done.abort());
  await sampling;
  return { seconds, memory };
}
