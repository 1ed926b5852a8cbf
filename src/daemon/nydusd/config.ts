// Both generations of nydusd's configuration, as the image to open.
import { resolve } from "node:path";
import { LazuliError } from "../../errors.js";
import type { ImageSpec } from "../../image/types.js";
import type { Log } from "../../log.js";
import type { Backend } from "../../oci/types.js";
import { decodeAuth, readBackend } from "./backend.js";
import { jsonSection, Section } from "./section.js";

/** An image given as nydusd is given one. */
export interface BootstrapSpec extends ImageSpec {
  origin: { bootstrap: string; backend: Backend };
}

interface Settings {
  backend: Backend;
  workDir: string | undefined;
  fill: boolean;
}

const RAFS_TUNING = ["mode", "enable_xattr", "iostats_files", "access_pattern", "latest_read_files"];

/** `source` names the configuration in messages. */
export async function readConfig(text: string, source: string, bootstrap: string, log: Log): Promise<BootstrapSpec> {
  const root = await parse(text, source);
  const version = root.value("version");
  if (version !== undefined && version !== 2) throw root.error("version", "must be 2, without quotes, or absent");
  const { backend, workDir, fill } = version === 2 ? secondGeneration(root) : firstGeneration(root);
  const { unread } = root;
  if (unread.length > 0) log("warn", "unknown keys are ignored, as nydusd does", { source, keys: unread.join(", ") });
  const auth = process.env.IMAGE_PULL_AUTH?.trim();
  if (auth && backend.type === "registry") backend.access.credentials = decodeAuth(auth, "IMAGE_PULL_AUTH");
  return {
    origin: { bootstrap: resolve(bootstrap), backend },
    // A folder of our own, as nydus-snapshotter keeps and removes files in this one.
    cacheDir: workDir && resolve(workDir, "lazuli"),
    fill,
  };
}

async function parse(text: string, source: string): Promise<Section> {
  if (text.trimStart().startsWith("{")) return jsonSection(text, source);
  const toml = await import("smol-toml");
  try {
    return new Section(toml.parse(text.replace(/^\ufeff/, "")), source);
  } catch (error) {
    if (!(error instanceof toml.TomlError)) throw error;
    throw new LazuliError("USAGE", `${source} is neither JSON nor TOML in UTF-8: see line ${error.line}`);
  }
}

function firstGeneration(root: Section): Settings {
  if (root.value("device") === undefined) throw root.error("device", 'is missing, and so is "version": 2');
  root.ignore(...RAFS_TUNING, "digest_validate", "amplify_io", "warmup");
  const device = root.section("device");
  device.ignore("id");
  return {
    backend: readBackend(device.section("backend"), "config"),
    workDir: workDir(device.section("cache"), "config"),
    fill: fills(root.section("fs_prefetch"), true),
  };
}

function secondGeneration(root: Section): Settings {
  root.ignore("id");
  root.refuse("overlay", "external_backends");
  const [cache, rafs] = [root.section("cache"), root.section("rafs")];
  rafs.ignore(...RAFS_TUNING, "validate", "batch_size");
  return {
    backend: readBackend(root.section("backend")),
    workDir: workDir(cache, "filecache"),
    fill: [rafs, cache].map((parent) => fills(parent.section("prefetch"), false)).includes(true),
  };
}

function workDir(cache: Section, settingsKey: string): string | undefined {
  cache.choice("type", ["blobcache", "filecache", "dummycache"]);
  cache.ignore("compressed", "validate");
  const settings = cache.section(settingsKey);
  settings.refuse("enable_encryption");
  settings.ignore("disable_indexed_map", "enable_convergent_encryption", "encryption_key");
  return settings.text("work_dir");
}

function fills(prefetch: Section, allByDefault: boolean): boolean {
  prefetch.ignore("threads", "threads_count", "batch_size", "merging_size", "stream_prefetch");
  prefetch.ignore("bandwidth_rate", "bandwidth_limit");
  const all = prefetch.flag("prefetch_all", allByDefault);
  return prefetch.flag("enable") && all;
}
