// Prometheus metrics, in its text format.
import { once } from "node:events";
import { createServer, type Server } from "node:http";
import { LazuliError } from "../errors.js";
import type { ImageStats } from "../image/types.js";
import type { Parts } from "./skipped.js";
import type { Snapshotter } from "./snapshotter.js";

type Sample = [labels: Record<string, string>, value: number];

const IMAGE_METRICS: [name: string, help: string, read: (stats: ImageStats) => number][] = [
  ["fetched_bytes_total", "Bytes fetched from the registry.", (stats) => stats.fetchedBytes],
  ["requests_total", "Requests to the registry.", (stats) => stats.requests],
  ["failed_fetches_total", "Fetches that were given up.", (stats) => stats.failedFetches],
  ["wait_seconds_total", "Time during which a read waited for the network.", (stats) => stats.waitedMs / 1000],
  ["reads_total", "Reads answered.", (stats) => stats.reads],
  ["misses_total", "Reads that had to wait.", (stats) => stats.misses],
  ["local_bytes", "File data in the cache.", (stats) => stats.localBytes],
  ["size_bytes", "File data in the image.", (stats) => stats.totalBytes],
];

function family(name: string, help: string, samples: Sample[]): string {
  const escaped = (text: string) => text.replace(/["\\]/g, "\\$&").replaceAll("\n", "\\n");
  const lines = samples.map(([labels, value]) => {
    const pairs = Object.entries(labels).map(([label, text]) => `${label}="${escaped(text)}"`);
    return `lazuli_${name}{${pairs.join(",")}} ${value}\n`;
  });
  const type = name.endsWith("_total") ? "counter" : "gauge";
  return `# HELP lazuli_${name} ${help}\n# TYPE lazuli_${name} ${type}\n${lines.join("")}`;
}

export class Metrics {
  readonly #calls = new Map<string, { count: number; failures: number; seconds: number }>();
  readonly #parts: Parts;
  readonly #snapshotter: Snapshotter;

  constructor(parts: Parts, snapshotter: Snapshotter) {
    this.#parts = parts;
    this.#snapshotter = snapshotter;
  }

  countCall(method: string, milliseconds: number, failed: boolean): void {
    const totals = this.#calls.get(method) ?? { count: 0, failures: 0, seconds: 0 };
    this.#calls.set(method, totals);
    totals.count++;
    totals.failures += Number(failed);
    totals.seconds += milliseconds / 1000;
  }

  async render(): Promise<string> {
    const { images, store } = this.#parts;
    const rows = await Promise.all(
      images.all().map(async (image) => ({
        labels: { namespace: image.namespace, image: image.reference, id: image.id },
        stats: await images.stats(image),
        holders: this.#snapshotter.holders(image).length,
      })),
    );
    const calls = (total: "count" | "failures" | "seconds") =>
      [...this.#calls].map(([method, totals]): Sample => [{ method }, totals[total]]);
    const kinds = store.all().map(({ kind, skipped }) => (skipped ? "skipped" : kind));
    const snapshots = ["active", "view", "committed", "skipped"].map(
      (kind): Sample => [{ kind }, kinds.filter((each) => each === kind).length],
    );
    const holders = rows.map(({ labels, holders }): Sample => [labels, holders]);
    return [
      ...IMAGE_METRICS.map(([name, help, read]) => {
        const samples = rows.flatMap(({ labels, stats }): Sample[] => (stats ? [[labels, read(stats)]] : []));
        return family(`image_${name}`, help, samples);
      }),
      family("image_holders", "Containers and views that stand on the image.", holders),
      family("snapshots", "Snapshots, by kind.", snapshots),
      family("calls_total", "gRPC calls answered.", calls("count")),
      family("call_failures_total", "gRPC calls that failed.", calls("failures")),
      family("call_seconds_total", "Time spent in gRPC calls.", calls("seconds")),
    ].join("");
  }

  /** Serves /metrics on `HOST:PORT`. The host must be given, so that nobody listens on every interface by accident. */
  async listen(address: string): Promise<Server> {
    const match = /^(?:\[([^\]]+)\]|([^:]+)):(\d{1,5})$/.exec(address.trim());
    if (!match)
      throw new LazuliError("USAGE", `the metrics address "${address}" is not HOST:PORT, as in 127.0.0.1:9110`);
    const server = createServer((request, response) => {
      if (request.url?.split("?")[0] !== "/metrics") response.writeHead(404).end();
      else {
        const send = (text: string) => response.setHeader("content-type", "text/plain; version=0.0.4").end(text);
        this.render().then(send, () => response.writeHead(500).end());
      }
    });
    await once(server.listen(Number(match[3]), match[1] ?? match[2]), "listening");
    return server;
  }
}
