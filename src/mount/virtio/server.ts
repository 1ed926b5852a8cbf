// The vhost-user socket: each hypervisor that connects gets a device of its own.
import { closeSync } from "node:fs";
import { describeError, hasCode, LazuliError } from "../../errors.js";
import { type Log, silent } from "../../log.js";
import { accept, receive, send } from "../../native/sockets.js";
import { watch } from "../../native/syscalls.js";
import { claimSocket } from "../socket-file.js";
import type { FuseHandler } from "../types.js";
import { Device } from "./device.js";
import { FLAG, Header, MAX_PAYLOAD, MAX_REGIONS, Value } from "./messages.js";

const ACCEPT_RETRY_MS = 100;

export interface DeviceServer {
  /** Disconnects every VM and removes the socket. */
  close(): void;
}

/** Listens at `path`, for its owner only. `newHandler` is called for each VM. */
export function serveDevice(path: string, newHandler: () => FuseHandler, log: Log = silent): DeviceServer {
  const socket = claimSocket(path);
  const hangUps = new Set<() => void>();
  let closed = false;
  const listening = watch(socket.fd, () => {
    try {
      const fd = accept(socket.fd);
      if (fd === undefined) return;
      const hangUp = converse(fd, new Device(newHandler(), log), log, () => hangUps.delete(hangUp));
      hangUps.add(hangUp);
    } catch (error) {
      // Out of descriptors, most likely. The connection still waits, and would wake us at once.
      log("error", "a VM could not connect", { cause: describeError(error) });
      listening.want({});
      setTimeout(() => listening.want({ readable: true }), ACCEPT_RETRY_MS).unref();
    }
  });
  return {
    close() {
      if (closed) return;
      closed = true;
      listening.close();
      socket.remove();
      closeSync(socket.fd);
      for (const hangUp of hangUps) hangUp();
    },
  };
}

/** Passes messages to `device` until either side hangs up. Returns the function that does. */
function converse(fd: number, device: Device, log: Log, onEnd: () => void): () => void {
  const message = Buffer.alloc(Header.size + MAX_PAYLOAD);
  const fds: number[] = [];
  let filled = 0;

  function closeUnclaimed(): void {
    for (const unclaimed of fds.splice(0)) closeSync(unclaimed);
  }

  function hangUp(): void {
    readable.close();
    closeUnclaimed();
    device.close();
    closeSync(fd);
    onEnd();
    log("info", "a VM disconnected");
  }

  /** Never reads past the end of a message, so that descriptors stay with the message that they came with. */
  function readSome(): void {
    const expected = () => Header.size + (filled < Header.size ? 0 : Header.read(message).size);
    const part = receive(fd, message.subarray(filled, expected()));
    if (!part) return;
    fds.push(...part.fds);
    filled += part.length;
    if (expected() > message.length || fds.length > MAX_REGIONS) {
      throw new LazuliError("MALFORMED", "a vhost-user message is too long");
    }
    if (part.length === 0) hangUp();
    else if (filled === expected()) dispatch();
  }

  function dispatch(): void {
    const { request, flags } = Header.read(message);
    const result = device.receive(request, message.subarray(Header.size, filled), fds);
    closeUnclaimed();
    filled = 0;
    const payload = result ?? (flags & FLAG.NEED_REPLY ? Value.encode({ value: 0 }) : undefined);
    if (!payload) return;
    const header = Header.encode({ request, flags: FLAG.VERSION | FLAG.REPLY, size: payload.length });
    const reply = Buffer.concat([header, payload]);
    if (send(fd, reply) < reply.length) throw new LazuliError("MALFORMED", "the hypervisor does not read its replies");
  }

  const readable = watch(fd, () => {
    try {
      readSome();
    } catch (error) {
      if (!hasCode(error, "ECONNRESET", "EPIPE")) log("error", "a VM was cut off", { cause: describeError(error) });
      hangUp();
    }
  });
  log("info", "a VM connected");
  return hangUp;
}
