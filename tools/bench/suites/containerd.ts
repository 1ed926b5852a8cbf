// From `ctr images pull` to the container's exit, through remote snapshotters.
import { MAIN_IMAGES } from "../catalog.js";
import { lazuliImage, lazuliSnapshotter, recorded } from "../contenders/lazuli.js";
import { byContainerd } from "../launch.js";
import { START_METRICS, type Starter, starting } from "../start.js";
import type { Suite } from "../types.js";
import { original } from "../variants.js";
import { hintedSnapshotter, plainPull } from "./cold.js";

const launcher = byContainerd(lazuliSnapshotter);

// Ordinary images run on the fastest link, where the snapshotter's share of the time is largest.
const starters: Starter[] = [
  { ...hintedSnapshotter, label: "nydus-snapshotter, hints", defaultOn: ["wan"] },
  { id: "lazuli-recorded", label: "Lazuli, recorded", variant: recorded(lazuliImage), launcher, defaultOn: ["wan"] },
  { ...plainPull, label: "overlayfs, ordinary image", defaultOn: ["lan"] },
  { id: "lazuli-ordinary", label: "Lazuli, ordinary image", variant: original, launcher, defaultOn: ["lan"] },
];

export const containerd: Suite = {
  id: "containerd",
  title: "Through containerd",
  images: MAIN_IMAGES,
  links: ["wan", "lan"],
  contenders: starters.map(starting),
  metrics: START_METRICS,
  ratios: [
    {
      label: "nydus-snapshotter / Lazuli recorded",
      value: ({ of }) => of("nydus-snapshotter") / of("lazuli-recorded"),
    },
    { label: "Ordinary image: overlayfs / Lazuli", value: ({ of }) => of("pull") / of("lazuli-ordinary") },
  ],
};
