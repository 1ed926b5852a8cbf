// Bundles the two programs that every start runs. Loading them module by module takes a fifth of a recorded start.
// The format is CommonJS, in which what the source imports lazily stays lazy within one file.
import { buildSync } from "esbuild";

buildSync({
  entryPoints: { cli: "dist/cli/main.js", server: "dist/daemon/server.js" },
  outdir: "dist",
  outExtension: { ".js": ".cjs" },
  bundle: true,
  packages: "external",
  platform: "node",
  target: "node20",
  format: "cjs",
  minifyWhitespace: true,
  lineLimit: 200,
  banner: { js: '"use strict"; const bundleUrl = require("node:url").pathToFileURL(__filename).href;' },
  define: { "import.meta.url": "bundleUrl" },
});
