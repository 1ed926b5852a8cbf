// Answering a registry's challenges, with one renewal shared by all requests.
import { hasCode, LazuliError } from "../../errors.js";
import { type Client, followRedirects, type Request } from "../http/client.js";
import { Transient } from "../http/failure.js";
import type { Reply } from "../http/reply.js";
import { basicAuthorization, isLoopback } from "../http/socket.js";
import type { Credentials } from "../types.js";
import type { Found, Keychain } from "./keychain.js";

const TOKEN_STALL_MS = 10_000;
const TOKEN_REPLY_BYTES = 1024 * 1024;
/** What the token protocol assumes where a reply does not say. */
const DEFAULT_TOKEN_SECONDS = 60;

interface Challenge {
  scheme: "basic" | "bearer";
  parameters: Map<string, string>;
}

/** The best challenge in a `WWW-Authenticate` header, which may hold several. */
export function parseChallenge(header = ""): Challenge | undefined {
  const challenges: { scheme: string; parameters: Map<string, string> }[] = [];
  for (const [, name, quoted, bare] of header.matchAll(/([\w-]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?/g)) {
    const value = quoted?.replace(/\\(.)/g, "$1") ?? bare;
    if (value === undefined) challenges.push({ scheme: name.toLowerCase(), parameters: new Map() });
    else challenges.at(-1)?.parameters.set(name.toLowerCase(), value);
  }
  const find = (wanted: string) => challenges.find(({ scheme }) => scheme === wanted) as Challenge | undefined;
  return find("bearer") ?? find("basic");
}

/** What a request is sent with. A renewal makes a new one, even if the header is the same. */
export interface Grant {
  header?: string;
  /** By `Date.now()`, which unlike the monotonic clock counts a suspend. */
  renewAt: number;
  expiresAt: number;
}

const lasting = (header?: string): Grant => ({ ...(header && { header }), renewAt: Infinity, expiresAt: Infinity });

export class Authorizer {
  readonly #client: Client;
  readonly #keychain: Keychain;
  readonly #registry: string;
  readonly #scopes: Set<string>;
  #challenge: (Challenge & { secure: boolean }) | undefined;
  #grant = lasting();
  #renewal: Promise<void> | undefined;
  #found: Found = {};

  constructor(client: Client, keychain: Keychain, registry: string, scope: string) {
    this.#client = client;
    this.#keychain = keychain;
    this.#registry = registry;
    this.#scopes = new Set([scope]);
  }

  /** Makes the next request's token cover `scope` too. */
  addScope(scope: string): void {
    if (this.#scopes.has(scope)) return;
    this.#scopes.add(scope);
    if (this.#challenge?.scheme === "bearer") this.#grant.expiresAt = 0;
  }

  /** The grant to use now. One that is getting old is renewed in the background. */
  async grant(): Promise<Grant> {
    const now = Date.now();
    if (now >= this.#grant.expiresAt) await this.#renew(false);
    else if (now >= this.#grant.renewAt) {
      this.#grant.renewAt = Infinity;
      this.#renew(false).catch(() => {});
    }
    return this.#grant;
  }

  /**
   * Reacts to a 401 or 403 for a request that was sent with `used`; `again` if a renewal did not help before.
   * Tells whether there is anything new to try.
   */
  async refused(reply: Reply, used: Grant, again: boolean): Promise<boolean> {
    const challenge = parseChallenge(reply.headers["www-authenticate"]);
    // Harbor answers an expired token with a Basic challenge, and others with none: the last Bearer one still holds.
    if (challenge && (challenge.scheme === "bearer" || this.#challenge?.scheme !== "bearer")) {
      this.#challenge = { ...challenge, secure: reply.url.protocol === "https:" };
    }
    if (!this.#challenge) return false;
    const isBasic = this.#challenge.scheme === "basic";
    if (this.#grant === used) await this.#renew(again || (isBasic && used.header !== undefined));
    return !isBasic || this.#grant.header !== used.header;
  }

  /** The error for a request for `what` that no login got through. */
  denial(what: string, problem = `refused access to ${what}`): LazuliError {
    const { credentials, note } = this.#found;
    const login = `'docker login ${this.#registry}'`;
    if (credentials) {
      const remedy = `Check the name and that account's rights, or renew it with ${login}.`;
      return new LazuliError("DENIED", `${this.#registry} ${problem} with ${note}`, { remedy });
    }
    const message = `${this.#registry} ${problem} without a login${note ? ` (${note})` : ""}`;
    return new LazuliError("DENIED", message, { remedy: `Check the name, or log in with ${login}.` });
  }

  #renew(reread: boolean): Promise<void> {
    this.#renewal ??= this.#obtain(reread)
      .then((grant) => {
        this.#grant = grant;
      })
      .finally(() => {
        this.#renewal = undefined;
      });
    return this.#renewal;
  }

  async #obtain(reread: boolean): Promise<Grant> {
    this.#found = await this.#keychain.get(reread);
    const { credentials = {} } = this.#found;
    if (credentials.registryToken) return lasting(`Bearer ${credentials.registryToken}`);
    if (this.#challenge?.scheme === "basic") return lasting(basicHeader(credentials));
    try {
      return await this.#fetchToken(credentials);
    } catch (error) {
      // The password may have been rotated since we read it.
      if (reread || !hasCode(error, "DENIED")) throw error;
      const before = JSON.stringify(this.#found.credentials);
      if (JSON.stringify((await this.#keychain.get(true)).credentials) === before) throw error;
      return this.#obtain(false);
    }
  }

  async #fetchToken(credentials: Credentials): Promise<Grant> {
    const asked = Date.now();
    const reply = await this.#askRealm(credentials);
    if (!reply.ok) {
      const error = await reply.failure("a token");
      throw [400, 401, 403].includes(reply.status) ? this.denial("a token", "refused to sign in") : error;
    }
    const text = String(await reply.bytes(TOKEN_REPLY_BYTES));
    let answer: { token?: unknown; access_token?: unknown; expires_in?: unknown } | undefined;
    try {
      answer = JSON.parse(text);
    } catch {
      // Reported below, without the text.
    }
    const token = answer?.token || answer?.access_token;
    if (typeof token !== "string") throw new Transient(`${reply.url.host} sent no token for ${this.#registry}`);
    const life = 1000 * (Number(answer?.expires_in) > 0 ? Number(answer?.expires_in) : DEFAULT_TOKEN_SECONDS);
    return { header: `Bearer ${token}`, renewAt: asked + life * (0.6 + Math.random() / 5), expiresAt: asked + life };
  }

  async #askRealm(credentials: Credentials): Promise<Reply> {
    const parameters = this.#challenge?.parameters ?? new Map<string, string>();
    const address = parameters.get("realm") ?? "";
    if (!/^https?:/i.test(address) || !URL.canParse(address)) {
      throw new LazuliError("MALFORMED", `${this.#registry} asks for a token, but names no server that gives one`);
    }
    const realm = new URL(address);
    const authorization = basicHeader(credentials);
    const isLocal = isLoopback(new URL(`http://${this.#registry}`).hostname);
    const needsTls = this.#challenge?.secure || (isLocal && !isLoopback(realm.hostname));
    if (needsTls && realm.protocol === "http:" && (authorization || credentials.identityToken)) {
      throw new LazuliError("DENIED", `${this.#registry} asks for the login to go to ${realm.host} in plain HTTP`, {
        remedy: "Give the registry an https:// token realm.",
      });
    }
    const scopes = new Set([...this.#scopes, ...(parameters.get("scope")?.split(" ").filter(Boolean) ?? [])]);
    const service = parameters.get("service");
    let request: Request = { stallMs: TOKEN_STALL_MS, headers: authorization ? { authorization } : {} };
    if (credentials.identityToken) {
      const form = new URLSearchParams({
        grant_type: "refresh_token",
        refresh_token: credentials.identityToken,
        client_id: "lazuli",
        scope: [...scopes].join(" "),
        ...(service && { service }),
      });
      const headers = { "content-type": "application/x-www-form-urlencoded" };
      request = { stallMs: TOKEN_STALL_MS, method: "POST", headers, body: Buffer.from(String(form)) };
    } else {
      if (service) realm.searchParams.set("service", service);
      for (const scope of scopes) realm.searchParams.append("scope", scope);
    }
    const send = (url: URL) =>
      this.#client.send(url, url.origin === realm.origin ? request : { stallMs: TOKEN_STALL_MS });
    return followRedirects(await send(realm), send);
  }
}

function basicHeader({ username, password }: Credentials): string | undefined {
  return username || password ? basicAuthorization(username ?? "", password ?? "") : undefined;
}
