import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { fileURLToPath } from "node:url";

const SRC = fileURLToPath(new URL("../../src", import.meta.url));
/** From the top down. "entry" is the program and the library's index; "common" is the other files of src/ itself. */
const LAYERS = "entry cli snapshotter container daemon mount convert image oci format native common".split(" ");

function layerOf(path) {
  if (path.includes("/")) return path.split("/")[0];
  return /^(lazuli|index)\./.test(path) ? "entry" : "common";
}

const files = readdirSync(SRC, { recursive: true }).filter((path) => /\.c?ts$/.test(path));
const imports = files.flatMap((file) =>
  [...readFileSync(join(SRC, file), "utf8").matchAll(/\b(?:from|import)[ (]"([^"]+)"/g)].map(([, name]) => ({
    file,
    name,
  })),
);
const offenders = (isWrong) => imports.filter(isWrong).map(({ file, name }) => `${file} imports ${name}`);

test("every folder of src is a known layer", () => {
  assert.deepEqual(
    files.filter((file) => !LAYERS.includes(layerOf(file))),
    [],
  );
});

test("imports point down the layers", () => {
  assert.ok(imports.length > 0);
  const pointsUp = ({ file, name }) => {
    const target = join(dirname(file), name);
    if (!name.startsWith(".")) return false;
    if (layerOf(file) === "cli" && target === "index.js") return false;
    return LAYERS.indexOf(layerOf(target)) < LAYERS.indexOf(layerOf(file));
  };
  assert.deepEqual(offenders(pointsUp), []);
});

test("only native/ calls foreign functions", () => {
  assert.deepEqual(
    offenders(({ file, name }) => name === "koffi" && layerOf(file) !== "native"),
    [],
  );
});

test("format/ does no I/O", () => {
  assert.deepEqual(
    offenders(({ file, name }) => layerOf(file) === "format" && /^node:(fs|net|http|child_process)/.test(name)),
    [],
  );
});
