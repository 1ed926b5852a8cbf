// Little-endian structures, declared once for reader and writer.

export interface Field<T> {
  readonly size: number;
  read(bytes: Buffer, at: number): T;
  write(bytes: Buffer, at: number, value: T): void;
}

export const u8: Field<number> = {
  size: 1,
  read: (b, at) => b.readUInt8(at),
  write: (b, at, v) => b.writeUInt8(v, at),
};

export const u16: Field<number> = {
  size: 2,
  read: (b, at) => b.readUInt16LE(at),
  write: (b, at, v) => b.writeUInt16LE(v, at),
};

export const u32: Field<number> = {
  size: 4,
  read: (b, at) => b.readUInt32LE(at),
  write: (b, at, v) => b.writeUInt32LE(v, at),
};

export const i32: Field<number> = {
  size: 4,
  read: (b, at) => b.readInt32LE(at),
  write: (b, at, v) => b.writeInt32LE(v, at),
};

function wide(high: Field<number>): Field<number> {
  return {
    size: 8,
    read: (b, at) => b.readUInt32LE(at) + high.read(b, at + 4) * 2 ** 32,
    write(b, at, v) {
      b.writeUInt32LE(v >>> 0, at);
      high.write(b, at + 4, Math.floor(v / 2 ** 32));
    },
  };
}

/** Exact up to 2^53. A larger value reads as a large number, which any range check then refuses. */
export const u64 = wide(u32);
export const i64 = wide(i32);

/** `size` raw bytes. What is read is a view, not a copy. */
export function raw(size: number): Field<Buffer> {
  return { size, read: (b, at) => b.subarray(at, at + size), write: (b, at, v) => b.set(v.subarray(0, size), at) };
}

/** A byte string, padded with NULs to `size`. */
export function chars(size: number): Field<string> {
  return {
    size,
    read: (b, at) => b.toString("latin1", at, at + size).split("\0", 1)[0],
    write: (b, at, v) => b.fill(0, at, at + size).write(v, at, size, "latin1"),
  };
}

/** In a declaration, a number stands for that many reserved bytes. */
type Declaration = Record<string, Field<unknown> | number>;
type Values<D> = { [K in keyof D as D[K] extends number ? never : K]: D[K] extends Field<infer T> ? T : never };

export interface Struct<T> {
  readonly size: number;
  /** Where each field starts, for loops too hot to build an object. */
  readonly offsets: Readonly<Record<keyof T, number>>;
  read(bytes: Buffer, at?: number): T;
  /** Writes the given fields and leaves the other bytes alone. */
  write(bytes: Buffer, at: number, values: Partial<T>): void;
  /** The given fields in a new buffer that is otherwise zero. */
  encode(values: Partial<T>): Buffer;
}

export type Infer<S> = S extends Struct<infer T> ? T : never;

/** Lays out the fields in order, with no padding. */
export function struct<D extends Declaration>(declaration: D): Struct<Values<D>> {
  type T = Values<D>;
  const members: { name: keyof T; field: Field<unknown>; offset: number }[] = [];
  let size = 0;
  for (const [name, field] of Object.entries(declaration)) {
    if (typeof field !== "number") members.push({ name: name as keyof T, field, offset: size });
    size += typeof field === "number" ? field : field.size;
  }
  const write = (bytes: Buffer, at: number, values: Partial<T>) => {
    for (const { name, field, offset } of members) {
      const value = values[name];
      if (value !== undefined) field.write(bytes, at + offset, value);
    }
  };
  return {
    size,
    offsets: Object.fromEntries(members.map(({ name, offset }) => [name, offset])) as Record<keyof T, number>,
    read(bytes, at = 0) {
      const values: Partial<Record<keyof T, unknown>> = {};
      for (const { name, field, offset } of members) values[name] = field.read(bytes, at + offset);
      return values as unknown as T;
    },
    write,
    encode(values) {
      const bytes = Buffer.alloc(size);
      write(bytes, 0, values);
      return bytes;
    },
  };
}

/** Rounds `value` up to a multiple of `unit`. */
export function alignUp(value: number, unit: number): number {
  return Math.ceil(value / unit) * unit;
}
