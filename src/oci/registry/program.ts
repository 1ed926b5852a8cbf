import { execFile } from "node:child_process";

const TIMEOUT_MS = 60_000;

interface Answer {
  reply?: unknown;
  /** Why there is no reply. It never quotes output that may hold a secret. */
  problem?: string;
  missing?: boolean;
}

/** Runs a program that hands out credentials: `input` on its stdin, JSON on its stdout. */
export function askProgram(program: string, args: string[], input: string, env = process.env): Promise<Answer> {
  return new Promise((resolve) => {
    const child = execFile(program, args, { env, timeout: TIMEOUT_MS, killSignal: "SIGKILL" }, (error, out, err) => {
      if (error?.code === "ENOENT") return resolve({ problem: "it is not installed", missing: true });
      if (error?.killed) return resolve({ problem: `it did not answer in ${TIMEOUT_MS / 1000} s` });
      if (error) {
        // Docker's helpers print their errors on stdout.
        const said = `${out.includes("{") ? "" : out}\n${err}`.trim().split("\n")[0].slice(0, 200);
        return resolve({ problem: said || `it failed (${error.code ?? error.signal})` });
      }
      try {
        resolve({ reply: JSON.parse(out) });
      } catch {
        resolve({ problem: "its answer is not JSON" });
      }
    });
    // It may exit without reading.
    child.stdin?.on("error", () => {}).end(input);
  });
}
