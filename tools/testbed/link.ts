// A slowed network link in front of a loopback port. It runs in its own process: see link-proxy.ts.
import { fork } from "node:child_process";
import { once } from "node:events";

export interface LinkShape {
  megabits: number;
  roundTripMs: number;
}

export interface Request {
  /** "GET /v2/..." */
  line: string;
  range: string | undefined;
  /** When the client sent it, and when it got the last byte of the answer, as `Date.now()`. */
  sentAt: number;
  answeredAt: number;
  bytes: number;
}

export interface Traffic {
  /** Sent towards clients, HTTP headers included. */
  bytes: number;
  connections: number;
  requests: Request[];
}

export interface Link {
  /** "127.0.0.1:PORT", to use in place of the server's own address. */
  host: string;
  port: number;
  /** What has passed since the last call. */
  takeTraffic(): Promise<Traffic>;
  stop(): Promise<void>;
}

export async function startLink(serverPort: number, { megabits, roundTripMs }: LinkShape): Promise<Link> {
  const args = [serverPort, megabits, roundTripMs].map(String);
  const proxy = fork(new URL("link-proxy.js", import.meta.url), args, { execArgv: [] });
  const exited = once(proxy, "exit");
  const died = exited.then(() => Promise.reject(new Error("the link's proxy has ended")));
  const reply = async () => (await Promise.race([once(proxy, "message"), died]))[0];
  const port: number = await reply();
  return {
    host: `127.0.0.1:${port}`,
    port,
    takeTraffic() {
      proxy.send("take");
      return reply();
    },
    async stop() {
      proxy.kill();
      await exited;
    },
  };
}
