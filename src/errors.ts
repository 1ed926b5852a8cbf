export type ErrorCode =
  /** The command line, an option or a configuration file is wrong. */
  | "USAGE"
  | "NOT_FOUND"
  /** A login or a permission was refused. */
  | "DENIED"
  /** A server did not answer usefully before the deadline. */
  | "UNAVAILABLE"
  /** Bytes do not match their digest. */
  | "DIGEST_MISMATCH"
  /** Bytes break the rules of their format. */
  | "MALFORMED"
  /** Input is past one of the limits in `format/limits.ts`. */
  | "LIMIT"
  /** Valid input that Lazuli does not handle. */
  | "UNSUPPORTED"
  /** An ordinary image was given where a lazy one is needed. */
  | "NOT_LAZY"
  | "BUSY"
  /** The host lacks something: a device, a library, a program or a privilege. */
  | "HOST";

/** A failure with a `code` for programs, and a cause and a `remedy` for people. */
export class LazuliError extends Error {
  override readonly name = "LazuliError";
  readonly code: ErrorCode;
  readonly remedy: string | undefined;

  constructor(code: ErrorCode, message: string, options: { remedy?: string | undefined; cause?: unknown } = {}) {
    super(message, options);
    this.code = code;
    this.remedy = options.remedy;
  }
}

/** Whether `error` carries one of `codes`, be it a `LazuliError` or a system error such as ENOENT. */
export function hasCode(error: unknown, ...codes: string[]): boolean {
  return error instanceof Error && "code" in error && codes.includes(String(error.code));
}

/** `text` with control characters escaped, so that it stays text on one line of a terminal or a log. */
export function printable(text: string): string {
  return text.replace(
    /[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu,
    (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
}

/** One printable line with the cause of `error` and, where it has one, the remedy. */
export function describeError(error: unknown): string {
  const cause = error instanceof Error ? error.message : String(error);
  return printable(error instanceof LazuliError && error.remedy ? `${cause}. ${error.remedy}` : cause);
}
