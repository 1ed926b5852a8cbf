// nydusd's administration API: HTTP on a Unix socket that only its owner can reach.
import { createServer, type IncomingMessage } from "node:http";
import { describeError, type ErrorCode, LazuliError } from "../../errors.js";
import type { ImageStats } from "../../image/types.js";
import { LOG_LEVELS } from "../../log.js";
import { claimSocket } from "../../mount/socket-file.js";
import { decodeAuth } from "./backend.js";
import { readConfig } from "./config.js";
import type { Daemon } from "./daemon.js";
import { type Mount, mountPath } from "./mounts.js";
import { backendMetrics, cacheMetrics, daemonReport, fileSystemMetrics, mountReport } from "./reports.js";
import { jsonSection, type Section } from "./section.js";

const MAX_BODY_BYTES = 4 << 20;
const STATUSES: Partial<Record<ErrorCode, number>> = {
  USAGE: 400,
  BUSY: 400,
  NOT_FOUND: 404,
  UNSUPPORTED: 501,
  UNAVAILABLE: 503,
};

interface Call {
  daemon: Daemon;
  query: URLSearchParams;
  body(): Section;
}

/** Each returns its JSON, or nothing for 204. */
const ROUTES: Record<string, (call: Call) => unknown> = {
  "GET /api/v1/daemon": ({ daemon }) => daemonReport(daemon),
  "PUT /api/v1/daemon": setLogLevel,
  "GET /api/v1/daemon/backend": (call) => mountReport(call.daemon.mounts.get(mountpoint(call))),
  "PUT /api/v1/daemon/start": ({ daemon }) => daemon.resume(),
  "PUT /api/v1/daemon/exit": ({ daemon }) => daemon.exit(),
  "PUT /api/v1/daemon/fuse/sendfd": ({ daemon }) => daemon.sendState(),
  "PUT /api/v1/daemon/fuse/takeover": ({ daemon }) => daemon.takeOver(),
  "POST /api/v1/mount": (call) => mount(call, mountpoint(call), false),
  "PUT /api/v1/mount": (call) => mount(call, call.daemon.mounts.get(mountpoint(call)).path, true),
  "DELETE /api/v1/mount": (call) => call.daemon.mounts.unmount(mountpoint(call)),
  "GET /api/v1/config": (call) => mountReport(chosen(call)).config,
  "PUT /api/v1/config": setCredentials,
  "GET /api/v1/metrics": metrics(fileSystemMetrics),
  "GET /api/v1/metrics/blobcache": metrics(cacheMetrics),
  "GET /api/v1/metrics/backend": metrics(backendMetrics),
};

function mountpoint({ query }: Call): string {
  const text = query.get("mountpoint");
  if (!text) throw new LazuliError("USAGE", "the query needs mountpoint=/PATH");
  return mountPath(text);
}

function chosen({ daemon, query }: Call): Mount {
  return daemon.mounts.get(query.get("id") || undefined);
}

function metrics(report: (mount: Mount, stats: ImageStats) => object) {
  return async (call: Call) => report(chosen(call), await chosen(call).share.stats());
}

async function mount({ daemon, body }: Call, path: string, replace: boolean): Promise<void> {
  const order = body();
  order.choice("fs_type", ["rafs"]);
  const spec = await readConfig(order.required("config"), "config", order.required("source"), daemon.log);
  await daemon.mounts.mount(path, { ...spec, prefetchPaths: order.texts("prefetch_files") }, { replace });
}

function setLogLevel({ daemon, body }: Call): void {
  const settings = body();
  const level = settings.choice("log_level", ["trace", ...LOG_LEVELS]);
  if (!level) throw settings.error("log_level", "is missing");
  daemon.options.onLogLevel?.(level === "trace" ? "debug" : level);
}

async function setCredentials(call: Call): Promise<void> {
  const settings = call.body();
  const auth = settings.text("registry_auth");
  for (const key of settings.unread) throw settings.error(key, "is not supported");
  const target = chosen(call);
  const { backend } = target.spec.origin;
  if (!auth) return;
  if (backend.type !== "registry") throw new LazuliError("USAGE", `${target.path} is not read from a registry`);
  await call.daemon.mounts.setAccess(target, { ...backend.access, credentials: decodeAuth(auth, "registry_auth") });
}

async function readBody(request: IncomingMessage): Promise<string> {
  const chunks: Buffer[] = [];
  let size = 0;
  for await (const chunk of request) {
    size += chunk.length;
    if (size <= MAX_BODY_BYTES) chunks.push(chunk);
  }
  if (size > MAX_BODY_BYTES) throw new LazuliError("USAGE", `the request is over ${MAX_BODY_BYTES} bytes`);
  return Buffer.concat(chunks).toString();
}

async function respond(daemon: Daemon, request: IncomingMessage): Promise<[status: number, json: unknown]> {
  try {
    const { pathname, searchParams: query } = new URL(request.url ?? "", "http://daemon");
    const name = `${request.method} ${pathname}`;
    const text = await readBody(request);
    if (!Object.hasOwn(ROUTES, name)) throw new LazuliError("UNSUPPORTED", `${name} is not supported`);
    // Some clients order a mount as soon as the socket appears.
    if (name !== "GET /api/v1/daemon") await daemon.settled();
    const result = await ROUTES[name]({ daemon, query, body: () => jsonSection(text, "the request") });
    return [result === undefined ? 204 : 200, result];
  } catch (error) {
    const status = (error instanceof LazuliError && STATUSES[error.code]) || 500;
    const message = describeError(error);
    daemon.log(request.method === "GET" ? "debug" : "warn", "an API call failed", { status, cause: message });
    return [status, { code: "UNDEFINED", message }];
  }
}

export interface Api {
  /** Whether a daemon that died had left its socket there. */
  wasStale: boolean;
  /** Calls in progress are still answered. */
  close(): void;
}

export function serveApi(path: string, daemon: Daemon): Api {
  const socket = claimSocket(path);
  // nydus-snapshotter keeps a connection idle, and takes its end for the daemon's death.
  const timeouts = { keepAliveTimeout: 0, headersTimeout: 0, requestTimeout: 0 };
  let answering = 0;
  const dropConnections = () => answering === 0 && !server.listening && server.closeAllConnections();
  const server = createServer(timeouts, async (request, response) => {
    answering++;
    response.once("close", () => {
      answering--;
      dropConnections();
    });
    const [status, json] = await respond(daemon, request);
    response.statusCode = status;
    if (json !== undefined) response.setHeader("content-type", "application/json");
    response.end(JSON.stringify(json));
  });
  server.listen({ fd: socket.fd });
  return {
    wasStale: socket.wasStale,
    close() {
      socket.remove();
      server.close();
      dropConnections();
    },
  };
}
