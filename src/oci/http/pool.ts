// The kept-alive connections to one origin, which all clients in the process share.
import type { Agent } from "node:http";
import type { Socket } from "node:net";
import { connector, type Route } from "./connect.js";
import type { Connect } from "./socket.js";

const http = process.getBuiltinModule("http");

export const MAX_REQUESTS = 64;
const IDLE_MS = 60_000;

const pools = new Map<string, Pool>();

export class Pool {
  readonly agent: Agent;
  readonly #key: string;
  readonly #connect: Connect;
  readonly #sockets = new Set<Socket>();
  /** Connections opened ahead of need, oldest first. */
  readonly #spares: Promise<Socket>[] = [];
  readonly #waited = new WeakSet<Socket>();
  readonly #queue: (() => void)[] = [];
  #connections = 0;
  #requests = 0;
  #users = 0;

  /** The pool for `route`, until `release`. */
  static acquire(route: Route): Pool {
    const key = JSON.stringify([route.url.origin, route.proxy, route.socketPath, route.trust]);
    const pool = pools.get(key) ?? new Pool(key, route);
    pools.set(key, pool);
    pool.#users++;
    return pool;
  }

  private constructor(key: string, route: Route) {
    this.#key = key;
    this.#connect = connector(route);
    this.agent = Object.assign(new http.Agent({ keepAlive: true, keepAliveMsecs: 15_000, timeout: IDLE_MS }), {
      createConnection: (_: unknown, done: (error: unknown, socket?: Socket) => void) => {
        this.#take().then((socket) => done(null, socket), done);
      },
    });
  }

  release(): void {
    if (--this.#users > 0) return;
    pools.delete(this.#key);
    for (const socket of this.#sockets) socket.destroy();
  }

  warmUp(count: number): void {
    while (this.#connections < Math.min(count, MAX_REQUESTS)) {
      const spare = this.#open();
      this.#spares.push(spare);
      const forget = () => {
        if (this.#spares.includes(spare)) this.#spares.splice(this.#spares.indexOf(spare), 1);
      };
      spare.then((socket) => {
        if (!this.#spares.includes(spare)) return;
        this.#waited.add(socket);
        socket.once("close", forget);
        socket.setTimeout(IDLE_MS, () => this.#spares.includes(spare) && socket.destroy());
      }, forget);
    }
  }

  /** Whether `socket` lay open before its first request, so that the server may have given up on it. */
  wasSpare(socket: Socket | null): boolean {
    return socket !== null && this.#waited.has(socket);
  }

  /** After a stall, the idle connections are suspect too: a gateway may have forgotten them all. */
  dropIdle(): void {
    for (const socket of Object.values(this.agent.freeSockets).flat()) socket?.destroy();
  }

  /** Counts a request in, until `leave`. Where too many are under way, gives a promise of its turn. */
  enter(): Promise<void> | undefined {
    return ++this.#requests > MAX_REQUESTS ? new Promise((resolve) => this.#queue.push(resolve)) : undefined;
  }

  leave(): void {
    this.#requests--;
    this.#queue.shift()?.();
  }

  async #take(): Promise<Socket> {
    const socket = await (this.#spares.shift() ?? this.#open());
    return socket.destroyed ? this.#take() : socket.ref();
  }

  async #open(): Promise<Socket> {
    this.#connections++;
    try {
      const socket = await this.#connect((part) => {
        // A request's own timer keeps the process alive while it waits for a connection.
        this.#sockets.add(part.unref().once("close", () => this.#sockets.delete(part)));
        if (this.#users === 0) part.destroy();
      });
      return socket.once("close", () => this.#connections--);
    } catch (error) {
      this.#connections--;
      throw error;
    }
  }
}
