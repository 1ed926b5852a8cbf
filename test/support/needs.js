// What a suite needs of the host:
//
//   describe("mounts", { ...needs("root", "erofs", "docker-registry"), timeout: 30_000 }, () => { ... });
//
// Keep hooks inside the `describe`, so that they are skipped with it.
import { spawnSync } from "node:child_process";
import { accessSync, constants, readFileSync } from "node:fs";
import { join } from "node:path";

const isRoot = process.getuid() === 0;

/** Programs whose Debian package has another name. */
const PACKAGES = {
  busybox: "busybox-static",
  ctr: "containerd",
  "dump.erofs": "erofs-utils",
  "fsck.erofs": "erofs-utils",
  "mkfs.erofs": "erofs-utils",
  fusermount3: "fuse3",
  getfacl: "acl",
  setfacl: "acl",
  getfattr: "attr",
  setfattr: "attr",
  htpasswd: "apache2-utils",
  "qemu-system-x86_64": "qemu-system-x86",
};

function allows(path, mode) {
  try {
    accessSync(path, mode);
    return true;
  } catch {
    return false;
  }
}

function lacksProgram(name) {
  if (process.env.PATH.split(":").some((dir) => allows(join(dir, name), constants.X_OK))) return undefined;
  return `${name} (apt install ${PACKAGES[name] ?? name})`;
}

function lacksFileSystem(name) {
  const listed = readFileSync("/proc/filesystems", "utf8").includes(`\t${name}\n`);
  if (listed || spawnSync("modprobe", ["--dry-run", name]).status === 0) return undefined;
  return `a kernel with ${name} (apt install linux-image-generic)`;
}

/** Needs that are not programs. Each returns what is lacking, if anything. */
const FEATURES = {
  root: () => (isRoot ? undefined : "root"),
  erofs: () => FEATURES.root() ?? FEATURES.fuse() ?? lacksFileSystem("erofs"),
  overlay: () => FEATURES.root() ?? lacksFileSystem("overlay"),
  fuse() {
    if (!allows("/dev/fuse", constants.R_OK | constants.W_OK)) return "access to /dev/fuse (apt install fuse3)";
    return isRoot ? undefined : lacksProgram("fusermount3");
  },
};

/**
 * Options for `describe` or `test` that skip it if the host lacks one of `wanted`. `npm test` names such suites at
 * its end, and fails on them under CI=true.
 *
 * Each need is "root", "fuse", "erofs", "overlay", the name of a program, or `{ met, lacking }` for anything else.
 */
export function needs(...wanted) {
  const lacking = wanted.map((need) => {
    if (typeof need === "object") return need.met ? undefined : need.lacking;
    return Object.hasOwn(FEATURES, need) ? FEATURES[need]() : lacksProgram(need);
  });
  const names = [...new Set(lacking.filter(Boolean))];
  return { skip: names.length > 0 && `needs ${names.join(", ")}` };
}
