// The command lines of Nydus, through launchers that were copied elsewhere.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { createReadStream, createWriteStream, mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { rename } from "node:fs/promises";
import { join } from "node:path";
import { pipeline } from "node:stream/promises";
import { after, before, describe, test } from "node:test";
import { gzipSync } from "node:zlib";
import { loadTree } from "#src/format/rafs/load.js";
import { inlinedBootstrap } from "#src/format/rafs/sections.js";
import { sha256Hex } from "#src/native/digest.js";
import { run, start } from "#tools/testbed/process.js";
import { mountsUnder, removeDir, tempDir } from "#tools/testbed/scratch.js";
import { LAZULI } from "../support/cli.js";
import { needs } from "../support/needs.js";
import { assertSameTree, describeTree } from "../support/tree.js";
import { extract } from "./extract.js";
import { unpackFixtures } from "./fixtures.js";
import { SAMPLE, SAMPLE_LAYERS, sampleTar, writeSampleImage } from "./sample.js";

const dir = tempDir();
after(() => removeDir(dir));
const fixtures = unpackFixtures(dir);
const source = writeSampleImage(join(dir, "source"));
const tars = SAMPLE_LAYERS.map(sampleTar);

const bin = join(dir, "it's elsewhere");
const launchers = execFileSync(LAZULI[0], [LAZULI[1], "link", join(dir, "links")], { encoding: "utf8" });
execFileSync("install", ["-D", "-t", bin, ...launchers.trim().split("\n")]);

/** A folder of its own, in which command lines run as typed. A launcher finds Node with no help from PATH. */
function workspace(files = {}) {
  const cwd = tempDir(dir);
  const env = { PATH: "/usr/bin:/bin", LAZULI_CACHE_DIR: join(cwd, "cache") };
  const at = (name) => join(cwd, name);
  const argv = (line) => {
    const [program, ...args] = line.split(" ");
    return [...(program === "lazuli" ? LAZULI : [join(bin, program)]), ...args];
  };
  for (const [name, content] of Object.entries(files)) writeFileSync(at(name), content);
  return {
    at,
    sh: (line, { input = "", ...more } = {}) => run(argv(line), { cwd, env: { ...env, ...more }, input }),
    start: (line) => start(argv(line), { cwd, env }),
    json: (name) => JSON.parse(readFileSync(at(name))),
  };
}

