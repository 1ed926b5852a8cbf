import { type ErrorCode, LazuliError } from "../../errors.js";

/** A failure that another try may get past. */
export class Transient extends LazuliError {
  /** How long the server asked to be left alone. */
  readonly retryAfterMs: number;

  constructor(
    message: string,
    options: { code?: ErrorCode; remedy?: string | undefined; cause?: unknown; retryAfterMs?: number } = {},
  ) {
    super(options.code ?? "UNAVAILABLE", message, options);
    this.retryAfterMs = options.retryAfterMs ?? 0;
  }
}

const CHECK_ADDRESS = "Check the address, and that the server is running.";

const SOCKET_FAILURES: Record<string, [problem: string, remedy?: string]> = {
  ECONNREFUSED: ["refused the connection", CHECK_ADDRESS],
  ENOTFOUND: ["is not a known host", "Check the name, and this host's DNS."],
  EAI_AGAIN: ["could not be looked up", "Check the name, and this host's DNS."],
  ECONNRESET: ["dropped the connection"],
  EPIPE: ["dropped the connection"],
  ERR_SSL_WRONG_VERSION_NUMBER: ["does not speak HTTPS", "If it serves plain HTTP, pass --plain-http."],
  ERR_SSL_PACKET_LENGTH_TOO_LONG: ["does not speak HTTPS", "If it serves plain HTTP, pass --plain-http."],
};

/** What an error of a socket to `host` means. */
export function socketFailure(host: string, cause: NodeJS.ErrnoException): LazuliError {
  if (cause instanceof LazuliError) return cause;
  const code = cause.code ?? cause.message;
  if (/ALERT_(CERTIFICATE_REQUIRED|BAD_CERTIFICATE|UNKNOWN_CA)/.test(code)) {
    const remedy = "Name one that it trusts under `client` in its hosts.toml.";
    return new LazuliError("DENIED", `${host} wants a client certificate`, { remedy, cause });
  }
  const [problem, remedy] = SOCKET_FAILURES[code] ?? [`could not be reached (${code})`, CHECK_ADDRESS];
  return new Transient(`${host} ${problem}`, { remedy, cause });
}
