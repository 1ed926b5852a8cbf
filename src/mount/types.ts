// The contract between the FUSE protocol and its transports.

/**
 * Answers one FUSE request with the bytes of `buffers`, joined: a `fuse_out_header`, then the body if there is one.
 * Call it with no buffers for a request that takes no answer. The buffers are reused once it returns.
 */
export type Reply = (buffers: Buffer[]) => void;

export interface FuseHandler {
  /**
   * Serves `request`, a `fuse_in_header` and its arguments, which need stay valid only until this returns.
   * It calls `reply` exactly once, and returns whether it already has. Whatever the bytes, it does not throw.
   */
  handle(request: Buffer, reply: Reply): boolean;
}
