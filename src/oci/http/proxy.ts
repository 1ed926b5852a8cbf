import type { Socket } from "node:net";
import { getProxyForUrl } from "proxy-from-env";
import { LazuliError } from "../../errors.js";
import { Transient } from "./failure.js";
import { hostOf, parseProxy, portOf, proxyHeaders, whenReady } from "./socket.js";

const http = process.getBuiltinModule("http");
const net = process.getBuiltinModule("net");

/** What Go and curl read in `NO_PROXY`, and the library does not: address ranges, and the hosts below a bare domain. */
function isExempt(url: URL, entry: string): boolean {
  const host = hostOf(url);
  const family = net.isIP(host);
  if (!family) return [host, `${host}:${portOf(url)}`].some((name) => name.endsWith(`.${entry}`));
  const width = family === 4 ? 32 : 128;
  const [, address = "", bits = width] = /^([^/]+)(?:\/(\d+))?$/.exec(entry) ?? [];
  if (net.isIP(address) !== family || Number(bits) > width) return false;
  const type = family === 4 ? "ipv4" : "ipv6";
  const range = new net.BlockList();
  range.addSubnet(address, Number(bits), type);
  return range.check(host, type);
}

/** The proxy that `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY` give for `url`. */
export function proxyFromEnvironment(url: URL): URL | undefined {
  const address = getProxyForUrl(url.href);
  const exempt = (process.env.no_proxy || process.env.NO_PROXY || "").toLowerCase().match(/[^,\s]+/g);
  if (!address || exempt?.some((entry) => isExempt(url, entry))) return undefined;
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