describe("trees", { ...needs("root", "fuse", "umoci"), timeout: 60_000, concurrency: 2 }, () => {
  const rootfs = join(dir, "bundle/rootfs");
  let expected;
  before(async () => {
    await run(["umoci", "unpack", "--image", source.replace("oci:", ""), join(dir, "bundle")]);
    expected = await describeTree(rootfs);
  });

  async function assertUnpacks({ sh, at }, args) {
    await sh(`nydus-image unpack ${args} --output tree.tar`);
    await extract(at("tree.tar"), at("tree"));
    await assertSameTree(at("tree"), expected);
  }

  const packs = {
    v6: "--whiteout-spec none --fs-version 6 --type tar-rafs --blob-inline-meta --features blob-toc",
    v5: "--whiteout-spec none --fs-version 5 --type tar-rafs --blob-inline-meta --compressor lz4_block",
    zran: "--type targz-ref --blob-inline-meta --features blob-toc",
  };
  for (const [name, flags] of Object.entries(packs)) {
    test(`layers go through FIFOs and are merged, as Nydus's converter does for ${name}`, async () => {
      const space = workspace();
      const { sh, at } = space;
      for (const folder of ["blobs", "boots"]) mkdirSync(at(folder));
      await run(["mkfifo", at("in"), at("out")]);
      const [ids, digests] = [[], []];
      for (const tar of tars) {
        const layer = name === "zran" ? gzipSync(tar) : tar;
        await Promise.all([
          sh(`nydus-image --log-level warn create --prefetch-policy fs --blob out ${flags} in`, { input: "/" }),
          pipeline([layer], createWriteStream(at("in"))),
          pipeline(createReadStream(at("out")), createWriteStream(at("blob"))),
        ]);
        const blob = readFileSync(at("blob"));
        digests.push(sha256Hex(blob));
        ids.push(sha256Hex(name === "zran" ? layer : blob));
        await rename(at("blob"), at(`blobs/${digests.at(-1)}`));
        writeFileSync(at(`blobs/${sha256Hex(layer)}`), layer);
        writeFileSync(at(`boots/${ids.at(-1)}`), inlinedBootstrap(blob));
      }
      const facts = name === "zran" ? ` --blob-digests ${digests}` : "";
      const boots = ids.map((id) => `boots/${id}`).join(" ");
      const input = "\ufeff/bin/alias \r\n\r\n/opaque\r\n";
      await sh(`nydus-image merge --prefetch-policy fs --output-json out.json --bootstrap boot ${boots}${facts}`, {
        input,
      });
      assert.deepEqual(space.json("out.json").blobs, ids);
      const hints = JSON.parse(await sh("nydus-image inspect -R prefetch boot"));
      assert.deepEqual(hints, [{ path: "/bin/alias" }, { path: "/bin/tool" }, { path: "/opaque" }]);
      await assertUnpacks(space, "--bootstrap boot --blob-dir blobs");
    });
  }

  test("a directory becomes a blob and a bootstrap", async () => {
    const space = workspace();
    await space.sh(`lazuli create -B boot -b data --blob-id mine --digester blake3 --chunk-size 0x1000 ${rootfs}`);
    await space.sh("nydus-image check -J out.json boot");
    assert.deepEqual(space.json("out.json").blobs, ["mine"]);
    await assertUnpacks(space, "boot --blob data");
  });

  test("a layer is laid over a parent", async () => {
    const space = workspace({ "0.tar": tars[0], "1.tar.gz": gzipSync(tars[1]) });
    await space.sh("nydus-image create -t tar-rafs -B lower -D . 0.tar");
    await space.sh("nydus-image create -t targz-rafs -B boot -D . --parent-bootstrap lower 1.tar.gz");
    await assertUnpacks(space, "-B boot -D .");
  });

  test("a dictionary that Nydus built spares every chunk", async () => {
    const space = workspace();
    mkdirSync(space.at("blobs"));
    await space.sh(`nydus-image create -B boot -D blobs --chunk-dict bootstrap=${fixtures.files}/inline-v5 ${rootfs}`);
    assert.deepEqual(readdirSync(space.at("blobs")), []);
    await assertUnpacks(space, `boot --backend-type localfs --backend-config {"dir":"${fixtures.files}"}`);
  });

  test("an image is converted, copied, mounted and turned back", async () => {
    const space = workspace();
    await space.sh("nydusify --debug convert --fs-version 5 --output-json out.json", {
      SOURCE: source,
      TARGET: "oci:a:lazy",
    });
    assert.ok(space.json("out.json").TargetImageSize > 0);
    await space.sh("nydusify copy --source oci:a:lazy --target file://lazy.tar");
    assert.match(
      await space.sh(`nydusify check --source ${source} --target oci-archive:lazy.tar`),
      /intact and equals/,
    );
    const mounter = space.start("nydusify mount --target oci-archive:lazy.tar");
    try {
      await mounter.printed(/mounted/);
      await assertSameTree(space.at("image-fs"), expected);
    } finally {
      await mounter.stop();
    }
    assert.deepEqual(mountsUnder(space.at("")), []);
    await space.sh("lazuli convert --reverse --source oci:a:lazy --target oci:b:back");
    await run(["umoci", "unpack", "--image", space.at("b:back"), space.at("back")]);
    await assertSameTree(space.at("back/rootfs"), expected);
    assert.deepEqual(space.json("back/config.json").process.args, ["/bin/tool"]);
  });
});

test("a directory that a layer only implies keeps its attributes from below", async () => {
  const upper = SAMPLE_LAYERS[0].filter(({ path }) => path.startsWith("many/1"));
  const { sh, at } = workspace({ "0.tar": tars[0], "1.tar": sampleTar(upper) });
  await Promise.all([0, 1].map((i) => sh(`lazuli create -t tar-rafs --whiteout-spec none -B ${i}.boot -D . ${i}.tar`)));
  await sh("lazuli merge -B boot 0.boot 1.boot");
  const { mode, mtime, mtimeNsec } = loadTree(readFileSync(at("boot"))).root.children.get("many");
  assert.deepEqual([mode & 0o7777, mtime, mtimeNsec], [0o1777, 1_700_000_000, 0]);
});

