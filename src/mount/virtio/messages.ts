// The messages of the vhost-user protocol that a file-system device needs (QEMU's docs/interop/vhost-user.rst).
import { struct, u32, u64 } from "../../native/struct.js";

export const REQUEST = {
  GET_FEATURES: 1,
  SET_FEATURES: 2,
  SET_OWNER: 3,
  RESET_OWNER: 4,
  SET_MEM_TABLE: 5,
  SET_VRING_NUM: 8,
  SET_VRING_ADDR: 9,
  SET_VRING_BASE: 10,
  GET_VRING_BASE: 11,
  SET_VRING_KICK: 12,
  SET_VRING_CALL: 13,
  SET_VRING_ERR: 14,
  GET_PROTOCOL_FEATURES: 15,
  SET_PROTOCOL_FEATURES: 16,
  GET_QUEUE_NUM: 17,
  SET_VRING_ENABLE: 18,
} as const;

export const FLAG = { VERSION: 1, REPLY: 4, NEED_REPLY: 8 } as const;
export const FEATURE = { INDIRECT_DESC: 2 ** 28, EVENT_IDX: 2 ** 29, PROTOCOL_FEATURES: 2 ** 30, VERSION_1: 2 ** 32 };
export const PROTOCOL_FEATURE = { MQ: 1, REPLY_ACK: 8 } as const;

export const MAX_REGIONS = 8;
/** A queue's index takes 8 bits of a message. */
export const MAX_QUEUES = 256;

export const Header = struct({ request: u32, flags: u32, size: u32 });
export const Value = struct({ value: u64 });
/** The low half of a 64-bit value, which holds every bit that is acted on. */
export const Bits = struct({ low: u32, high: 4 });
export const RingState = struct({ index: u32, value: u32 });
export const RingAddresses = struct({ index: u32, flags: 4, descriptors: u64, used: u64, available: u64, log: 8 });
export const MemoryTable = struct({ count: u32, padding: 4 });
export const MemoryRegion = struct({ guestAddress: u64, size: u64, userAddress: u64, fileOffset: u64 });

export const MAX_PAYLOAD = MemoryTable.size + MAX_REGIONS * MemoryRegion.size;
