// Layers that lazy-loading tools have got wrong, all of which containerd unpacks. Each case has a folder of its own.
import { noise } from "../support/images.js";
import { paxHeader } from "../support/tar.js";

const hex = (text) => Buffer.from(text.replaceAll(" ", ""), "hex");
const CAP_NET_RAW = hex("01000002 00200000 00000000 00000000 00000000");
/** user::rw-, user:1000:r--, group::r--, mask::r--, other::r-- */
const ACL = hex("02000000 01000600ffffffff 02000400e8030000 04000400ffffffff 10000400ffffffff 20000400ffffffff");

const file = (path, more) => ({ path, data: `in ${path}`, ...more });
const directories = (...paths) => paths.map((path) => ({ path: `${path}/` }));
const range = (count, make) => Array.from({ length: count }, (_, i) => make(i));

/** A sparse file of 3 MB with data at two places, in each of the three PAX formats. */
function sparseFiles() {
  const [size, map] = ["3000000", ["5000", "512", "2100000", "3"]];
  const data = Buffer.concat([noise(512), Buffer.from("end")]);
  const common = [
    ["GNU.sparse.size", size],
    ["GNU.sparse.numblocks", "2"],
  ];
  const repeated = map.map((value, i) => [`GNU.sparse.${i % 2 ? "numbytes" : "offset"}`, value]);
  const inData = Buffer.alloc(512);
  inData.write(`2\n${map.join("\n")}\n`);
  const named = Object.entries({ major: "1", minor: "0", name: "sparse/1.0", realsize: size });
  return [
    { path: "sparse/0.0", data, pax: [...common, ...repeated] },
    { path: "sparse/0.1", data, pax: [...common, ["GNU.sparse.map", map.join()]] },
    { path: "sparse/tmp", data: Buffer.concat([inData, data]), pax: named.map(([k, v]) => [`GNU.sparse.${k}`, v]) },
  ];
}

const first = [
  paxHeader([["comment", "as git archive writes"]], "g"),
  ...directories("links", "swap", "swap/to-link", "swap/to-file", "opaque", "opaque/early", "opaque/late"),
  file("links/file"),
  { path: "links/symlink", target: "file" },
  { path: "links/fifo", type: "fifo" },
  { path: "links/char", type: "char", major: 259, minor: 70_000 },
  { path: "links/block", type: "block", major: 7, minor: 1 },
  ...["file", "symlink", "fifo", "char"].map((name) => ({ path: `links/${name}2`, link: `links/${name}` })),
  ...["deleted", "rewritten"].flatMap((name) => [
    file(`links/${name}`),
    { path: `links/${name}2`, link: `links/${name}` },
  ]),
  file("links/chmod"),
  { path: "links/chmod2", link: "./links/chmod", mode: 0o600, uid: 7, mtime: 77 },

  ...["swap/to-link/old", "swap/to-file/old", "swap/from-file", "opaque/early/old", "opaque/late/old"].map((p) =>
    file(p),
  ),
  { path: "swap/from-link", target: "to-file" },

  ...directories("white", "white/directory", "white/again"),
  ...["white/directory/old", "white/again/old", "white/file", "white/device", "white/at-once"].map((p) => file(p)),
  { path: "white/.wh.at-once" },
  { path: "white/.wh.nothing" },

  ...directories("xattrs"),
  file("xattrs/ping", { xattrs: { "security.capability": CAP_NET_RAW } }),
  file("xattrs/acl", { xattrs: { "system.posix_acl_access": ACL } }),
  { path: "xattrs/default/", xattrs: { "system.posix_acl_default": ACL, "user.lower": "1" } },
  file("xattrs/values", { xattrs: { "user.binary": noise(300), "user.empty": "", "user.lines": "a\n12 b=c\n" } }),
  file("xattrs/unkept", { xattrs: { "trusted.overlay.redirect": "/etc", "com.apple.quarantine": "1" } }),

  ...directories("names"),
  ...["-dash", " space", "+", "..."].map((name) => file(`names/${name}`)),
  { path: Buffer.from("names/\xff\xfe", "latin1"), data: "not UTF-8" },
  file(`names/${"p".repeat(255)}`),
  file(`names/${"g".repeat(255)}`, { gnu: true }),
  { path: "names/gnu-symlink", target: "t".repeat(300), gnu: true },
  { path: "names/gnu-hardlink", link: `names/${"g".repeat(255)}`, gnu: true },
  file("names/new\nline-and-long".padEnd(120, "x")),

  { path: "sticky/", mode: 0o1777, uid: 5, gid: 6, xattrs: { "user.kept": "yes" } },
  { path: "real/", mode: 0o750 },
  { path: "real/sub/", mode: 0o711 },
  { path: "alias", target: "real" },
  { path: "through", target: "/real/../../real" },
  file("through/resolved"),
  file("no/parent/entries"),
  ...["./dot", "/absolute", "real//slashes", "../escape", "real/../../../up"].map((path) => file(path)),
  file("twice", { data: "first" }),
  file("twice", { data: "second" }),
  file("directory-then-file/child"),
  file("directory-then-file"),

  ...directories("attributes"),
  file("attributes/owner", { uid: 3_000_000, gid: 4_000_000_000 }),
  file("attributes/pax-owner", { pax: [["uid", "3000001"]] }),
  ...[0, "1234567890.123456789", "1.5", "-1.5", 5_000_000_000].map((mtime) => file(`attributes/t${mtime}`, { mtime })),
  ...[0o4755, 0o2755, 0o1777, 0].map((mode) => file(`attributes/m${mode}`, { mode })),

  ...directories("sparse", "sizes", "many"),
  ...sparseFiles(),
  ...[0, 1, 4095, 4096, 65536, 65537, 2 ** 20, 2 ** 20 + 1].map((size) => ({
    path: `sizes/${size}`,
    data: noise(size),
  })),
  ...range(700, (i) => ({ path: `many/${String(i).padEnd(i % 60, "-")}` })),
];

const second = [
  ...directories("links", "swap", "opaque", "opaque/early", "opaque/late", "white"),
  { path: "links/.wh.deleted" },
  file("links/rewritten", { data: "new" }),
  { path: "swap/to-link", target: "/real" },
  file("swap/to-file"),
  ...directories("swap/from-file", "swap/from-link"),
  file("swap/from-link/new"),
  { path: "opaque/early/.wh..wh..opq" },
  file("opaque/early/new"),
  file("opaque/late/new"),
  { path: "opaque/late/.wh..wh..opq" },
  ...["directory", "file", "missing", "again"].map((name) => ({ path: `white/.wh.${name}` })),
  { path: "white/again/" },
  { path: "white/device", type: "char" },
  { path: "xattrs/" },
  { path: "xattrs/default/", mode: 0o700, xattrs: { "user.upper": "2" } },
  file("sticky/no-parent"),
  file("alias/sub/under-lower-symlink"),
];

const third = [...directories("swap", "swap/to-file", "white", "white/directory")];

export const HARD_LAYERS = [first, [], second, third];

/** Directories that the last layer to touch them does not list: containerd gives them the time of unpacking. */
export const UNDATED = ["/", "/no", "/no/parent", "/sticky", "/alias", "/alias/sub"];
