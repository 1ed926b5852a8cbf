// A seal says that a device's cache file held, checked, all that one image refers to. It holds while the file is
// unchanged and the host has not rebooted: before that, even unsynced bytes read back as they were written.
import { fstatSync, readFileSync } from "node:fs";
import { once } from "../../native/library.js";
import type { Entry } from "./entry.js";

const bootId = once(() => readFileSync("/proc/sys/kernel/random/boot_id", "latin1").trim());

function stamp({ files }: Entry): string | undefined {
  if (!files) return undefined;
  const { ino, size, ctimeNs } = fstatSync(files.data, { bigint: true });
  return [bootId(), ino, size, ctimeNs].join(" ");
}

/** The seals of one image's devices, which are kept in its own entry. */
export class Seals {
  readonly #image: Entry;
  readonly #stamps: Record<string, string | undefined>;

  constructor(image: Entry) {
    this.#image = image;
    this.#stamps = JSON.parse(image.read("seals")?.toString() ?? "{}");
  }

  holds(device: Entry): boolean {
    const sealed = this.#stamps[device.stem];
    return sealed !== undefined && sealed === stamp(device);
  }

  add(device: Entry): void {
    this.#stamps[device.stem] = stamp(device);
    this.#image.write("seals", Buffer.from(JSON.stringify(this.#stamps)));
  }
}
