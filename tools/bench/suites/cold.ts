// Cold start: from a reference and an empty cache to the command's exit.
import { IMAGES, LINKS, type LinkName, MAIN_IMAGES } from "../catalog.js";
import { lazuliImage, lazuliMount, lazuliZran, recorded } from "../contenders/lazuli.js";
import { nydusd, nydusHinted, nydusImage, nydusSmallChunks, nydusSnapshotter, nydusZran } from "../contenders/nydus.js";
import { nydus3, nydus3Image, nydus3SmallGroups, traced } from "../contenders/nydus3.js";
import { estargz, estargzOptimized, stargzSnapshotter } from "../contenders/stargz.js";
import { byChroot, byContainerd, type Launcher } from "../launch.js";
import { START_METRICS, type Starter, starting } from "../start.js";
import type { Cell, Suite } from "../types.js";
import { original, type Variant } from "../variants.js";

const ALL: LinkName[] = ["slow", "wan", "lan"];

/** A peer runs by default on the links where it is the fastest of its group for some image. */
function row(id: string, label: string, variant: Variant, launcher: Launcher, defaultOn = ALL): Starter {
  return { id, label, variant, launcher, defaultOn };
}

const [fanotify, replaying] = [nydus3("fanotify"), nydus3("fuse", { prefetch: true })].map(byChroot);
const stargz = byContainerd(stargzSnapshotter);
const lazuli = byChroot(lazuliMount());

export const plainPull = row("pull", "Plain pull †", original, byContainerd(), ["wan", "lan"]);
export const nydus = row("nydus", "Nydus v2, prefetch off", nydusImage, byChroot(nydusd()), ["wan", "lan"]);
export const nydusPrefetchingAll = row(
  "nydus-all",
  "Nydus v2, prefetch all",
  nydusImage,
  byChroot(nydusd({ prefetch: "all" })),
  [],
);
export const hintedSnapshotter = row(
  "nydus-snapshotter",
  "nydus-snapshotter, hints †",
  nydusHinted,
  byContainerd(nydusSnapshotter),
  [],
);
export const lazuliUnrecorded = row("lazuli", "Lazuli", lazuliImage, lazuli);

const unrecordedPeers = [
  nydus,
  row("nydus-256k", "Nydus v2, 256 KiB chunks", nydusSmallChunks, byChroot(nydusd({ amplify: 1 << 18 })), ["slow"]),
  nydusPrefetchingAll,
  row("v3", "Nydus v3, fanotify", nydus3Image, fanotify, ["wan", "lan"]),
  row("v3-1m", "Nydus v3, 1 MiB groups", nydus3SmallGroups, fanotify, ["slow", "wan"]),
  row("estargz", "eStargz †", estargz, stargz, []),
  row("nydus-zran", "Nydus v2 ZRAN", nydusZran, byChroot(nydusd())),
];

const recordedPeers = [
  row("nydus-hints", "Nydus v2, hints", nydusHinted, byChroot(nydusd({ prefetch: "hints" })), ["lan"]),
  hintedSnapshotter,
  row("v3-traced", "Nydus v3, traced", traced(nydus3Image), replaying, []),
  row("v3-1m-traced", "Nydus v3, traced, 1 MiB groups", traced(nydus3SmallGroups), replaying),
  row("estargz-optimized", "eStargz, optimized †", estargzOptimized, stargz, ["slow"]),
];

const otherCommand = (starter: Starter): Starter => ({
  ...starter,
  id: `${starter.id}-other`,
  label: `${starter.label}, another command`,
  defaultOn: ["wan"],
  command: (image) => IMAGES[image].otherCommand ?? ["apt-get", "--version"],
});
const lazuliRecorded = row("lazuli-recorded", "Lazuli, recorded", recorded(lazuliImage), lazuli);

const ours = [
  lazuliUnrecorded,
  row("lazuli-zran", "Lazuli ZRAN", lazuliZran, lazuli),
  lazuliRecorded,
  row("lazuli-zran-recorded", "Lazuli ZRAN, recorded", recorded(lazuliZran), lazuli),
  otherCommand(lazuliUnrecorded),
  otherCommand(lazuliRecorded),
];

export const UNRECORDED_PEERS = unrecordedPeers.map(({ id }) => id);
export const RECORDED_PEERS = recordedPeers.map(({ id }) => id);

/** All that a recorded start downloads stands in for its pack. */
const packSeconds = ({ of, link }: Cell) => (8 * of("lazuli-recorded", "megabytes")) / LINKS[link].megabits;

export const cold: Suite = {
  id: "cold",
  title: "Cold start",
  images: MAIN_IMAGES,
  links: ALL,
  contenders: [plainPull, ...unrecordedPeers, ...recordedPeers, ...ours].map(starting),
  metrics: START_METRICS,
  ratios: [
    {
      label: "Fastest peer / Lazuli recorded",
      value: ({ of, best }) => best([...UNRECORDED_PEERS, ...RECORDED_PEERS]) / of("lazuli-recorded"),
    },
    { label: "Fastest unrecorded peer / Lazuli", value: ({ of, best }) => best(UNRECORDED_PEERS) / of("lazuli") },
    { label: "Nydus v2 ZRAN / Lazuli ZRAN", value: ({ of }) => of("nydus-zran") / of("lazuli-zran") },
    { label: "Plain pull / Lazuli recorded", value: ({ of }) => of("pull") / of("lazuli-recorded") },
    { label: "Recorded: ZRAN / native", value: ({ of }) => of("lazuli-zran-recorded") / of("lazuli-recorded") },
    {
      label: "Another command: (unrecorded + pack) / recorded",
      value: (cell) => (cell.of("lazuli-other") + packSeconds(cell)) / cell.of("lazuli-recorded-other"),
    },
  ],
};
