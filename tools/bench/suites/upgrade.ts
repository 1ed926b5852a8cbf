// An unrecorded start of a rebuilt image, with and without the cache that its last version left.
import { IMAGES } from "../catalog.js";
import { START_METRICS, timeStart } from "../start.js";
import type { Contender, Suite } from "../types.js";
import { preload, prepared, readManifest } from "../variants.js";
import { lazuliUnrecorded } from "./cold.js";

const { variant, launcher } = lazuliUnrecorded;

function upgrading(id: string, label: string, afterLastVersion: boolean): Contender {
  return {
    id,
    label,
    async prepare(bench, image) {
      const next = `${image}-next`;
      const [lastName, nextName] = [await prepared(bench, image, variant), await prepared(bench, next, variant)];
      const dataLayers = (await readManifest(bench, next, variant))?.layers.slice(0, -1) ?? [];
      return async (dir, link) => {
        const start = async (each: string, name: string) => {
          await preload(bench, each, variant);
          return timeStart(bench, await launcher(bench, dir), link, name, IMAGES[each].command);
        };
        if (afterLastVersion) await start(image, lastName);
        const { figures, requests } = await start(next, nextName);
        const forData = requests.filter(({ line }) => dataLayers.some(({ digest }) => line.endsWith(digest)));
        return { ...figures, data: forData.reduce((sum, { bytes }) => sum + bytes, 0) / 1e6 };
      };
    },
  };
}

export const upgrade: Suite = {
  id: "upgrade",
  title: "The next version of an image",
  images: ["python"],
  links: ["wan"],
  contenders: [
    upgrading("lazuli", "Lazuli, empty cache", false),
    upgrading("lazuli-after", "Lazuli, after the last version", true),
  ],
  metrics: { ...START_METRICS, data: "MB of file data downloaded" },
  ratios: [
    {
      label: "File data: empty cache / after the last version",
      value: ({ of }) => of("lazuli", "data") / of("lazuli-after", "data"),
    },
  ],
};
