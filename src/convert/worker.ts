// A worker thread of the pool. It answers jobs in the order in which they came.
import { parentPort } from "node:worker_threads";
import { LazuliError } from "../errors.js";
import { JOBS, type JobName, movedFields } from "./jobs.js";

parentPort?.on("message", ({ name, input }: { name: JobName; input: never }) => {
  try {
    const result = JOBS[name](input);
    parentPort?.postMessage({ result }, movedFields(result));
  } catch (error) {
    if (!(error instanceof LazuliError)) throw error;
    parentPort?.postMessage({ failure: { code: error.code, message: error.message, remedy: error.remedy } });
  }
});
