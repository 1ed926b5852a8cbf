// Guessed units wait here as they came, and are decoded when they are read, the image is idle or room runs out.
// On a fast link, decoding every guess at once would take longer than the waits that guessing saves.
import type { Device } from "../device.js";
import { MemoryBudget } from "../memory-budget.js";
import { SLICE_MS } from "../pacer.js";
import type { Transfer } from "./transfer.js";

const budget = new MemoryBudget(32 * 2 ** 20);

export class Shelf {
  readonly #units = new Map<Device, Map<number, { transfer: Transfer; stored: Buffer }>>();

  has(device: Device, unit: number): boolean {
    return this.#units.get(device)?.has(unit) ?? false;
  }

  add(transfer: Transfer, unit: number, stored: Buffer): void {
    const { device } = transfer;
    this.#remove(device, unit);
    this.#units.set(device, (this.#units.get(device) ?? new Map()).set(unit, { transfer, stored }));
    budget.add(stored, () => this.take(device, unit));
  }

  #remove(device: Device, unit: number) {
    const units = this.#units.get(device);
    const shelved = units?.get(unit);
    if (shelved) budget.remove(shelved.stored);
    if (units?.delete(unit) && units.size === 0) this.#units.delete(device);
    return shelved;
  }

  /** Decodes and stores the unit, if it is here. Returns whether it was, and was right. */
  take(device: Device, unit: number): boolean {
    const shelved = this.#remove(device, unit);
    return shelved?.transfer.land(unit, shelved.stored) ?? false;
  }

  /** Stores units for a slice of time. Returns whether any are left. */
  takeSome(): boolean {
    const deadline = performance.now() + SLICE_MS;
    for (const [device, units] of this.#units) {
      for (const unit of units.keys()) {
        if (performance.now() > deadline) return true;
        this.take(device, unit);
      }
    }
    return false;
  }

  clear(): void {
    for (const [device, units] of this.#units) for (const unit of units.keys()) this.#remove(device, unit);
  }
}
