import assert from "node:assert/strict";
import { test } from "node:test";
import { defineCommand } from "#src/cli/command.js";

test("flags after a program's name are that program's, with or without --", async () => {
  const flags = { interactive: { short: "i", help: "" }, user: { short: "u", value: "USER", help: "" } };
  const parse = async (line) => {
    let seen;
    const run = async ({ interactive, user }, operands) => {
      seen = [interactive, user, operands.join(" ")];
    };
    await defineCommand({ operands: "REF [-- CMD...]", flags, run })("run", "", line.split(" "));
    return seen;
  };
  assert.deepEqual(await parse("app grep -i x"), [false, undefined, "app grep -i x"]);
  assert.deepEqual(await parse("-iu me app python -u a.py --help"), [true, "me", "app python -u a.py --help"]);
  assert.deepEqual(await parse("app -i -- -u git -- x"), [true, undefined, "app -u git -- x"]);
});
