// A virtual machine's memory, mapped into this process. The guest may change any byte of it at any time.
import { fstatSync } from "node:fs";
import { LazuliError } from "../../errors.js";
import { type Mapping, mapShared } from "../../native/syscalls.js";

/** A region is seen through views of this size, because a Buffer ends at 4 GiB on Node 20. */
const WINDOW = 2 ** 30;

export interface Region {
  /** Where the guest sees it. Descriptors hold such addresses. */
  guestAddress: number;
  size: number;
  /** Where the hypervisor's process sees it. The rings are named by such addresses. */
  userAddress: number;
  /** Where it starts in its file. */
  fileOffset: number;
}

interface MappedRegion extends Region {
  mapping: Mapping;
  windows: Buffer[];
}

function outside(address: number, length: number): LazuliError {
  return new LazuliError("MALFORMED", `${length} bytes at 0x${address.toString(16)} lie outside guest memory`);
}

export class GuestMemory {
  #regions: MappedRegion[] = [];

  /** Maps each region from the file at the same position in `fds`, which the caller still has to close. */
  constructor(regions: Region[], fds: number[]) {
    try {
      for (const [index, region] of regions.entries()) this.#regions.push(mapRegion(region, fds[index]));
    } catch (error) {
      this.close();
      throw error;
    }
  }

  /** Throws unless the guest has all of this range, which may span neighbouring regions. */
  check(address: number, length: number): void {
    for (let done = 0; done < length; ) {
      const region = this.#regionAt(address + done);
      if (!region) throw outside(address, length);
      done = region.guestAddress + region.size - address;
    }
  }

  read(address: number, into: Buffer, start: number, length: number): void {
    this.#copy(address, into, start, length, false);
  }

  write(address: number, from: Buffer, start: number, length: number): void {
    this.#copy(address, from, start, length, true);
  }

  /** A lasting view of a ring. Touching it after `close` would crash the process. */
  ring(userAddress: number, length: number, alignment: number): ArrayBufferLike {
    for (const region of this.#regions) {
      const offset = userAddress - region.userAddress;
      if (offset < 0 || offset + length > region.size) continue;
      if ((region.fileOffset + offset) % alignment !== 0) throw new LazuliError("MALFORMED", "a ring is not aligned");
      return region.mapping.view(region.fileOffset + offset, length).buffer;
    }
    throw outside(userAddress, length);
  }

  close(): void {
    for (const { mapping } of this.#regions.splice(0)) mapping.unmap();
  }

  #regionAt(address: number): MappedRegion | undefined {
    for (const region of this.#regions) {
      if (address >= region.guestAddress && address < region.guestAddress + region.size) return region;
    }
    return undefined;
  }

  #copy(address: number, ours: Buffer, start: number, length: number, toGuest: boolean): void {
    for (let done = 0; done < length; ) {
      const region = this.#regionAt(address + done);
      if (!region) throw outside(address, length);
      const offset = address + done - region.guestAddress;
      const index = Math.floor(offset / WINDOW);
      const window = region.windows[index];
      const at = offset - index * WINDOW;
      const count = Math.min(length - done, window.length - at);
      if (toGuest) ours.copy(window, at, start + done, start + done + count);
      else window.copy(ours, start + done, at, at + count);
      done += count;
    }
  }
}

function mapRegion(region: Region, fd: number): MappedRegion {
  const { guestAddress, size, userAddress, fileOffset } = region;
  const file = fstatSync(fd);
  // A page past the end of the file would raise SIGBUS when touched.
  const fits = file.isCharacterDevice() || fileOffset + size <= file.size;
  if (size === 0 || !fits || !Number.isSafeInteger(Math.max(guestAddress, userAddress, fileOffset) + size)) {
    throw new LazuliError("MALFORMED", `a memory region of ${size} bytes does not fit its file or its address`);
  }
  // From the file's start, as the offset need not be a multiple of the size of its pages.
  const mapping = mapShared(fd, fileOffset + size);
  const windows = Array.from({ length: Math.ceil(size / WINDOW) }, (_, index) =>
    mapping.view(fileOffset + index * WINDOW, Math.min(WINDOW, size - index * WINDOW)),
  );
  return { ...region, mapping, windows };
}
