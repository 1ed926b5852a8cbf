// Prints the SHA-256 of a file, which it reads through a mapping.
import { hash } from "node:crypto";
import { fstatSync, openSync } from "node:fs";
import { koffi, self } from "#src/native/library.js";

const fd = openSync(process.argv[2]);
const { size } = fstatSync(fd);
const [PROT_READ, MAP_PRIVATE] = [1, 2];
const address = self().func("void *mmap(void *, size_t, int, int, int, long)")(
  null,
  size,
  PROT_READ,
  MAP_PRIVATE,
  fd,
  0,
);
console.log("mapped");
console.log(hash("sha256", Buffer.from(koffi().view(address, size))));
