// Unpacks a Debian kernel for the test guest, without installing it:
//
//   node build/testbed/fetch-kernel.js [PACKAGE [DIR]]
import { readdirSync } from "node:fs";
import { join, resolve } from "node:path";
import { DEFAULT_KERNEL_DIR, findKernel } from "./guest.js";
import { run } from "./process.js";
import { removeDir, tempDir } from "./scratch.js";

async function currentPackage(): Promise<string> {
  const name = /Depends: (linux-image-\S+)/.exec(await run(["apt-cache", "depends", "linux-image-cloud-amd64"]))?.[1];
  if (!name) throw new Error("apt does not know linux-image-cloud-amd64; run apt-get update on Debian for amd64");
  return name;
}

const [name, dir = DEFAULT_KERNEL_DIR] = process.argv.slice(2);
if (!findKernel(dir)) {
  const scratch = tempDir();
  try {
    await run(["apt-get", "download", name ?? (await currentPackage())], { cwd: scratch });
    await run(["dpkg-deb", "--extract", join(scratch, readdirSync(scratch)[0]), resolve(dir)]);
  } finally {
    await removeDir(scratch);
  }
}
console.log(findKernel(dir));
