import type { PackSummary } from "../convert/pack.js";
import { printable } from "../errors.js";
import { fromByteString } from "../format/tree.js";
import { formatSize } from "../units.js";

const LISTED = 10;

export function describePack(target: string, { descriptor, pages, size, gone }: PackSummary): string {
  const lines = gone.slice(0, LISTED).map((path) => `${fromByteString(path)} was recorded, but is not in this image`);
  if (gone.length > LISTED) lines.push(`and ${gone.length - LISTED} more such files`);
  lines.push(`wrote ${target} (${descriptor.digest}) with a start-up pack of ${formatSize(size)} for ${pages} pages`);
  return lines.map(printable).join("\n");
}
