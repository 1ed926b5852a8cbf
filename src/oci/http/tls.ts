import { existsSync } from "node:fs";
import type { Socket } from "node:net";
import type { SecureContext } from "node:tls";
import { LazuliError } from "../../errors.js";
import { readSettings } from "../settings.js";
import { Transient } from "./failure.js";
import { type Connect, hostOf, type Trust, whenReady } from "./socket.js";

const net = process.getBuiltinModule("net");
const tls = process.getBuiltinModule("tls");

/** Where Debian, Red Hat and SUSE keep the authorities that the host trusts. Node does not read them. */
const SYSTEM_BUNDLES = [
  "/etc/ssl/certs/ca-certificates.crt",
  "/etc/pki/tls/certs/ca-bundle.crt",
  "/etc/ssl/ca-bundle.pem",
];

function readPem(file: string): string {
  const text = readSettings(file);
  if (!text.includes("-----BEGIN ")) throw new LazuliError("USAGE", `${file} holds no certificate or key in PEM form`);
  return text;
}

/**
 * Each bundle of public authorities takes longer to parse than a handshake. So the first context holds only the given
 * ones, or else Node's own; a `wide` one, made when that is not enough, holds both and the host's.
 */
function secureContext({ insecure, caFiles, clientCertificates }: Trust, wide: boolean): SecureContext {
  const ca = caFiles.map(readPem);
  const { SSL_CERT_FILE, NODE_EXTRA_CA_CERTS, LAZULI_DEFERRED_CA_CERTS } = process.env;
  const addToNodes = (...files: (string | undefined)[]) => {
    const bundles = files.filter((file) => file && existsSync(file)) as string[];
    ca.push(...tls.rootCertificates, ...bundles.map(readSettings));
  };
  if (wide) addToNodes(SSL_CERT_FILE, NODE_EXTRA_CA_CERTS, ...SYSTEM_BUNDLES);
  // In a serving process, Node was not told of NODE_EXTRA_CA_CERTS.
  else if (LAZULI_DEFERRED_CA_CERTS && ca.length === 0 && !insecure) addToNodes(LAZULI_DEFERRED_CA_CERTS);
  const cert = clientCertificates.map((pair) => readPem(pair.cert));
  const key = clientCertificates.map((pair) => readPem(pair.key));
  try {
    return tls.createSecureContext({ cert, key, ...((insecure || ca.length > 0) && { ca }) });
  } catch (cause) {
    const files = clientCertificates.map((pair) => pair.cert).join(", ");
    throw new LazuliError("USAGE", `the client certificate ${files} is unusable: ${(cause as Error).message}`);
  }
}

/** Puts TLS on the connections of `plain`. Later handshakes resume an earlier one's session. */
export function overTls(url: URL, trust: Trust, plain: Connect): Connect {
  const host = hostOf(url);
  let narrow: SecureContext | undefined;
  let wide: SecureContext | undefined;
  let session: Buffer | undefined;

  // Making a context takes as long as a round trip, so it is done while the first SYN is on its way.
  const prepare = () => {
    try {
      narrow ??= secureContext(trust, false);
    } catch {
      // The handshake tries again, and reports it.
    }
  };

  const connect: Connect = async (track) => {
    const socket = await plain((part) => track(part.once("connectionAttempt", () => queueMicrotask(prepare))));
    return handshake(socket, track).catch((error) => {
      socket.destroy();
      throw error;
    });
  };

  async function handshake(socket: Socket, track: Parameters<Connect>[0]): Promise<Socket> {
    narrow ??= secureContext(trust, false);
    const context = wide ?? narrow;
    const secure = tls.connect({
      socket,
      host,
      secureContext: context,
      rejectUnauthorized: !trust.insecure,
      ...(!net.isIP(host) && { servername: host }),
      ...(session && { session }),
    });
    track(secure);
    secure.on("session", (ticket) => {
      session = ticket;
    });
    try {
      return await whenReady(secure, "secureConnect", url.host);
    } catch (error) {
      session = undefined;
      if (!secure.authorizationError || !(error instanceof Transient)) throw error;
      if (context === narrow) {
        wide ??= secureContext(trust, true);
        return handshake(await plain(track), track);
      }
      const reason = (error.cause as Error | undefined)?.message;
      throw new LazuliError("DENIED", `the certificate of ${url.host} is not trusted (${reason})`, {
        remedy: "Name its authority with --ca-file or in hosts.toml, or pass --insecure.",
        cause: error.cause,
      });
    }
  }

  return connect;
}
