// Opening one connection: plain, through a proxy's tunnel, or over TLS.
import { type Connect, hostOf, portOf, type Trust, whenReady } from "./socket.js";
import { overTls } from "./tls.js";

// An `import` of a built-in module runs all its lazy getters, and one of node:http's loads undici.
const net = process.getBuiltinModule("net");

export interface Route {
  /** Only its origin counts. */
  url: URL;
  trust: Trust;
  proxy?: URL | undefined;
  /** A Unix socket that stands for the host. */
  socketPath?: string | undefined;
}

export function connector({ url, trust, proxy, socketPath }: Route): Connect {
  const secure = url.protocol === "https:";
  let plain: Connect = (track) => {
    const socket = net.connect(socketPath ? { path: socketPath } : { host: hostOf(url), port: portOf(url) });
    track(socket.setNoDelay());
    return whenReady(socket, "connect", socketPath ?? url.host);
  };
  if (proxy) {
    const toProxy = connector({ url: proxy, trust });
    plain = secure ? async (track) => (await import("./proxy.js")).tunnel(await toProxy(track), proxy, url) : toProxy;
  }
  return secure ? overTls(url, trust, plain) : plain;
}
