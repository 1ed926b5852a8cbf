// Fetches the kernel of the test guest: `node build/testbed/fetch-kernel.js`.
import { DEFAULT_KERNEL_DIR, fetchKernel } from "./guest.js";

await fetchKernel(DEFAULT_KERNEL_DIR);
