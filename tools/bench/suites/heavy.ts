// Cold starts of programs that read most of their image.
import { IMAGES } from "../catalog.js";
import { START_METRICS, starting } from "../start.js";
import type { Suite } from "../types.js";
import { lazuliUnrecorded, nydusPrefetchingAll, plainPull } from "./cold.js";

const command = (image: string) =>
  IMAGES[image].weights ? IMAGES[image].command : ["sh", "-c", "tar cP /usr | wc -c"];

export const heavy: Suite = {
  id: "heavy",
  title: "Heavy readers",
  images: ["jdk", "model"],
  links: ["lan"],
  contenders: [plainPull, nydusPrefetchingAll, lazuliUnrecorded].map((row) =>
    starting({ ...row, command, defaultOn: ["lan"] }),
  ),
  metrics: START_METRICS,
  ratios: [
    { label: "Nydus v2, prefetch all / Lazuli", value: ({ of }) => of("nydus-all") / of("lazuli") },
    { label: "Plain pull / Lazuli", value: ({ of }) => of("pull") / of("lazuli") },
  ],
};
