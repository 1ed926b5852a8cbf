// What plain, tunnelled and TLS connections have in common.
import type { Socket } from "node:net";
import { LazuliError } from "../../errors.js";
import { socketFailure, Transient } from "./failure.js";

const CONNECT_TIMEOUT_MS = 5000;

/** Whom to trust over TLS, and what to show them. */
export interface Trust {
  insecure: boolean;
  caFiles: string[];
  clientCertificates: { cert: string; key: string }[];
}

/** Opens a connection. It hands each socket to `track` as it makes it, before it is ready. */
export type Connect = (track: (socket: Socket) => void) => Promise<Socket>;

export function isLoopback(hostname: string): boolean {
  return hostname === "localhost" || hostname === "[::1]" || /^127(\.\d+){3}$/.test(hostname);
}

export const hostOf = (url: URL) => url.hostname.replace(/^\[|\]$/g, "");
export const portOf = (url: URL) => Number(url.port) || (url.protocol === "https:" ? 443 : 80);

/** Resolves when `socket` emits `event`. */
export function whenReady<S extends Socket>(socket: S, event: string, host: string): Promise<S> {
  return new Promise((resolve, reject) => {
    const timer = setTimeout(() => socket.destroy(new Transient(`${host} did not answer`)), CONNECT_TIMEOUT_MS).unref();
    // The listener stays, so that an error on a socket that nobody has taken yet is not thrown.
    socket.on("error", (error) => reject(socketFailure(host, error)));
    socket.once("close", () => {
      clearTimeout(timer);
      reject(new Transient(`${host} dropped the connection`));
    });
    socket.once(event, () => {
      clearTimeout(timer);
      resolve(socket);
    });
  });
}

/** Reads a proxy's address. The message leaves it out, since it may hold a password. */
export function parseProxy(text: string, what: string): URL {
  const address = text.includes("://") ? text.trim() : `http://${text.trim()}`;
  if (!/^https?:/i.test(address) || !URL.canParse(address)) {
    throw new LazuliError("USAGE", `${what} is not an http:// or https:// address`);
  }
  return new URL(address);
}

/** The header that logs in to a proxy whose URL holds a user. */
export function proxyHeaders({ username, password }: URL): Record<string, string> {
  if (!username) return {};
  const { unescape: decode } = process.getBuiltinModule("querystring");
  return { "proxy-authorization": basicAuthorization(decode(username), decode(password)) };
}

export function basicAuthorization(username: string, password: string): string {
  return `Basic ${Buffer.from(`${username}:${password}`).toString("base64")}`;
}
