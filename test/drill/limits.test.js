import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { LIMITS } from "#src/format/limits.js";
import { MAX_BLOBS } from "#src/format/rafs/layout.js";
import { OVERFLOW_BYTES } from "#src/image/cache/store.js";
import { ATTEMPTS } from "#src/image/fetch/remote.js";
import { MAX_REQUESTS } from "#src/oci/http/pool.js";
import { DEFAULT_DEADLINE_MS } from "#src/oci/http/retry.js";

const UNITS = { s: 1000, KiB: 2 ** 10, MiB: 2 ** 20, GiB: 2 ** 30, TiB: 2 ** 40 };

test("the manual states every limit as the code has it", () => {
  const page = readFileSync(new URL("../../docs/safety.md", import.meta.url), "utf8");
  const stated = [...page.matchAll(/^\| `(\w+)` \| (under )?([\d,]+)(?: (\w+))? \|/gm)].map(
    ([, name, under, digits, unit]) => [name, digits.replaceAll(",", "") * (unit ? UNITS[unit] : 1) - (under ? 1 : 0)],
  );
  const bounds = { DEFAULT_DEADLINE_MS, ATTEMPTS, MAX_REQUESTS, OVERFLOW_BYTES, MAX_BLOBS };
  assert.deepEqual(Object.fromEntries(stated), { ...LIMITS, ...bounds });
});
