// Adds a start-up pack to an image: from a run that is recorded now, or from an earlier recording.
import { convert } from "../convert/convert.js";
import type { ConvertOptions } from "../convert/options.js";
import { checkPackable, type PackSummary, publishWithPack } from "../convert/pack.js";
import type { Recording } from "../format/recording.js";
import { serveImage } from "../image/open.js";
import { bootstrapLayer, resolveManifest } from "../oci/manifest.js";
import { openSource, openTarget } from "../oci/open.js";
import type { ImageTarget } from "../oci/types.js";
import { removeTemporary, temporary } from "../temporary.js";
import { type RecordOptions, record } from "./record.js";
import { scratchFolder } from "./scratch.js";

/** The options of `convert` apply where the source is an ordinary image. */
export interface OptimizeOptions extends ConvertOptions, RecordOptions {
  /** Use this in place of a run. */
  recording?: Recording | undefined;
  /** Gets the recording as soon as the run is over. */
  onRecorded?: ((recording: Recording) => void) | undefined;
}

/** Publishes `source` as `target` with a start-up pack. Until all has gone well, the target's name is as it was. */
export async function optimize(options: OptimizeOptions): Promise<PackSummary> {
  const target = await openTarget(options.target, options.targetAccess);
  let scratch: string | undefined;
  try {
    const result = await optimizeLazy(options, target);
    if (result) return result;
    scratch = temporary(scratchFolder());
    const converted = `oci:${scratch}:lazy`;
    await convert({ ...options, target: converted });
    return (await optimizeLazy({ ...options, source: converted }, target)) as PackSummary;
  } finally {
    await target.close();
    if (scratch) removeTemporary(scratch);
  }
}

/** Does nothing if the source is an ordinary image. */
async function optimizeLazy(options: OptimizeOptions, target: ImageTarget): Promise<PackSummary | undefined> {
  const { source: reference, sourceAccess: access, cacheDir, cacheLimit } = options;
  const platform = options.platform?.split(",")[0];
  const source = await openSource(reference, access);
  try {
    const resolved = await resolveManifest((digest) => source.readManifest(digest), { platform, preferLazy: true });
    if (!bootstrapLayer(resolved.manifest)) return undefined;
    checkPackable(resolved);
    const manifest = resolved.document.descriptor.digest;
    const image = await serveImage({ origin: { reference, access, manifest }, cacheDir, cacheLimit });
    try {
      const recording = options.recording ?? (await record(image, options));
      options.onRecorded?.(recording);
      return await publishWithPack({ source, resolved, image }, recording, target, options.signal);
    } finally {
      await image.close();
    }
  } finally {
    source.close();
  }
}
