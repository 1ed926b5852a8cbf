// A proxy for CRI's image service. containerd gives a snapshotter no credentials, so we read them on their way there.
import { canonicalRegistry } from "../oci/reference.js";
import type { Credentials } from "../oci/types.js";
import { repositoryOf } from "./inventory.js";
import { message, method, Opaque, type RpcClient, type RpcServer } from "./rpc.js";
import { criName, type PullSecrets } from "./secrets.js";
import type { Snapshotter } from "./snapshotter.js";

const Auth = message({
  username: [1, "string"],
  password: [2, "string"],
  /** `username:password` in base64. */
  auth: [3, "string"],
  serverAddress: [4, "string"],
  identityToken: [5, "string"],
  registryToken: [6, "string"],
});
export const PullImageRequest = message({ image: [1, message({ image: [1, "string"] })], auth: [2, Auth] });

/** Requests pass through as bytes, so that fields of later versions of CRI arrive too. */
const imageService = (name: string) => method(`/runtime.v1.ImageService/${name}`, Opaque, Opaque);

function credentialsOf(given: ReturnType<typeof Auth.decode> | null, name: string): Credentials | undefined {
  if (!given) return undefined;
  const { username, password, auth, serverAddress, identityToken, registryToken } = given;
  if (serverAddress && canonicalRegistry(serverAddress) !== repositoryOf(name)?.split("/")[0]) return undefined;
  if (username) return { username, password };
  if (identityToken) return { identityToken };
  const basic = /^([^:]*):(.*?)\0*$/s.exec(Buffer.from(auth, "base64").toString());
  if (basic) return { username: basic[1], password: basic[2] };
  return registryToken ? { registryToken } : undefined;
}

export function serveImageProxy(
  server: RpcServer,
  containerd: RpcClient,
  snapshotter: Snapshotter,
  secrets: PullSecrets,
): void {
  for (const passed of ["ListImages", "StreamImages", "ImageStatus", "ImageFsInfo"].map(imageService)) {
    server.stream(passed, (request, signal) => containerd.exchange(passed, [request], { signal }));
  }

  const pull = imageService("PullImage");
  server.unary(pull, (request, signal) => {
    const { image, auth } = PullImageRequest.decode(request);
    const name = criName(image?.image ?? "");
    return secrets.during(name, credentialsOf(auth, name), async () => {
      signal.throwIfAborted();
      const answer = await containerd.call(pull, request, { signal });
      await snapshotter.pulled(name);
      return answer;
    });
  });

  const remove = imageService("RemoveImage");
  server.unary(remove, async (request, signal) => {
    const answer = await containerd.call(remove, request, { signal });
    // containerd calls Cleanup only if snapshots went too.
    await snapshotter.cleanup();
    return answer;
  });
}
