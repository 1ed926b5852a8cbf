// The work that a conversion hands to other threads. Each job takes and returns a plain object.
import { encodeBatch } from "./encode.js";
import { sparseWindow } from "./zran-window.js";

export const JOBS = { encodeBatch, sparseWindow };

export type JobName = keyof typeof JOBS;
export type JobInput<Name extends JobName> = Parameters<(typeof JOBS)[Name]>[0];
export type JobResult<Name extends JobName> = ReturnType<(typeof JOBS)[Name]>;

/** The fields that are bare `ArrayBuffer`s. They move to the other thread, with no copy. */
export function movedFields(message: object): ArrayBuffer[] {
  return Object.values(message).filter((value) => value instanceof ArrayBuffer);
}
