// Shows how a conversion goes: a bar for each layer on a terminal, and a line for each finished layer elsewhere.
import type { LayerProgress } from "../convert/options.js";
import { printable } from "../errors.js";
import { formatSize } from "../units.js";

const REDRAW_MS = 100;
const BAR_WIDTH = 30;

const label = ({ digest }: LayerProgress) => digest.split(":")[1].slice(0, 12);

function bar(layer: LayerProgress): string {
  const filled = "=".repeat(Math.min(BAR_WIDTH, Math.round((BAR_WIDTH * layer.read) / (layer.size || 1))));
  return `${label(layer)} [${filled.padEnd(BAR_WIDTH)}] ${formatSize(layer.read)} of ${formatSize(layer.size)}`;
}

export function layerProgress(out: NodeJS.WriteStream) {
  const running = new Map<string, LayerProgress>();
  let barsShown = 0;
  let drawnAt = 0;

  /** Puts `line`, which stays, above the bars. */
  function draw(line = ""): void {
    const bars = [...running.values()].map((layer) => `${bar(layer).slice(0, (out.columns || 80) - 1)}\n`);
    out.write(`${barsShown > 0 ? `\x1b[${barsShown}A\x1b[J` : ""}${line}${bars.join("")}`);
    barsShown = bars.length;
    drawnAt = Date.now();
  }

  return {
    onNote: (note: string) => draw(`note: ${printable(note)}\n`),
    onProgress(layer: LayerProgress): void {
      if (layer.state !== "converting") {
        running.delete(layer.digest);
        draw(`${label(layer)} ${layer.state === "converted" ? "" : "already "}converted (${formatSize(layer.size)})\n`);
      } else if (out.isTTY) {
        if (layer.read < layer.size) running.set(layer.digest, layer);
        else running.delete(layer.digest);
        if (Date.now() - drawnAt >= REDRAW_MS) draw();
      }
    },
  };
}
