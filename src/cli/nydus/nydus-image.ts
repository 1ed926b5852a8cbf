import { defineProgram } from "./program.js";

export default defineProgram({
  create: ["Build a blob and a bootstrap from a directory or a tar", () => import("../create.js")],
  merge: ["Merge the bootstraps of layers", () => import("../merge.js")],
  check: ["Validate a bootstrap", () => import("./bootstrap-check.js")],
  inspect: ["Answer a request about a bootstrap, in JSON", () => import("./bootstrap-inspect.js")],
  unpack: ["Write an image's tree as a tar", () => import("../unpack.js")],
});
