// What goes on behind a mounted image's reads, and when: validation, guesses, hints, sealing, and giving memory back.
import { setImmediate as nextTurn, setTimeout as sleep } from "node:timers/promises";
import { describeError, type LazuliError } from "../errors.js";
import { readTree } from "../format/rafs/reader.js";
import type { DeviceRange } from "../format/rafs/view.js";
import { keepHeapSmall, retiredBuffer } from "../native/memory.js";
import { Blocks } from "./blocks.js";
import type { About } from "./cache/manage.js";
import type { Seals } from "./cache/seal.js";
import type { Device } from "./device.js";
import { RANK } from "./fetch/rank.js";
import type { Scheduler } from "./fetch/scheduler.js";
import type { FileMap } from "./file-map.js";
import { Guesser } from "./guess/guesser.js";
import { dataOf, hintedInodes, tableHints } from "./hints.js";
import type { ImageParts } from "./image.js";
import type { Replay } from "./pack/replay.js";
import { settle } from "./pending.js";
import { persist, Survey, type Surveyed } from "./survey.js";

const TICK_MS = 500;
const TICKS_UNTIL_REST = 4;
const SHARES_PER_TICK = 4000;
/** After the pack has landed, the start has the machine to itself for at most this long. */
const START_MS = 3000;
/** Some 300,000 files. */
const HUGE_TREE = 32 * 2 ** 20;
const AROUND_STRAYS = 256 * 1024;
const REPORT_MS = 2000;

export interface UpkeepParts extends ImageParts {
  devices: Device[];
  scheduler: Scheduler;
  seals: Seals;
  replay: Replay | undefined;
  onRest(): void;
}

export class Upkeep {
  readonly #parts: UpkeepParts;
  readonly #survey: Survey;
  #serving = false;
  #guesser: Guesser | undefined;
  #timer: NodeJS.Timeout | undefined;
  #quietTicks = 0;
  #sealing: Promise<void> = Promise.resolve();
  /** Jobs that need the survey's result to stay in memory. */
  #jobs = 0;

  constructor(parts: UpkeepParts) {
    this.#parts = parts;
    this.#survey = new Survey(parts);
  }

  get failure(): LazuliError | undefined {
    return this.#survey.defect;
  }

  /** Resolves when the tree may be mounted. */
  async start(): Promise<void> {
    const { layout, scheduler, replay, pack, remote } = this.#parts;
    this.#serving = true;
    if (layout.treeSize > HUGE_TREE) keepHeapSmall();
    const atHand = this.#survey.atHand;
    if (layout.translated) {
      await scheduler.wish({ ranges: [{ device: 0, offset: 0, length: layout.treeSize }], rank: RANK.tree });
    } else if (atHand && !this.#survey.validated) await this.#survey.run();
    this.#inBackground(async () => {
      if (replay) {
        await pack?.ended;
        await Promise.race([replay.ended, sleep(START_MS, undefined, { signal: remote.signal, ref: false })]);
      } else if (!atHand) {
        this.#guessing.guessEntryPoint(this.#parts.readConfig()).catch(() => {});
      }
      this.introduce();
      if (!this.#survey.validated) await this.#survey.run();
      await this.#fetchHints();
      if (this.#parts.spec.fill) await this.#fill();
    });
  }

  /** Gives the image its row in the cache's listing. */
  introduce(): void {
    const { name, manifest, entry, devices, pack } = this.#parts;
    // Only a mount knows of the pack, so a reader leaves the row that is there.
    if (!this.#serving && entry.read("about")) return;
    const items = [...devices.map(({ origin }) => origin.entry.name), ...(pack ? [pack.entryName] : [])];
    const about: About = { name, digest: manifest?.descriptor.digest, items };
    entry.write("about", Buffer.from(JSON.stringify(about)));
  }

  #inBackground(job: () => Promise<unknown>): void {
    const { remote, log, name } = this.#parts;
    this.#jobs++;
    job()
      .catch((error) => {
        if (remote.signal.aborted || this.failure) return;
        log("warn", "background work stopped", { image: name, cause: describeError(error) });
      })
      .finally(() => {
        this.#jobs--;
        this.noteActivity();
      });
  }

  get #guessing(): Guesser {
    this.#guesser ??= new Guesser(this.#parts, this.#survey);
    return this.#guesser;
  }

