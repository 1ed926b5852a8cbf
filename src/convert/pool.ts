// Worker threads that all conversions of this process share. They start when there is work, and end when idle.
import { availableParallelism } from "node:os";
import { Worker } from "node:worker_threads";
import { LazuliError } from "../errors.js";
import { builtFile } from "../package.js";
import { type JobInput, type JobName, type JobResult, movedFields } from "./jobs.js";

/** Past this, inflating is the limit, and more threads would only cost memory. */
export const WORKERS = Math.min(availableParallelism(), 8);
const IDLE_MS = 2000;

interface Thread {
  worker: Worker;
  waiting: { resolve(result: never): void; reject(error: unknown): void }[];
}

const threads = new Set<Thread>();

function startThread(): Thread {
  const worker = new Worker(builtFile("convert/worker.js"), {
    execArgv: [],
    resourceLimits: { maxYoungGenerationSizeMb: 2 },
  });
  const thread: Thread = { worker, waiting: [] };
  const retire = () => thread.waiting.length === 0 && threads.delete(thread) && worker.terminate();
  const idle = setTimeout(retire, IDLE_MS).unref();
  worker.on("message", ({ result, failure }) => {
    const job = thread.waiting.shift();
    if (failure) job?.reject(new LazuliError(failure.code, failure.message, failure));
    else job?.resolve(result as never);
    if (thread.waiting.length > 0) return;
    worker.unref();
    idle.refresh();
  });
  worker.on("error", (error) => {
    threads.delete(thread);
    for (const job of thread.waiting.splice(0)) job.reject(error);
  });
  threads.add(thread);
  return thread;
}

function leastBusy(): Thread {
  const [best] = [...threads].sort((a, b) => a.waiting.length - b.waiting.length);
  return best && (best.waiting.length === 0 || threads.size === WORKERS) ? best : startThread();
}

/** Runs a job on a worker. The promise may be left unawaited while other work goes on. */
export function runJob<Name extends JobName>(name: Name, input: JobInput<Name>): Promise<JobResult<Name>> {
  const { worker, waiting } = leastBusy();
  const result = new Promise<JobResult<Name>>((resolve, reject) => waiting.push({ resolve, reject }));
  result.catch(() => {});
  worker.ref();
  worker.postMessage({ name, input }, movedFields(input));
  return result;
}
