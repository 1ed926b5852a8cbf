// The ways in which the drill breaks its registry.
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import type { Answer, Hook, Registry } from "../testbed/registry.js";

const LOGIN = { type: "token", username: "drill", password: "first", tokenSeconds: 5 } as const;

export interface Scene {
  registry: Registry;
  /** The folder of Docker's config.json. */
  dockerConfig: string;
  /** Notes that a request met the fault. */
  hit(): void;
}

function saveLogin({ registry, dockerConfig }: Omit<Scene, "hit">, password: string): void {
  const auth = Buffer.from(`${LOGIN.username}:${password}`).toString("base64");
  writeFileSync(join(dockerConfig, "config.json"), JSON.stringify({ auths: { [registry.host]: { auth } } }));
}

/** Puts the registry in good health, in which it wants a login and its tokens last five seconds. */
export async function heal(scene: Omit<Scene, "hit">): Promise<void> {
  Object.assign(scene.registry.options, { auth: LOGIN, hook: undefined, redirectSeconds: undefined });
  saveLogin(scene, LOGIN.password);
  await scene.registry.resume();
}

type Fault = (scene: Scene) => unknown;
type Alter = (usual: Answer & { body: Buffer }, context: Parameters<Hook>[1], scene: Scene) => Answer | "handled";

/** Changes the first `times` answers that carry a range of a blob. */
function altering(alter: Alter, times = Infinity): Fault {
  return (scene) => {
    let left = times;
    scene.registry.options.hook = async (_, context) => {
      const usual = await context.answer();
      if (usual.status !== 206 || left-- <= 0) return usual;
      scene.hit();
      return alter({ ...usual, body: Buffer.from(usual.body as Buffer) }, context, scene);
    };
  };
}

/** Sends the headers and half of the body. */
function halfOf({ status, headers, body }: Parameters<Alter>[0], { response }: Parameters<Alter>[1], reset: boolean) {
  response.writeHead(status, { ...headers, "content-length": body.length });
  response.write(body.subarray(0, body.length >> 1), () => reset && response.socket?.resetAndDestroy());
  return "handled" as const;
}

/** Counts the answers with `status` as hits, and with `bare` sends that in their place. */
function watchFor({ registry, hit }: Scene, status: number, bare?: Answer): void {
  registry.options.hook = async (_, { answer }) => {
    const usual = await answer();
    if (usual.status !== status) return usual;
    hit();
    return bare ?? usual;
  };
}

const page = (status: number): Answer => ({ status, headers: { "content-type": "text/html" }, body: "<h1>Oops</h1>" });

/** Faults under which reads have to go on, with no help from `heal`. */
export const PASSABLE = ["expired token", "rotated password", "expiring redirects", "429", "stall", "flipped byte"];

/** Each lasts until `heal`. */
export const FAULTS: Record<string, Fault> = {
  "expired token": (scene) => {
    scene.registry.expireTokens();
    watchFor(scene, 401);
  },
  "bare 403": altering(() => ({ status: 403 })),
  "rotated password": (scene) => {
    scene.registry.options.auth = { ...LOGIN, password: "second" };
    scene.registry.expireTokens();
    // The registry learns of it first.
    let refusals = 0;
    const hit = () => {
      scene.hit();
      if (++refusals === 5) saveLogin(scene, "second");
    };
    watchFor({ ...scene, hit }, 401);
  },
  "expiring redirects": (scene) => {
    scene.registry.options.redirectSeconds = 0.2;
    watchFor(scene, 307);
  },
  "200 for a range": altering((usual, _, { registry }) => ({
    status: 200,
    body: registry.blobs.get(String(usual.headers?.["docker-content-digest"])),
  })),
  "wrong Content-Range": altering(({ status, body }) => ({
    status,
    headers: { "content-range": `bytes ${2 ** 40}-${2 ** 40 + body.length - 1}/*` },
    body: body.reverse(),
  })),
  "short body": altering((usual) => ({ ...usual, body: usual.body.subarray(0, usual.body.length >> 1) })),
  "web page": altering(() => page(200)),
  "gateway's 404": altering(() => page(404)),
  "429": altering(() => ({ status: 429, headers: { "retry-after": "1" } }), 5),
  "503": altering(() => ({ status: 503 })),
  reset: altering((usual, context) => halfOf(usual, context, true)),
  stall: altering((usual, context) => halfOf(usual, context, false), 2),
  "flipped byte": altering((usual) => {
    usual.body[usual.body.length >> 1] ^= 0x10;
    return usual;
  }, 3),
  // What was kept waiting shows when it is back.
  outage: (scene) => {
    watchFor(scene, 206);
    return scene.registry.stop();
  },
};
