// Where the credentials for one repository on one server come from.
import { existsSync } from "node:fs";
import type { AccessOptions, Credentials } from "../types.js";

export interface Found {
  credentials?: Credentials | undefined;
  /** Where they came from or, if there are none, why not. For messages. */
  note?: string;
  /** When to look again, by `Date.now()`. */
  expires?: number;
}

export class Keychain {
  /** The names under which a login may be filed, best first. */
  readonly #registries: string[];
  readonly #repository: string;
  readonly #access: AccessOptions;
  #found: Found | undefined;
  #looking: Promise<Found> | undefined;
  #anonymous = false;

  constructor(registries: string[], repository: string, access: AccessOptions) {
    this.#registries = registries;
    this.#repository = repository;
    this.#access = access;
  }

  /** With `refused`, the last credentials did not work, and their source is read again. */
  async get(refused = false): Promise<Found> {
    const last = this.#found;
    if (last && (this.#anonymous || (!refused && Date.now() < (last.expires ?? Infinity)))) return last;
    this.#looking ??= this.#look(refused).finally(() => {
      this.#looking = undefined;
    });
    // A file that is being rewritten, or a helper that fails once, must not cost us a login that may still work.
    const found: Found = await this.#looking.catch((error) => last ?? Promise.reject(error));
    this.#found = found;
    return found;
  }

  /** Uses no credentials from now on, since what is read has been declared public. */
  stayAnonymous(): void {
    this.#anonymous = true;
  }

  async #look(refused: boolean): Promise<Found> {
    const { credentials, credentialProviders } = this.#access;
    // The kubelet hands a provider's answer on as if it were a pull secret, and only the provider can renew it.
    if (credentials && credentialProviders && (refused || this.#found?.expires !== undefined)) {
      const { providedCredentials } = await import("./providers.js");
      for (const registry of this.#registries) {
        const renewed = await providedCredentials(credentialProviders, registry, this.#repository, refused);
        if (renewed.credentials) return renewed;
      }
    }
    if (credentials) return Object.values(credentials).some(Boolean) ? { credentials, note: "the given login" } : {};
    const home = () => process.env.HOME || process.getBuiltinModule("os").homedir();
    const file = `${process.env.DOCKER_CONFIG || `${home()}/.docker`}/config.json`;
    let found: Found = {};
    for (const registry of this.#registries) {
      if (existsSync(file)) {
        found = await (await import("./docker-config.js")).dockerCredentials(file, registry, this.#repository);
      }
      if (credentialProviders && !found.credentials) {
        const { providedCredentials } = await import("./providers.js");
        found = { ...found, ...(await providedCredentials(credentialProviders, registry, this.#repository, refused)) };
      }
      if (found.credentials) break;
    }
    return found;
  }
}
