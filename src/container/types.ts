export interface Volume {
  /** A file or folder of the host. */
  source: string;
  /** An absolute path in the container. */
  target: string;
  readOnly?: boolean | undefined;
}

/** What to run, where it differs from the image's configuration. */
export interface ContainerOptions {
  /** Replaces the image's Cmd. */
  command?: readonly string[] | undefined;
  /** Replaces the image's Entrypoint, and drops its Cmd. */
  entrypoint?: readonly string[] | undefined;
  /** `NAME=value` entries, which override the image's. */
  env?: readonly string[] | undefined;
  /** `user[:group]`, by name or number. */
  user?: string | undefined;
  workdir?: string | undefined;
  volumes?: readonly Volume[] | undefined;
  /** Give it this process's standard input. */
  interactive?: boolean | undefined;
  /** Give it a terminal. */
  tty?: boolean | undefined;
  /** The name or path of an OCI runtime. Default: crun, else runc. */
  runtime?: string | undefined;
  /** Gets each line of its output, which otherwise goes to this process's own. */
  onLine?: ((line: string, stream: "stdout" | "stderr") => void) | undefined;
}

export interface Container {
  /** Its exit status, or 128 plus the number of the signal that ended it. By then, nothing of it is left. */
  readonly exited: Promise<number>;
  /** Signals its first process. As process 1, that ignores what it has no handler for, except SIGKILL. */
  kill(signal: NodeJS.Signals): void;
}
