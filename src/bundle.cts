// Runs a bundle that tools/bundle.js made, from its compiled form if this is the Node that built it.
// Compiling takes a tenth of a recorded start. This file is CommonJS, which spares Node loading its ES module loader.
import fs = require("node:fs");
import vm = require("node:vm");

type Bundle = (require: NodeJS.Require, folder: string) => void;

export = function runBundle(name: string): void {
  const filename = `${__dirname}/${name}.bundle`;
  const cachedData = fs.readFileSync(`${filename}.v8`);
  const bundle: Bundle = new vm.Script(fs.readFileSync(filename, "utf8"), {
    filename,
    cachedData,
  }).runInThisContext();
  bundle(require, __dirname);
};
