// Bundles the two programs that every start runs, and has V8 compile them; src/bundle.cts runs the result.
// Loading and compiling them module by module would take a third of a recorded start.
import { writeFileSync } from "node:fs";
import { Script } from "node:vm";
import { buildSync } from "esbuild";

for (const [name, entry] of Object.entries({ cli: "dist/cli/main.js", server: "dist/daemon/server.js" })) {
  const { outputFiles } = buildSync({
    entryPoints: [entry],
    bundle: true,
    write: false,
    packages: "external",
    platform: "node",
    target: "node20",
    // In this format, what the source imports lazily stays lazy within one file.
    format: "cjs",
    supported: { "dynamic-import": false },
    minifyWhitespace: true,
    lineLimit: 200,
    banner: { js: '(function (require, folder) { "use strict";' },
    footer: { js: "})" },
    define: { "import.meta.dirname": "folder" },
  });
  const [{ text }] = outputFiles;
  writeFileSync(`dist/${name}.bundle`, text);
  writeFileSync(`dist/${name}.bundle.v8`, new Script(text).createCachedData());
}
