import { printable } from "../errors.js";
import { DEFAULT_ADDRESS } from "../snapshotter/defaults.js";
import { type ImageStatus, snapshotterStatus } from "../snapshotter/status.js";
import { formatSize } from "../units.js";
import { defineCommand } from "./command.js";
import { printableJson } from "./json.js";
import { jsonFlag } from "./shared-flags.js";

const seconds = (ms: number) => `${(ms / 1000).toFixed(2)} s`;

function describe({ namespace, name, lazy, why, mount, stats, holders }: ImageStatus): string {
  const rows = [
    ["lazy", lazy ? `yes (${why}), ${mount ? `mounted with ${mount.driver}` : "not mounted"}` : `no: ${why}`],
  ];
  if (stats) {
    const { localBytes, totalBytes, fetchedBytes, requests, failedFetches, waitedMs, slowest } = stats;
    const share = totalBytes > 0 ? Math.floor((100 * localBytes) / totalBytes) : 100;
    const longest = slowest.slice(0, 3).map((file) => `${file.path} (${seconds(file.waitedMs)})`);
    rows.push(
      ["local", `${share}%, ${formatSize(localBytes)} of ${formatSize(totalBytes)}`],
      [
        "fetched",
        `${formatSize(fetchedBytes)} in ${requests} requests${failedFetches ? `, ${failedFetches} failed` : ""}`,
      ],
      ["waited", seconds(waitedMs) + (longest.length > 0 ? `, longest for ${longest.join(", ")}` : "")],
    );
  }
  rows.push(["held by", holders.map((key) => key.replace(/^([\da-f]{12})[\da-f]{52}$/, "$1")).join(", ") || "nothing"]);
  const lines = [`${name} (namespace ${namespace})`, ...rows.map(([label, text]) => `  ${label.padEnd(8)} ${text}`)];
  return lines.map(printable).join("\n");
}

export default defineCommand({
  flags: {
    address: { value: "SOCKET", help: `The snapshotter's socket (default: ${DEFAULT_ADDRESS})` },
    ...jsonFlag,
  },
  async run(values) {
    const status = await snapshotterStatus(values.address);
    if (values.json) console.log(printableJson(status, 2));
    else console.log(status.images.map(describe).join("\n\n") || "The snapshotter holds no image.");
  },
});
