// The process behind `startLink`.
//
// The whole round trip is charged on the way to the server, and the bandwidth on the way back. A client cannot tell
// that from a symmetric delay, and no bulk data waits on timers. A client's close is delayed like its data, so an
// abandoned download wastes one round trip of bandwidth, as on a real link.
import { type AddressInfo, connect, createServer, type Socket } from "node:net";
import { setPriority } from "node:os";
import type { Request, Traffic } from "./link.js";

const [serverPort, megabits, roundTripMs] = process.argv.slice(2).map(Number);
const bytesPerMs = megabits * 125;
/** How much is read from the server ahead of the link: enough to ride out a late timer. */
const QUEUE_BYTES = Math.min(Math.max(1 << 17, 16 * bytesPerMs), 1 << 22);
/** Timers tick each millisecond, so sending half of one early makes the mean error zero. */
const EARLY_MS = 0.5;

/** A connection's bytes on their way to the client. */
interface Flow {
  client: Socket;
  server: Socket;
  queue: Buffer[];
  queued: number;
  serverClosed: boolean;
  request?: Request;
}

let traffic: Traffic = { bytes: 0, connections: 0, requests: [] };
/** The flows that have bytes to send and a client that takes them. */
const sending = new Set<Flow>();
/** When the link has finished with all that was sent so far. */
let freeAt = 0;
let timer: NodeJS.Timeout | undefined;

function send(flow: Flow, bytes: number): void {
  const { client, queue } = flow;
  client.cork();
  for (let left = bytes; left > 0; ) {
    const piece = queue[0].subarray(0, left);
    if (piece.length === queue[0].length) queue.shift();
    else queue[0] = queue[0].subarray(left);
    if (client.writable) client.write(piece);
    left -= piece.length;
  }
  client.uncork();
  flow.queued -= bytes;
  traffic.bytes += bytes;
  if (flow.request) {
    flow.request.bytes += bytes;
    flow.request.answeredAt = Date.now();
  }
  freeAt += bytes / bytesPerMs;
  if (flow.queued < QUEUE_BYTES) flow.server.resume();
  if (flow.queued === 0 || client.writableNeedDrain) sending.delete(flow);
  if (flow.queued === 0 && flow.serverClosed) client.end();
}

/** Shares out the time since the last call equally. What a short queue leaves of its share goes to the longer ones. */
function transmit(): void {
  const until = performance.now() + EARLY_MS;
  const flows = [...sending].sort((a, b) => a.queued - b.queued);
  for (const [index, flow] of flows.entries()) {
    const share = Math.floor(((until - freeAt) * bytesPerMs) / (flows.length - index));
    if (share > 0) send(flow, Math.min(share, flow.queued));
  }
  clearTimeout(timer);
  if (sending.size > 0) timer = setTimeout(transmit, 1);
}

function offer(flow: Flow): void {
  if (flow.queued === 0 || flow.client.writableNeedDrain) return;
  const idle = sending.size === 0;
  sending.add(flow);
  if (!idle) return;
  freeAt = Math.max(freeAt, performance.now());
  transmit();
}

function noteRequest(flow: Flow, bytes: Buffer): void {
  const head = bytes.toString("latin1", 0, 2048);
  const line = /^([A-Z]+ \S+) HTTP\/1\.[01]\r\n/.exec(head)?.[1];
  if (!line) return;
  const now = Date.now();
  flow.request = { line, range: /^range: *bytes=(.*)/im.exec(head)?.[1], sentAt: now, answeredAt: now, bytes: 0 };
  traffic.requests.push(flow.request);
}

function accept(client: Socket): void {
  const server = connect({ port: serverPort, host: "127.0.0.1", noDelay: true });
  const flow: Flow = { client, server, queue: [], queued: 0, serverClosed: false };
  const establishedAt = performance.now() + roundTripMs;
  const inFlight: (() => void)[] = [];
  const reachServer = (action: () => void) => {
    inFlight.push(action);
    // Timers of different lengths may fire out of order, so each takes the oldest action.
    setTimeout(() => inFlight.shift()?.(), Math.max(0, establishedAt - performance.now()) + roundTripMs);
  };
  traffic.connections++;

  client.on("data", (bytes) => {
    noteRequest(flow, bytes);
    reachServer(() => server.write(bytes));
  });
  client.on("drain", () => offer(flow));
  client.on("close", () =>
    reachServer(() => {
      server.destroy();
      flow.queued = 0;
      sending.delete(flow);
    }),
  );
  server.on("data", (bytes) => {
    flow.queue.push(bytes);
    flow.queued += bytes.length;
    if (flow.queued >= QUEUE_BYTES) server.pause();
    offer(flow);
  });
  server.on("close", () => {
    flow.serverClosed = true;
    if (flow.queued === 0) client.end();
  });
  // Every error is followed by "close".
  for (const socket of [client, server]) socket.on("error", () => {});
}

try {
  // A real link does not slow down when the client is busy.
  setPriority(-15);
} catch {
  // Only root may.
}
const listener = createServer({ noDelay: true }, accept).listen(0, "127.0.0.1", () => {
  process.send?.((listener.address() as AddressInfo).port);
});
process.on("message", () => {
  process.send?.(traffic);
  traffic = { bytes: 0, connections: 0, requests: [] };
});
process.on("disconnect", () => process.exit());
