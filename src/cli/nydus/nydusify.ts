import { defineProgram } from "./program.js";

const mount = () => import("./nydusify-mount.js");

export default defineProgram({
  convert: ["Convert an image to a lazy one, or back", () => import("./nydusify-convert.js")],
  check: ["Verify a lazy image, and compare it with its source", () => import("./nydusify-check.js")],
  mount: ["Mount an image on a folder until interrupted", mount],
  view: ["The same as mount", mount],
  copy: ["Copy an image", () => import("./nydusify-copy.js")],
});
