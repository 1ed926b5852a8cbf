// How a message lies on a socket. This loads no native code, so a new server can read its first message at once.
import { readSync } from "node:fs";
import { struct, u32 } from "../native/struct.js";

/** `length` bytes of JSON follow. The `fds` descriptors travel with the first byte. */
export const FrameHeader = struct({ length: u32, fds: u32 });

export function encodeFrame(message: unknown, fds: number): Buffer {
  const json = Buffer.from(JSON.stringify(message));
  return Buffer.concat([FrameHeader.encode({ length: json.length, fds }), json]);
}

/** Waits for one message without descriptors on a blocking socket. Returns nothing if the socket ends first. */
export function readFrameSync(fd: number): unknown {
  const take = (length: number) => {
    const bytes = Buffer.allocUnsafe(length);
    for (let at = 0, count = 0; at < length; at += count) {
      count = readSync(fd, bytes, at, length - at, null);
      if (count === 0) return undefined;
    }
    return bytes;
  };
  const header = take(FrameHeader.size);
  const json = header && take(FrameHeader.read(header).length);
  return json && JSON.parse(json.toString());
}