test("a create or a merge that fails leaves the files at its outputs as they were", async () => {
  const [whole] = tars;
  const { at, sh } = workspace({ whole, cut: whole.subarray(0, 700), blob: "old blob", boot: "old bootstrap" });
  await sh("lazuli create -t tar-rafs -b layer.blob -B layer whole");
  const contents = () => readdirSync(at(".")).map((name) => [name, sha256Hex(readFileSync(at(name)))]);
  const before = contents();
  await assert.rejects(sh("lazuli create -t tar-rafs -b blob -B boot cut"), /tar/);
  await assert.rejects(sh("lazuli create -t tar-rafs -b blob -B missing/boot whole"), /missing\/boot/);
  const merge = [...LAZULI, "merge", "-B", at("boot"), at("layer")];
  await assert.rejects(run(["prlimit", "--fsize=100", ...merge]), /too large/);
  assert.deepEqual(contents(), before);

  await sh("lazuli create -t tar-rafs -b blob -B boot whole");
  assert.deepEqual(readFileSync(at("blob")), readFileSync(at("layer.blob")));
  assert.deepEqual(readFileSync(at("boot")), readFileSync(at("layer")));
});

test("cat and inspect read an image with no mount", async () => {
  const { sh } = workspace();
  const image = fixtures.reference("zran");
  const commands = [
    `cat ${image} /long/text`,
    `inspect ${image}`,
    `inspect ${image} /bin`,
    `inspect --json ${image} /long/text`,
  ];
  const [text, summary, listing, json] = await Promise.all(commands.map((line) => sh(`lazuli ${line}`)));
  assert.ok(text === String(SAMPLE.long));
  assert.match(summary, /Entries +47\n.*Prefetch +\/bin\/tool\n +\/opaque\n.*original gzip/s);
  assert.match(listing, /symlink +0777 +0:0 +4 +2023-11-14T22:13:20Z +alias -> tool/);
  const digests = [0, 1, 2].map((i) => `sha256:${sha256Hex(SAMPLE.long.subarray(i << 20, (i + 1) << 20))}`);
  assert.deepEqual(
    JSON.parse(json).chunks.map(({ digest }) => digest),
    digests,
  );
});

test("the probes of Nydus's converter are answered", async () => {
  const { sh } = workspace();
  const [help, version] = await Promise.all([sh("nydus-image create -h"), sh("nydus-image --version")]);
  for (const word of ["--type", "tar-rafs", "--batch-size", "--encrypt"]) assert.ok(help.includes(word), word);
  assert.match(version, /Version:\s+v\d/);
});

test("what is not supported is refused by name", async () => {
  const { sh } = workspace({
    nydusd: "another program",
    "linked.tar": sampleTar(SAMPLE_LAYERS[0].filter(({ link }) => link)),
  });
  const refusals = {
    "nydus-image create --encrypt -B boot -D . .": /--encrypt is not supported/,
    "nydus-image create -t tar-tarfs -B boot -D . .": /--type takes .* not "tar-tarfs"/,
    "nydus-image create -t tar-rafs -B boot -D . linked.tar": /hardlink to "bin\/tool" in a lower layer/,
    "nydus-image merge -B boot --blob-sizes 1,2 one": /--blob-sizes takes one number for each/,
    [`nydusify convert --source ${source} --target oci:x --batch-size 0x10000`]:
      /--batch-size 0x10000 is not supported/,
    [`nydusify convert --source ${source} --target oci:x --build-cache oci:y`]: /--build-cache is not supported/,
    [`nydusify convert --source ${source} --target oci:x --reverse --oci-ref`]: /--oci-ref does not go with --reverse/,
    "lazuli link .": /nydusd is another program/,
  };
  await Promise.all(Object.entries(refusals).map(([line, message]) => assert.rejects(sh(line), message)));
});
