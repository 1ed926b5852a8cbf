import { sha256Hex } from "../../native/digest.js";
import { HttpBlobs } from "../http/blobs.js";
import { digestHex, formatReference, type RegistryReference } from "../reference.js";
import type { AccessOptions, Descriptor, Document, ImageSource } from "../types.js";
import { Repository } from "./repository.js";

export class RegistrySource extends HttpBlobs implements ImageSource {
  readonly reference: RegistryReference;
  readonly #repository: Repository;
  #scope: string | undefined;

  static async open(reference: RegistryReference, access: AccessOptions): Promise<RegistrySource> {
    return new RegistrySource(await Repository.open(reference, access, "pull"), access);
  }

  private constructor(repository: Repository, access: AccessOptions) {
    super(formatReference(repository.reference), repository.lifetime, repository.able("pull"), access);
    this.reference = repository.reference;
    this.#repository = repository;
  }

  async scope(): Promise<string> {
    this.#scope ??= await this.#findScope();
    return this.#scope;
  }

  async readManifest(digest = this.reference.digest, { brief = false } = {}): Promise<Document> {
    if (digest !== undefined) digestHex(digest);
    return this.#repository.readDocument(digest ?? this.reference.tag ?? "latest", { brief });
  }

  async referrers(digest: string): Promise<Descriptor[]> {
    return (await import("./referrers.js")).listReferrers(this.#repository, digest);
  }

  /** Whatever may make a server show us more than it shows others is a credential. */
  async #findScope(): Promise<string> {
    const { endpoints } = this.#repository;
    const secrets = [];
    for (const { host, keychain } of endpoints) {
      const { credentials } = await keychain.get();
      const { username, password, identityToken, registryToken } = credentials ?? {};
      const certificates = host.trust.clientCertificates;
      const headers = Object.entries(host.headers).filter(([name]) => name !== "x-dragonfly-registry");
      if (credentials || certificates.length > 0 || headers.length > 0) {
        secrets.push([username, password, identityToken, registryToken, certificates, headers]);
      }
    }
    if (secrets.length > 0) return sha256Hex(JSON.stringify([this.reference.registry, secrets]));
    for (const { keychain } of endpoints) keychain.stayAnonymous();
    return "public";
  }
}
