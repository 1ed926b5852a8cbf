export { type ErrorCode, LazuliError } from "./errors.js";
