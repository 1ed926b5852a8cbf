// The drill's schedule. Each round damages the cache and mounts the image. With the disk full, it breaks the registry in
// several ways; then it frees the disk and kills the server again and again.
import { mkdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import type { Driver } from "#src/daemon/types.js";
import { builtFile } from "#src/package.js";
import { type Child, start } from "../testbed/process.js";
import { pick, type Random, seeded, shuffled } from "../testbed/random.js";
import { type Registry, startRegistry } from "../testbed/registry.js";
import { compareFile, WrongBytes } from "./compare.js";
import { Disk } from "./disk.js";
import type { Order } from "./reader-process.js";
import { Readers } from "./readers.js";
import { FAULTS, heal, PASSABLE } from "./registry-faults.js";
import { PROBE, publishSample } from "./sample.js";

export interface DrillOptions {
  seed: number;
  /** At least so many: each fault of the registry comes with one or two. */
  kills: number;
  readers: number;
  /** They take turns. */
  drivers: Driver[];
  /** How long the first outage lasts. */
  outageMs: number;
  /** Ends the drill early. */
  signal: AbortSignal;
  onRound?: (report: Report) => void;
}

export interface Report {
  rounds: number;
  kills: number;
  comparisons: number;
  comparedBytes: number;
  /** What the killed servers had written, to the kernel and to the cache, and the most memory that one had used. */
  serverBytes: number;
  serverMemory: number;
  /** For each fault of the registry, the requests that met it. */
  hits: Record<string, number>;
  /** From a kill to the answer to a read that was made then, with the registry and the disk in order. */
  pausesMs: number[];
  wrong: string[];
  failed: string[];
  hangs: string[];
  /** Servers that ended without being killed. */
  crashes: string[];
}

/** Far past the longest wait that a fault leaves behind, which is a stalled request's 20 s. */
const HANG_MS = 60_000;
const FAULTS_PER_ROUND = 4;
const KILLS_PER_ROUND = 50;
const MOST_WAIT_FOR_HIT_MS = 3000;

class Hang extends Error {}

class Drill {
  readonly report: Report = {
    ...{ rounds: 0, kills: 0, comparisons: 0, comparedBytes: 0, serverBytes: 0, serverMemory: 0 },
    hits: Object.fromEntries(Object.keys(FAULTS).map((name) => [name, 0])),
    ...{ pausesMs: [], wrong: [], failed: [], hangs: [], crashes: [] },
  };
  readonly #options: DrillOptions;
  readonly #random: Random;
  readonly #scene: { registry: Registry; dockerConfig: string };
  readonly #roots: { source: string; mount: string };
  readonly #disk: Disk;
  #readers: Readers | undefined;
  #holder: Child | undefined;
  #killed = 0;
  #faults: string[] = [];
  #outageMs: number;
  /** What is going on, for messages. */
  #step = "the start";

  constructor(options: DrillOptions, dir: string, registry: Registry, disk: Disk) {
    this.#options = options;
    this.#random = seeded(options.seed);
    this.#scene = { registry, dockerConfig: dir };
    this.#roots = { source: join(dir, "source"), mount: join(dir, "mount") };
    this.#disk = disk;
    this.#outageMs = options.outageMs;
  }

  async run(): Promise<void> {
    const { kills, drivers, readers, onRound } = this.#options;
    mkdirSync(this.#roots.mount);
    this.#readers = new Readers(readers, this.#roots.source, this.#random);
    try {
      const references = await publishSample(this.#scene.registry, this.#roots.source, this.#random);
      await heal(this.#scene);
      const rounds = Math.ceil(Math.max(Object.keys(FAULTS).length / FAULTS_PER_ROUND, kills / KILLS_PER_ROUND));
      for (let round = 0; round < rounds; round++) {
        const reference = references[Math.floor(round / drivers.length) % references.length];
        await this.#round(reference, drivers[round % drivers.length], (kills * (round + 1)) / rounds);
        this.report.rounds++;
        onRound?.(this.report);
      }
    } catch (error) {
      this.#note(error, `\n${this.#holder?.log() ?? ""}`);
    } finally {
      this.#readers.close();
      // With both gone, the kernel fails whatever still waits.
      const server = this.#server();
      this.#holder?.process.kill("SIGKILL");
      if (server) process.kill(server, "SIGKILL");
    }
  }

  #note(error: unknown, more = ""): void {
    const list = error instanceof Hang ? "hangs" : error instanceof WrongBytes ? "wrong" : "failed";
    this.report[list].push(`${this.#where()}: ${(error as Error).message}${more}`);
  }

  #where(): string {
    return `round ${this.report.rounds + 1}, ${this.#step}`;
  }

  async #round(reference: string, driver: Driver, killsByItsEnd: number): Promise<void> {
    const [random, disk] = [this.#random, this.#disk];
    this.#step = `mounting with ${driver}`;
    this.#scene.registry.log.length = 0;
    disk.damage(random);
    disk.fill(pick(random, [0, 2 ** 18, 2 ** 22]));
    const flags = ["--driver", driver, "--cache-dir", disk.cacheDir, "--cache-limit", "1G"];
    const holder = start([process.execPath, builtFile("lazuli.cjs"), "mount", reference, this.#roots.mount, ...flags], {
      env: { ...process.env, DOCKER_CONFIG: this.#scene.dockerConfig },
    });
    this.#holder = holder;
    holder.process.stderr?.on("data", (text: string) => {
      const crashes = text.split("\n").filter((line) => /the server (failed|ended(?!.*SIGKILL))/.test(line));
      this.report.crashes.push(...crashes.map((line) => `${this.#where()}: ${line}`));
    });
    await this.#inTime(holder.printed(/^mounted /));
    await this.#tell({ mount: this.#roots.mount });

    for (let i = 0; i < FAULTS_PER_ROUND; i++) {
      if (this.#faults.length === 0) this.#faults = shuffled(random, Object.keys(FAULTS));
      const fault = this.#faults.pop() as string;
      this.#step = `${fault} with ${driver}`;
      await this.#breakRegistry(fault);
    }
    disk.free();
    this.#step = `kills with ${driver}`;
    do {
      await sleep(random(80));
      // Some servers die while they start, or while they answer what the last one left.
      if (random(8) === 0) await this.#kill().then(() => sleep(random(150)));
      const killed = await this.#kill();
      await this.#probe();
      this.report.pausesMs.push(performance.now() - killed);
      // The next kill would free a read that hangs.
      if (random(4) === 0) await this.#tell("settle");
    } while (this.report.kills < killsByItsEnd);

    this.#step = `unmounting with ${driver}`;
    await this.#tell("stop");
    holder.process.kill("SIGTERM");
    const status = await this.#inTime(holder.exited);
    if (status !== 0) throw new Error(`lazuli mount ended with ${status}`);
  }

  /** On a full disk, a new server has to fetch again what the last one held in memory. */
  async #breakRegistry(fault: string): Promise<void> {
    const { hits } = this.report;
    await this.#kill();
    await this.#probe();
    await FAULTS[fault]({ ...this.#scene, hit: () => hits[fault]++ });
    // Half of the faults meet a server that has never seen the registry work. A kill would also end a stall.
    if (this.#random(2) === 0 && fault !== "stall") await this.#kill();
    if (fault === "outage") {
      await sleep(this.#outageMs, undefined, { signal: this.#options.signal });
      this.#outageMs = 1000;
      await this.#scene.registry.resume();
    }
    const [before, patience] = [hits[fault], performance.now() + MOST_WAIT_FOR_HIT_MS];
    while (hits[fault] === before && performance.now() < patience) await sleep(10);
    const [lasting, passable] = [200 + this.#random(400), PASSABLE.includes(fault)];
    await (passable ? this.#tell("settle") : sleep(lasting));
    await heal(this.#scene);
    if (!passable) await this.#tell("settle");
  }

  /** The holder's one child, if it has one. */
  #server(): number | undefined {
    const holder = this.#holder;
    if (!holder || holder.process.exitCode !== null || holder.process.signalCode !== null) return undefined;
    return Number.parseInt(readFileSync(`/proc/${holder.pid}/task/${holder.pid}/children`, "utf8"), 10) || undefined;
  }

  /** Kills the next server that there is, and returns the time. */
  async #kill(): Promise<number> {
    let pid = this.#killed;
    await this.#inTime(
      (this.#holder as Child).until(() => {
        pid = this.#server() ?? this.#killed;
        return pid !== this.#killed;
      }),
    );
    const figure = (file: string, name: string) =>
      Number(new RegExp(`${name}:\\s*(\\d+)`).exec(readFileSync(`/proc/${pid}/${file}`, "utf8"))?.[1] ?? 0);
    this.report.serverBytes += figure("io", "wchar");
    this.report.serverMemory = Math.max(this.report.serverMemory, figure("status", "VmHWM") * 1024);
    process.kill(pid, "SIGKILL");
    this.#killed = pid;
    this.report.kills++;
    return performance.now();
  }

  async #probe(): Promise<void> {
    await this.#inTime(compareFile(this.#roots, PROBE, this.#random).catch((error) => this.#note(error)));
  }

  async #tell(order: Order): Promise<void> {
    const { report } = this;
    for (const tally of await this.#inTime((this.#readers as Readers).tell(order))) {
      report.comparisons += tally.comparisons;
      report.comparedBytes += tally.bytes;
      for (const list of ["wrong", "failed"] as const) {
        report[list].push(...tally[list].map((message) => `${this.#where()}: ${message}`));
      }
    }
  }

  async #inTime<T>(work: Promise<T>): Promise<T> {
    const done = new AbortController();
    const signal = AbortSignal.any([done.signal, this.#options.signal]);
    const late = sleep(HANG_MS, undefined, { signal }).then(
      () => Promise.reject(new Hang(`no answer in ${HANG_MS / 1000} s`)),
      () => Promise.reject(new Error("the drill ran out of time")),
    );
    return Promise.race([work, late]).finally(() => done.abort());
  }
}

/** Runs the drill in the empty folder `dir`, which the caller removes with `removeDir`. It needs root. */
export async function runDrill(dir: string, options: DrillOptions): Promise<Report> {
  const disk = await Disk.mount(join(dir, "disk"));
  const registry = await startRegistry({ redirectSeconds: 5 });
  const drill = new Drill(options, dir, registry, disk);
  await drill.run().finally(() => registry.close());
  return drill.report;
}
