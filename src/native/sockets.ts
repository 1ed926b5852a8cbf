// Unix stream sockets that carry descriptors, which `node:net` cannot. No call here waits for the peer.
import { closeSync, constants, openSync } from "node:fs";
import { basename, dirname } from "node:path";
import { koffi, once } from "./library.js";
import { i32, struct, u16, u64 } from "./struct.js";
import { checked, libc, O_CLOEXEC, O_NONBLOCK, systemError } from "./syscalls.js";

const AF_UNIX = 1;
const SOCK_STREAM = 1;
const SOL_SOCKET = 1;
const SCM_RIGHTS = 1;
const MSG_CTRUNC = 0x8;
const MSG_DONTWAIT = 0x40;
const MSG_NOSIGNAL = 0x4000;
const MSG_CMSG_CLOEXEC = 0x40000000;
const EAGAIN = 11;
const PATH_BYTES = 108;
/** The most descriptors that one message carries. */
const MAX_FDS = 16;

const socket = libc("int socket(int, int, int)");
const socketpair = libc("int socketpair(int, int, int, void *)");
const bind = libc("int bind(int, const void *, unsigned int)");
const listen = libc("int listen(int, int)");
const connect = libc("int connect(int, const void *, unsigned int)");
const accept4 = libc("int accept4(int, void *, void *, int)");
const fchmod = libc("int fchmod(int, unsigned int)");
const sendmsg = libc("intptr_t sendmsg(int, const void *, int)");
const recvmsg = libc("intptr_t recvmsg(int, void *, int)");

const MessageHeader = struct({ name: 16, iov: u64, iovCount: u64, control: u64, controlSize: u64, flags: i32, pad: 4 });
const IoVector = struct({ base: u64, length: u64 });
const ControlHeader = struct({ length: u64, level: i32, type: i32 });

const scratch = once(() => ({
  header: Buffer.allocUnsafeSlow(MessageHeader.size + IoVector.size),
  control: Buffer.allocUnsafeSlow(ControlHeader.size + 4 * MAX_FDS),
}));

const addressOf = (bytes: Buffer) => Number(koffi().address(bytes));

function messageHeader(bytes: Buffer, controlSize: number): Buffer {
  const { header, control } = scratch();
  const iov = addressOf(header) + MessageHeader.size;
  MessageHeader.write(header.fill(0), 0, { iov, iovCount: 1, control: addressOf(control), controlSize });
  IoVector.write(header, MessageHeader.size, { base: addressOf(bytes), length: bytes.length });
  return header;
}

/** A new socket, after `use` has tied it to the address of `path`. */
function socketAt(path: string, use: (fd: number, address: Buffer) => void): number {
  // An address is short: a long path is spelled through a descriptor of its folder.
  const folder = Buffer.byteLength(path) < PATH_BYTES ? undefined : openSync(dirname(path), constants.O_DIRECTORY);
  const name = folder === undefined ? path : `/proc/self/fd/${folder}/${basename(path)}`;
  const fd = checked("socket", socket()(AF_UNIX, SOCK_STREAM | O_CLOEXEC | O_NONBLOCK, 0));
  try {
    if (Buffer.byteLength(name) >= PATH_BYTES) throw systemError(`socket ${path}`, koffi().os.errno.ENAMETOOLONG);
    const address = Buffer.alloc(u16.size + PATH_BYTES);
    u16.write(address, 0, AF_UNIX);
    address.write(name, u16.size);
    use(fd, address);
    return fd;
  } catch (error) {
    closeSync(fd);
    throw error;
  } finally {
    if (folder !== undefined) closeSync(folder);
  }
}

/** Listens on a new socket file that only its owner can connect to. */
export function listenUnix(path: string): number {
  return socketAt(path, (fd, address) => {
    checked("fchmod", fchmod()(fd, 0o600));
    checked(`bind ${path}`, bind()(fd, address, address.length));
    checked("listen", listen()(fd, 16));
  });
}

export function connectUnix(path: string): number {
  return socketAt(path, (fd, address) => checked(`connect ${path}`, connect()(fd, address, address.length)));
}

/** The next connection, if one waits. */
export function accept(listener: number): number | undefined {
  const fd = accept4()(listener, null, null, O_CLOEXEC | O_NONBLOCK);
  return fd < 0 && koffi().errno() === EAGAIN ? undefined : checked("accept", fd);
}

export function socketPair(): [number, number] {
  const fds = new Int32Array(2);
  checked("socketpair", socketpair()(AF_UNIX, SOCK_STREAM | O_CLOEXEC, 0, fds));
  return [fds[0], fds[1]];
}

/** Sends what fits of `bytes`, and returns that count. Unless it is 0, copies of `fds` went with the first byte. */
export function send(fd: number, bytes: Buffer, fds: readonly number[] = []): number {
  const { control } = scratch();
  const length = ControlHeader.size + 4 * fds.length;
  ControlHeader.write(control, 0, { length, level: SOL_SOCKET, type: SCM_RIGHTS });
  for (const [i, passed] of fds.entries()) i32.write(control, ControlHeader.size + 4 * i, passed);
  const count = sendmsg()(fd, messageHeader(bytes, fds.length > 0 ? length : 0), MSG_DONTWAIT | MSG_NOSIGNAL);
  return count < 0 && koffi().errno() === EAGAIN ? 0 : checked("sendmsg", count);
}

/** Reads into `into`: nothing if no byte waits, and a `length` of 0 at the end. The caller owns `fds`. */
export function receive(fd: number, into: Buffer): { length: number; fds: number[] } | undefined {
  const { control } = scratch();
  const header = messageHeader(into, control.length);
  const length = recvmsg()(fd, header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (length < 0 && koffi().errno() === EAGAIN) return undefined;
  checked("recvmsg", length);
  const { controlSize, flags } = MessageHeader.read(header);
  const end = controlSize > 0 ? ControlHeader.read(control).length : 0;
  const fds: number[] = [];
  for (let at = ControlHeader.size; at < end; at += 4) fds.push(i32.read(control, at));
  if (flags & MSG_CTRUNC) {
    for (const received of fds) closeSync(received);
    throw systemError("recvmsg", koffi().os.errno.EMFILE);
  }
  return { length, fds };
}
