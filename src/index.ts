export { type Check, diagnose, type Finding, hostChecks } from "./container/doctor.js";
export { type RunOptions, type RunResult, runContainer } from "./container/run.js";
export type { Container, ContainerOptions, Volume } from "./container/types.js";
export { startHost } from "./daemon/host.js";
export { type Mount, mount } from "./daemon/mount.js";
export type { Driver, HostOptions, MountHost, MountOptions, ServedImage } from "./daemon/types.js";
export { type ErrorCode, LazuliError } from "./errors.js";
export { type CopyOptions, copy } from "./oci/copy.js";
export type { AccessOptions, Credentials, Descriptor } from "./oci/types.js";
