// Turns the kernel's readahead on an EROFS mount off and on. Where /sys is read-only it stays on, which is only slower.
import { readdirSync, readFileSync, writeFileSync } from "node:fs";

/** A `read_ahead_kb` file, and what it held. */
export interface Readahead {
  file: string;
  kilobytes: number;
}

const BACKINGS = "/sys/class/bdi";
const DEFAULT_KILOBYTES = 128;

/**
 * Call this before making an EROFS mount of files, and the result after it. Nothing ties such a mount to its settings
 * in /sys but that they appear with it, so if another mount was made meanwhile there is no answer.
 */
export function watchForSettings(): () => string | undefined {
  const list = () => {
    try {
      return readdirSync(BACKINGS).filter((name) => name.startsWith("erofs-"));
    } catch {
      return [];
    }
  };
  const before = new Set(list());
  return () => {
    const added = list().filter((name) => !before.has(name));
    return added.length === 1 ? `${BACKINGS}/${added[0]}` : undefined;
  };
}

/** `settings` is the folder in /sys of a mount or of its block device. */
export function stopReadahead(settings: string): Readahead | undefined {
  try {
    const file = `${settings}/read_ahead_kb`;
    const kilobytes = Number(readFileSync(file, "latin1"));
    writeFileSync(file, "0");
    // A loop device keeps its setting from one use to the next.
    return { file, kilobytes: kilobytes || DEFAULT_KILOBYTES };
  } catch {
    return undefined;
  }
}

export function restoreReadahead({ file, kilobytes }: Readahead): void {
  try {
    writeFileSync(file, String(kilobytes), { flag: "r+" });
  } catch {
    // The mount has ended.
  }
}
