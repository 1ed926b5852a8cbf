import type { Socket } from "node:net";
import { getProxyForUrl } from "proxy-from-env";
import { LazuliError } from "../../errors.js";
import { Transient } from "./failure.js";
import { parseProxy, portOf, proxyHeaders, whenReady } from "./socket.js";

const http = process.getBuiltinModule("http");

/** The proxy that `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY` give for `url`. */
export function proxyFromEnvironment(url: URL): URL | undefined {
  const address = getProxyForUrl(url.href);
  if (!address) return undefined;
  // The library gives a bare `host:port` the scheme of `url`; Go and curl take it as plain HTTP.
  const bare = address.slice(url.protocol.length + 2);
  const wasBare = Object.entries(process.env).some(([name, value]) => /_proxy$/i.test(name) && value === bare);
  return parseProxy(wasBare ? bare : address, "the proxy in the environment");
}

/** Asks the proxy at the other end of `socket` for a tunnel to `url`. */
export async function tunnel(socket: Socket, proxy: URL, url: URL): Promise<Socket> {
  const path = `${url.hostname}:${portOf(url)}`;
  const headers = { host: path, ...proxyHeaders(proxy) };
  const request = http.request({ method: "CONNECT", path, headers, createConnection: () => socket });
  request.on("error", (error) => socket.destroy(error));
  request.on("connect", ({ statusCode }) => {
    const message = `the proxy ${proxy.host} answered ${statusCode} when asked for ${path}`;
    const remedy = "Check HTTPS_PROXY and NO_PROXY.";
    if (statusCode === 200) socket.emit("tunnel");
    else if (statusCode === 403 || statusCode === 407) socket.destroy(new LazuliError("DENIED", message, { remedy }));
    else socket.destroy(new Transient(message, { remedy }));
  });
  request.end();
  return whenReady(socket, "tunnel", proxy.host);
}
