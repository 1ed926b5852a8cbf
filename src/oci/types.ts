// The OCI documents, and the contracts of the places that hold them.

export interface Platform {
  os: string;
  architecture: string;
  variant?: string;
  "os.features"?: string[];
}

export interface Descriptor {
  mediaType: string;
  digest: string;
  size: number;
  annotations?: Record<string, string>;
  platform?: Platform;
  artifactType?: string;
}

export interface Manifest {
  schemaVersion: 2;
  mediaType?: string;
  artifactType?: string;
  config: Descriptor;
  layers: Descriptor[];
  subject?: Descriptor;
  annotations?: Record<string, string>;
}

export interface Index {
  schemaVersion: 2;
  mediaType?: string;
  manifests: Descriptor[];
  annotations?: Record<string, string>;
}

export interface ImageConfig extends Platform {
  created?: string;
  config?: {
    Entrypoint?: string[] | null;
    Cmd?: string[] | null;
    Env?: string[] | null;
    User?: string;
    WorkingDir?: string;
    StopSignal?: string;
  };
  rootfs: { type: "layers"; diff_ids: string[] };
  history?: { created?: string; created_by?: string; comment?: string; empty_layer?: boolean }[];
}

/** A manifest or an index as stored, already checked against its digest. */
export interface Document {
  descriptor: Descriptor;
  bytes: Buffer;
}

export interface RangeOptions {
  signal?: AbortSignal;
  /** Nobody waits for these bytes: give up at the first failure rather than retry. */
  background?: boolean;
  /** While it holds, a refusal is taken as trouble that will pass, even from a server that has never given us data. */
  patient?: () => boolean;
}

/** Blobs by range. Nothing here checks a range against a digest; readers do. */
export interface BlobSource {
  /** For messages and metrics. It holds no secret. */
  readonly name: string;
  /**
   * Who may reuse what is read here: "public" for anonymous access, "local" for files of this host, and otherwise
   * a hex hash of the origin and the credentials. It makes no request.
   */
  scope(): Promise<string>;
  /**
   * Hands exactly `length` bytes to `onData`, in order and as they arrive, or rejects. The caller owns each buffer.
   * After a failure it resumes where it stopped, with back-off, until its deadline. A throw from `onData` ends it.
   */
  readRange(
    digest: string,
    offset: number,
    length: number,
    onData: (bytes: Buffer) => void,
    options?: RangeOptions,
  ): Promise<void>;
  blobSize(digest: string): Promise<number>;
  /** Opens connections until `count` are ready, so that later requests save a round trip. Never fails. */
  warmUp(count: number): void;
  close(): void;
}

/** An image's place: a repository, a layout or an archive, with the tag or digest that the reference gave. */
export interface ImageSource extends BlobSource {
  /** The document with this digest, or the one that the reference names. With `brief`, failures are retried less. */
  readManifest(digest?: string, options?: { brief?: boolean }): Promise<Document>;
  /** A whole blob, with back-pressure. The iteration fails at its end if the digest or the size is wrong. */
  openBlob(descriptor: Descriptor, signal?: AbortSignal): AsyncIterable<Buffer>;
  /** Manifests whose subject is `digest`. */
  referrers(digest: string): Promise<Descriptor[]>;
}

export interface ImageTarget {
  readonly name: string;
  hasBlob(digest: string): Promise<boolean>;
  /** Stores a blob of unknown size and digest as it is produced. Each buffer is done with when the next is asked for. */
  writeBlob(content: Iterable<Buffer> | AsyncIterable<Buffer>): Promise<{ digest: string; size: number }>;
  /** Makes a blob of `source` present here: not at all if it is, else by a cross-repository mount or a copy. */
  copyBlob(source: ImageSource, descriptor: Descriptor): Promise<void>;
  /** Stores a document by its digest, and under `tag` if given. One with a subject is listed among its referrers. */
  writeManifest(document: Document, tag?: string): Promise<void>;
  /** Stores `document` under the reference's own name. Until then, that name is as it was. */
  commit(document: Document): Promise<void>;
  /** Frees connections and temporary files. */
  close(): Promise<void>;
}

export interface Credentials {
  username?: string;
  password?: string;
  /** An OAuth refresh token. */
  identityToken?: string;
  /** A bearer token to send as it is. */
  registryToken?: string;
}

/** How to reach a registry. Plain data, so that it can be sent to the serving process. */
export interface AccessOptions {
  /** Allow plain HTTP to a registry that is not on loopback. */
  plainHttp?: boolean | undefined;
  /** Do not verify the registry's certificate. */
  insecure?: boolean | undefined;
  /** Files with more certificate authorities to trust. */
  caFiles?: string[] | undefined;
  /** Folders of containerd `hosts.toml` files. */
  hostsDirs?: string[] | undefined;
  /** Used in place of Docker's configuration, and of credential providers until the registry refuses them. */
  credentials?: Credentials | undefined;
  /** Kubelet credential providers, asked after Docker's configuration. */
  credentialProviders?: { config: string; binDir: string } | undefined;
  /** A caching HTTP proxy for blob reads, such as Dragonfly's. */
  blobProxy?: { url: string; fallback: boolean; useHttp?: boolean } | undefined;
  /** How long a read is retried before it fails. */
  deadlineMs?: number | undefined;
}

/** A store of blobs with no manifests, as `nydusd` is configured with. */
export type Backend =
  | { type: "registry"; repository: string; access: AccessOptions }
  | { type: "localfs"; dirs: string[]; blobFile?: string | undefined }
  | {
      type: "s3";
      endpoint: string;
      region: string;
      bucket: string;
      prefix: string;
      accessKeyId: string;
      secretAccessKey: string;
      access: AccessOptions;
    }
  /** Plain range requests to `<address><path>/<blob id>`; the address is a URL or a Unix socket. */
  | { type: "http-proxy"; address: string; path: string; access: AccessOptions };
