// gRPC over Unix sockets, with messages declared in TypeScript. Fields that we do not declare are skipped.
import { createServer } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import * as grpc from "@grpc/grpc-js";
import protobuf from "protobufjs/light.js";
import { describeError, hasCode } from "../errors.js";

interface Scalars {
  string: string;
  bytes: Buffer;
  int32: number;
  int64: number;
  map: Record<string, string>;
}

type Field = readonly [id: number, type: keyof Scalars | Message<unknown>, rule?: "repeated"];
type Single<F extends Field> = F[1] extends Message<infer T> ? T : Scalars[F[1] & keyof Scalars];
type Decoded<F extends Field> = F[2] extends "repeated"
  ? Single<F>[]
  : Single<F> | (F[1] extends keyof Scalars ? never : null);
/** A message to send: what is left out takes its default. */
export type Sent<T> = T extends Buffer | Scalars["map"] | unknown[]
  ? T extends (infer Item)[]
    ? Sent<Item>[]
    : Partial<T>
  : T extends object
    ? { [Name in keyof T]?: Sent<T[Name]> | undefined }
    : T;

export interface Message<T> {
  readonly name: string;
  encode(value: object): Buffer;
  decode(bytes: Buffer): T;
}

const root = new protobuf.Root();

/** Declares a message as `{ field: [number, type] }`. A "map" holds strings. */
export function message<const F extends Record<string, Field>>(
  fields: F,
): Message<{ -readonly [Name in keyof F]: Decoded<F[Name]> }> {
  const type = new protobuf.Type(`Message${root.nestedArray.length}`);
  for (const [name, [id, kind, rule]] of Object.entries(fields)) {
    if (kind === "map") type.add(new protobuf.MapField(name, id, "string", "string"));
    else type.add(new protobuf.Field(name, id, typeof kind === "string" ? kind : kind.name, rule));
  }
  root.add(type);
  return {
    name: type.name,
    encode: (value) => type.encode(value).finish() as Buffer,
    decode: (bytes) => type.toObject(type.decode(bytes), { defaults: true, longs: Number }) as never,
  };
}

export const Empty = message({});
/** Bytes that pass through unread. */
export const Opaque: Message<Buffer> = { name: "", encode: (bytes) => bytes as Buffer, decode: (bytes) => bytes };

export interface Method<In, Out> {
  /** `/package.Service/Method` */
  path: string;
  request: Message<In>;
  response: Message<Out>;
}

export function method<In, Out>(path: string, request: Message<In>, response: Message<Out>): Method<In, Out> {
  return { path, request, response };
}

export const Status = grpc.status;

/** A failure whose status code means something to the caller. */
export class RpcError extends Error {
  readonly code: grpc.status;

  constructor(code: grpc.status, text: string) {
    super(text);
    this.code = code;
  }
}

export function hasStatus(error: unknown, code: grpc.status): boolean {
  return error instanceof RpcError && error.code === code;
}

function statusOf(error: unknown): Partial<grpc.StatusObject> {
  if (error instanceof RpcError) return { code: error.code, details: error.message };
  return { code: hasCode(error, "UNAVAILABLE") ? Status.UNAVAILABLE : Status.UNKNOWN, details: describeError(error) };
}

const CHANNEL = { "grpc.max_receive_message_length": 64 << 20, "grpc.enable_channelz": 0 };

export class RpcServer {
  readonly #server = new grpc.Server(CHANNEL);
  readonly #listener = createServer();
  readonly #observe: (path: string, milliseconds: number, error?: unknown) => void;
  #inFlight = 0;

  constructor(observe: (path: string, milliseconds: number, error?: unknown) => void) {
    this.#observe = observe;
  }

  /** Serves a method with one answer. `signal` fires when the caller gives up. */
  unary<In, Out>(
    served: Method<In, Out>,
    handle: (request: In, signal: AbortSignal) => Sent<Out> | Promise<Sent<Out>>,
  ): void {
    this.stream(served, async function* (request, signal) {
      yield await handle(request, signal);
    });
  }

