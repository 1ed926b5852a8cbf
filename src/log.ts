import { printable } from "./errors.js";

export const LOG_LEVELS = ["debug", "info", "warn", "error"] as const;
export type LogLevel = (typeof LOG_LEVELS)[number];

/** Receives events that no caller waits for. `fields` never hold credentials or signed URLs. */
export type Log = (level: LogLevel, message: string, fields?: Record<string, string | number | boolean>) => void;

export const silent: Log = () => {};

/** A log that writes each event at `threshold` or above as one line of JSON. */
export function jsonLog(threshold: LogLevel, write: (line: string) => void): Log {
  return (level, message, fields) => {
    if (LOG_LEVELS.indexOf(level) < LOG_LEVELS.indexOf(threshold)) return;
    write(`${printable(JSON.stringify({ time: new Date().toISOString(), level, message, ...fields }))}\n`);
  };
}
