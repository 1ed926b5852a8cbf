// A QEMU guest with Debian's kernel and busybox, which mounts a virtio-fs device on /mnt and runs a script.
import { copyFileSync, existsSync, mkdirSync, readdirSync, writeFileSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { type Child, run, start } from "./process.js";
import { withTempDir } from "./scratch.js";

export const DEFAULT_KERNEL_DIR =
  process.env.LAZULI_GUEST_KERNEL ?? fileURLToPath(new URL("../kernel", import.meta.url));

/** In the order of their dependencies. A kernel may have some built in. */
const MODULES = "virtio_ring virtio virtio_pci_modern_dev virtio_pci_legacy_dev virtio_pci fuse virtiofs".split(" ");

export interface GuestOptions {
  /** A scratch folder. */
  dir: string;
  /** The vhost-user socket. */
  socket: string;
  /** Run by busybox's shell once /mnt is mounted. The guest powers off after it. */
  script: string;
  /** An unpacked kernel package. */
  kernelDir?: string | undefined;
  memory?: string;
  /** More properties of the device, such as "num-request-queues=2". */
  device?: string[];
  /** More arguments for QEMU. */
  args?: string[];
  timeoutMs?: number;
}

/** The kernel in an unpacked package, if there is one. */
export function findKernel(dir = DEFAULT_KERNEL_DIR): string | undefined {
  const boot = join(dir, "boot");
  const name = existsSync(boot) ? readdirSync(boot).find((file) => file.startsWith("vmlinuz")) : undefined;
  return name && join(boot, name);
}

/** Unpacks a Debian kernel package into `dir`, unless one is there. It installs nothing. Default: the current one. */
export async function fetchKernel(dir: string, name?: string): Promise<void> {
  if (findKernel(dir)) return;
  const wanted = name ?? /Depends: (\S+)/.exec(await run(["apt-cache", "depends", "linux-image-cloud-amd64"]))?.[1];
  if (!wanted) throw new Error("apt does not know linux-image-cloud-amd64");
  await withTempDir(async (cwd) => {
    await run(["apt-get", "download", wanted], { cwd });
    await run(["dpkg-deb", "--extract", join(cwd, readdirSync(cwd)[0]), dir]);
  });
}

async function buildInitramfs(dir: string, kernelDir: string, script: string): Promise<string> {
  const root = join(dir, "initramfs");
  for (const name of ["bin", "dev", "mnt", "proc", "sys"]) mkdirSync(join(root, name), { recursive: true });
  copyFileSync((await run(["which", "busybox"])).trim(), join(root, "bin/busybox"));
  const all = (await run(["find", "-H", kernelDir, "-name", "*.ko*"])).split("\n");
  const modules = MODULES.flatMap((name) => all.filter((path) => basename(path).startsWith(`${name}.ko`)));
  for (const path of modules) copyFileSync(path, join(root, basename(path)));
  const init = [
    "#!/bin/busybox sh",
    "/bin/busybox mount -t proc proc /proc",
    "/bin/busybox --install -s /bin",
    "mount -t devtmpfs dev /dev",
    "mount -t sysfs sys /sys",
    "stty -onlcr",
    ...modules.map((path) => `insmod /${basename(path)}`),
    "echo GUEST-BOOTED",
    "mount -t virtiofs -o ro image /mnt && sh -e /script && echo GUEST-DONE",
    "poweroff -f",
  ];
  writeFileSync(join(root, "init"), `${init.join("\n")}\n`, { mode: 0o755 });
  writeFileSync(join(root, "script"), script);
  const archive = join(dirname(root), "initramfs.cpio");
  const input = await run(["find", "."], { cwd: root });
  await run(["cpio", "--quiet", "-o", "-H", "newc", "-O", archive], { cwd: root, input });
  return archive;
}

/** Boots a guest, whose console is the child's stdout. It prints GUEST-BOOTED before the mount and GUEST-DONE last. */
export async function startGuest(options: GuestOptions): Promise<Child> {
  const { dir, socket, script, kernelDir = DEFAULT_KERNEL_DIR, memory = "256M", device = [], args = [] } = options;
  const kernel = findKernel(kernelDir);
  if (!kernel) throw new Error(`there is no kernel in ${kernelDir}; run build/testbed/fetch-kernel.js`);
  const argv = [
    ..."qemu-system-x86_64 -accel tcg -M q35 -nodefaults -no-user-config -nic none -display none".split(" "),
    ...["-serial", "stdio", "-m", memory],
    ...["-object", `memory-backend-memfd,id=ram,size=${memory},share=on`, "-numa", "node,memdev=ram"],
    ...["-chardev", `socket,id=fs,path=${socket.replaceAll(",", ",,")}`],
    ...["-device", ["vhost-user-fs-pci,chardev=fs,tag=image", ...device].join(",")],
    ...["-kernel", kernel, "-initrd", await buildInitramfs(dir, kernelDir, script)],
    ...["-append", "console=ttyS0 loglevel=1 no_timer_check", ...args],
  ];
  return start(argv, { timeoutMs: options.timeoutMs ?? 60_000 });
}

/** Runs a guest to its end, and returns what its script printed. */
export async function runGuest(options: GuestOptions): Promise<string> {
  const guest = await startGuest(options);
  const [, output] = await guest.printed(/GUEST-BOOTED\n(.*)GUEST-DONE/s);
  await guest.exited;
  return output;
}