  /** Serves a method with any number of answers. On the wire, a unary method is the case of one. */
  stream<In, Out>(
    { path, request, response }: Method<In, Out>,
    handle: (request: In, signal: AbortSignal) => Iterable<Sent<Out>> | AsyncIterable<Sent<Out>>,
  ): void {
    const serve = async (call: grpc.ServerWritableStream<In, Sent<Out>>) => {
      const started = performance.now();
      const cancel = new AbortController();
      this.#inFlight++;
      call.once("cancelled", () => cancel.abort("cancelled"));
      try {
        for await (const answer of handle(call.request, cancel.signal)) call.write(answer);
        call.end();
        this.#observe(path, performance.now() - started);
      } catch (error) {
        call.emit("error", statusOf(error));
        this.#observe(path, performance.now() - started, error);
      } finally {
        this.#inFlight--;
      }
    };
    this.#server.register(path, serve, response.encode as grpc.serialize<Sent<Out>>, request.decode, "serverStream");
  }

  /** Takes over the listening socket `fd`. */
  listen(fd: number): void {
    const injector = this.#server.createConnectionInjector(grpc.ServerCredentials.createInsecure());
    this.#listener.on("connection", (connection) => injector.injectConnection(connection)).listen({ fd });
  }

  /** Lets calls in flight end, for at most `graceMs`. */
  async close(graceMs: number): Promise<void> {
    this.#listener.close();
    // Its callback may never come if a client hangs up at this moment, so the calls are counted here.
    this.#server.tryShutdown(() => {});
    const deadline = Date.now() + graceMs;
    do await sleep(10);
    while (this.#inFlight > 0 && Date.now() < deadline);
    this.#server.forceShutdown();
  }
}

export interface CallOptions {
  headers?: Record<string, string>;
  signal?: AbortSignal;
}

export class RpcClient {
  readonly socket: string;
  #client: grpc.Client | undefined;

  constructor(socket: string) {
    this.socket = socket;
  }

  /** Every answer to `requests`, which may be one or a stream of them. */
  async *exchange<In, Out>(
    { path, request, response }: Method<In, Out>,
    requests: Iterable<Sent<In>> | AsyncIterable<Sent<In>>,
    { headers = {}, signal }: CallOptions = {},
  ): AsyncGenerator<Out> {
    const metadata = new grpc.Metadata();
    for (const [name, value] of Object.entries(headers)) metadata.set(name, value);
    const call = this.#connect().makeBidiStreamRequest(
      path,
      request.encode as grpc.serialize<Sent<In>>,
      response.decode,
      metadata,
    );
    const cancel = () => call.cancel();
    let failure: unknown;
    const send = async () => {
      for await (const item of requests) {
        if (call.destroyed) return;
        await new Promise((resolve) => call.write(item, resolve));
      }
      call.end();
    };
    send().catch((error) => {
      failure = error;
      cancel();
    });
    signal?.addEventListener("abort", cancel);
    try {
      yield* call;
    } catch (error) {
      const { code, details } = error as grpc.ServiceError;
      throw failure ?? new RpcError(code, details);
    } finally {
      signal?.removeEventListener("abort", cancel);
      cancel();
    }
  }

  /** All answers to one request. */
  async list<In, Out>(called: Method<In, Out>, request: Sent<In>, options?: CallOptions): Promise<Out[]> {
    const answers: Out[] = [];
    for await (const answer of this.exchange(called, [request], options)) answers.push(answer);
    return answers;
  }

  async call<In, Out>(called: Method<In, Out>, request: Sent<In>, options?: CallOptions): Promise<Out> {
    return (await this.list(called, request, options))[0];
  }

  close(): void {
    this.#client?.close();
    this.#client = undefined;
  }

  #connect(): grpc.Client {
    // A channel that failed refuses calls until its back-off ends, although the peer may be up again.
    const state = this.#client?.getChannel().getConnectivityState(false);
    if (state === grpc.connectivityState.TRANSIENT_FAILURE) this.close();
    this.#client ??= new grpc.Client(`unix:${this.socket}`, grpc.credentials.createInsecure(), {
      ...CHANNEL,
      "grpc.use_local_subchannel_pool": 1,
      "grpc.enable_retries": 0,
      "grpc.enable_http_proxy": 0,
    });
    return this.#client;
  }
}