  /** The program has used something that came over the network, or waits for it. */
  noteFirstUse(device: number, offset: number, length: number): void {
    if (!this.#serving) return;
    const { replay, scheduler } = this.#parts;
    if (replay?.active) {
      // Strays come in clusters. Proper guesses would need the whole tree, which is not worth it for a few.
      const start = Math.max(0, offset - AROUND_STRAYS);
      const ranges = [{ device, offset: start, length: offset + AROUND_STRAYS - start }];
      scheduler.wish({ ranges, rank: RANK.guess, kind: "likely" });
      return;
    }
    // A guess that goes wrong costs time at most, and a read of the same bytes reports the cause.
    this.#guessing.note({ device, offset, length }).catch(() => {});
  }

  async #fetchHints(): Promise<void> {
    const { spec, layout, devices } = this.#parts;
    const blocks = new Blocks(layout.treeSize, (offset, into) => devices[0].read(offset, into));
    const listed = await settle(() => tableHints(readTree(blocks.source), this.#parts));
    if (listed.length === 0 && !spec.prefetchPaths?.length) return;
    const { tree } = await this.#survey.run();
    const inodes = await settle(() => hintedInodes(tree, this.#parts));
    await this.#fetchAll(() => dataOf(tree, inodes), RANK.hint);
  }

  async #fill(): Promise<void> {
    const { devices, remote, log, name, cache } = this.#parts;
    const whole = () => devices.every(({ sealed }) => sealed);
    await persist(remote.signal, async () => {
      if (whole()) return true;
      const surveyed = await this.#survey.run();
      const ranges = function* () {
        // In stored order, so that requests are long.
        for (let device = 1; device < devices.length; device++) yield* surveyed.files.onDevice(device);
      };
      await Promise.allSettled([this.#parts.readConfig(), ...devices.map((device) => device.loadTable())]);
      await this.#fetchAll(ranges, RANK.fill);
      await this.#seal(surveyed, true);
      return whole() || cache.space.full;
    });
    if (whole()) log("info", "the whole image is in the cache", { image: name });
    else log("warn", "the image does not fit in the cache, so it still needs its registry", { image: name });
  }

  /** Fetches `ranges` behind everything else, however long that takes, unless the cache has no room for them. */
  #fetchAll(ranges: () => Iterable<DeviceRange>, rank: number): Promise<void> {
    const { scheduler, remote, cache } = this.#parts;
    const stop = () => cache.space.full;
    return persist(remote.signal, async () => (await scheduler.wish({ ranges: ranges(), rank, stop })) || stop());
  }

  /** Seals the devices that hold all that the tree refers to. */
  #seal({ files }: Surveyed, exhaustive = false): Promise<void> {
    const { devices, seals, layout } = this.#parts;
    const sealAll = async () => {
      for (const [index, device] of devices.entries()) {
        const { entry } = device.origin;
        if (seals.holds(entry)) continue;
        const ranges = () => (index === 0 ? [{ offset: 0, length: layout.treeSize }] : files.onDevice(index));
        if (!exhaustive && !device.seemsToHold(ranges())) continue;
        if (!(await device.verify(ranges(), { exhaustive }))) continue;
        seals.add(entry);
        device.sealed = true;
      }
    };
    this.#sealing = this.#sealing.then(sealAll, sealAll);
    return this.#sealing;
  }

  /** The map of files, if it can be had without a long wait. */
  async filesSoon(): Promise<FileMap | undefined> {
    this.noteActivity();
    const patience = new AbortController();
    const timeout = sleep(REPORT_MS, undefined, { signal: patience.signal });
    const surveyed = await Promise.race([this.#survey.run(), timeout]).catch(() => undefined);
    patience.abort();
    return surveyed?.files;
  }

  noteActivity(): void {
    this.#quietTicks = 0;
    if (this.#timer || this.#parts.remote.signal.aborted) return;
    this.#timer = setInterval(() => this.#tick(), TICK_MS).unref();
  }

  /** Goes on only while no read does. */
  async #storeGuesses(): Promise<void> {
    while (this.#quietTicks > 0 && this.#parts.scheduler.requests.shelf.takeSome()) await nextTurn();
  }

  #tick(): void {
    const { devices, scheduler, seals, cache, onRest } = this.#parts;
    // Sharing can wait for a lull, unless there is none.
    const share = this.#quietTicks > 0 ? SHARES_PER_TICK : SHARES_PER_TICK / 20;
    const sharing = devices.some((device) => device.share(share));
    if (scheduler.requests.count > 0) this.#quietTicks = 0;
    if (this.#quietTicks === 1) this.#storeGuesses().catch(() => {});
    if (++this.#quietTicks < TICKS_UNTIL_REST || sharing) return;
    clearInterval(this.#timer);
    this.#timer = undefined;
    const rest = async () => {
      const open = devices.some(({ origin }) => !seals.holds(origin.entry) && origin.entry.dataBytes > 0);
      if (this.#serving && open && this.#survey.atHand) await this.#seal(await this.#survey.run());
      if (this.#timer || this.#jobs > 0) return;
      this.#guesser = undefined;
      for (const part of [scheduler, this.#survey, cache, ...devices]) part.rest();
      onRest();
      retiredBuffer(this.#parts.layout.treeSize);
    };
    rest().catch(() => {});
  }

  async close(): Promise<void> {
    clearInterval(this.#timer);
    const { result } = this.#survey;
    await (result && this.#serving ? this.#seal(result) : this.#sealing).catch(() => {});
    for (const device of this.#parts.devices) device.share(Infinity);
  }
}
