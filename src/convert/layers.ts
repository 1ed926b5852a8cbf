// Converts an image's layers to blobs in the target, several at a time.
import { describeError, hasCode, LazuliError } from "../errors.js";
import { MAX_BLOBS } from "../format/rafs/layout.js";
import type { Descriptor, ImageSource, ImageTarget } from "../oci/types.js";
import { type BlobSettings, type BuiltBlob, buildBlob, type StoreBlob } from "./blob.js";
import { type EntryStream, readLayer } from "./decompress.js";
import type { Dictionary } from "./dictionary.js";
import type { ConversionMemory } from "./memory.js";
import type { ConvertOptions, LayerProgress } from "./options.js";
import { WORKERS } from "./pool.js";
import { buildZranBlob, NotIndexable } from "./zran.js";

/** While one layer waits for its source or its target, the others keep the cores busy. */
const LAYERS_AT_ONCE = Math.min(WORKERS + 1, 4);

/** What the steps of one conversion share. */
export interface Conversion {
  options: ConvertOptions;
  settings: BlobSettings;
  source: ImageSource;
  target: ImageTarget;
  dictionary: Dictionary | undefined;
  memory: ConversionMemory;
  note(text: string): void;
}

export interface ConvertedBlob extends BuiltBlob {
  /** The source layers that it stands for. */
  layers: Descriptor[];
}

/** The source layers of each blob. Where there are too many, the top ones share a blob: they change most often. */
function groupLayers(layers: Descriptor[], room: number, { ociRef }: ConvertOptions): Descriptor[][] {
  if (layers.length <= room) return layers.map((layer) => [layer]);
  if (ociRef) {
    throw new LazuliError("LIMIT", `--oci-ref can index ${room} layers, and the image has ${layers.length}`, {
      remedy: "Convert it without --oci-ref.",
    });
  }
  return [...layers.slice(0, room - 1).map((layer) => [layer]), layers.slice(room - 1)];
}

function inLayer(layer: Descriptor, cause: unknown): unknown {
  const isLayersFault = hasCode(cause, "MALFORMED", "DIGEST_MISMATCH", "LIMIT", "UNSUPPORTED");
  if (!(cause instanceof LazuliError && isLayersFault)) return cause;
  const message = cause.message.includes(layer.digest) ? cause.message : `layer ${layer.digest}: ${cause.message}`;
  return new LazuliError(cause.code, message, { remedy: cause.remedy, cause });
}

function report({ options }: Conversion, { digest, size }: Descriptor, state: LayerProgress["state"], read = size) {
  options.onProgress?.({ digest, size, read, state });
}

async function build(conversion: Conversion, layers: Descriptor[], signal: AbortSignal): Promise<BuiltBlob> {
  const { source, target, settings, options, dictionary } = conversion;
  let current = layers[0];

  async function* download(layer: Descriptor): AsyncGenerator<Buffer> {
    current = layer;
    let read = 0;
    for await (const bytes of source.openBlob(layer, signal)) {
      read += bytes.length;
      report(conversion, layer, "converting", read);
      yield bytes;
    }
  }

  const store: StoreBlob = (content) => target.writeBlob(content);
  try {
    if (options.ociRef) {
      // A head start for `keepOriginalLayers`, which tries again and reports any failure.
      const copied = current.mediaType.endsWith("gzip") && target.copyBlob(source, current).catch(() => {});
      try {
        const built = await buildZranBlob(download(current), settings, store, current.digest);
        await copied;
        return built;
      } catch (error) {
        if (!(error instanceof NotIndexable)) throw error;
        conversion.note(`layer ${current.digest} was converted in full, not indexed: ${describeError(error)}`);
      }
    }
    const streams: EntryStream[] = layers.map((layer) => readLayer(download(layer)));
    return await buildBlob(streams, { ...settings, dictionary: dictionary?.chunks }, store);
  } catch (error) {
    throw inLayer(current, error);
  }
}

async function recallOrBuild(
  conversion: Conversion,
  layers: Descriptor[],
  signal: AbortSignal,
): Promise<ConvertedBlob> {
  const { source, target, settings, options, dictionary, memory } = conversion;
  // Knowing a layer's digest is no permission to read it, so a record is for those who could.
  const key = [
    await source.scope(),
    layers.map(({ digest }) => digest),
    settings,
    !!options.ociRef,
    dictionary?.digest,
  ];
  let built = await memory.recall(key);
  if (built && (await target.hasBlob(built.stored.digest))) {
    for (const layer of layers) report(conversion, layer, "remembered");
  } else {
    built = await build(conversion, layers, signal);
    for (const layer of layers) report(conversion, layer, "converted");
    await memory.remember(key, built);
  }
  return { ...built, layers };
}

/** One blob for each layer, in order, as far as a bootstrap can name them. The first failure stops the others. */
export async function convertLayers(conversion: Conversion, layers: Descriptor[]): Promise<ConvertedBlob[]> {
  const room = Math.max(1, MAX_BLOBS - (conversion.dictionary?.blobCount ?? 0));
  const groups = groupLayers(layers, room, conversion.options);
  const nameOf = (group: Descriptor[]) => group.map(({ digest }) => digest).join();
  const sizeOf = (group: Descriptor[]) => group.reduce((sum, { size }) => sum + size, 0);
  // The largest go first, so that none is left to run alone at the end. A repeated layer is converted once.
  const queue = [...new Map(groups.map((group) => [nameOf(group), group])).values()];
  queue.sort((a, b) => sizeOf(a) - sizeOf(b));
  const done = new Map<string, ConvertedBlob>();
  const failure = new AbortController();
  const work = async () => {
    for (let group = queue.pop(); group && !failure.signal.aborted; group = queue.pop()) {
      done.set(nameOf(group), await recallOrBuild(conversion, group, failure.signal));
    }
  };
  await Promise.all(Array.from({ length: LAYERS_AT_ONCE }, () => work().catch((error) => failure.abort(error))));
  failure.signal.throwIfAborted();
  return groups.map((group) => done.get(nameOf(group)) as ConvertedBlob);
}
