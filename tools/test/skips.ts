// A reporter for Node's test runner that ends the run by naming what was skipped. Under CI=true that fails it.
import type { TestEvent } from "node:test/reporters";

export default async function* skips(events: AsyncIterable<TestEvent>) {
  const lines: string[] = [];
  for await (const { type, data } of events) {
    if (type === "test:pass" && data.skip) lines.push(`  ${data.name}: ${data.skip}\n`);
  }
  if (lines.length === 0) return;
  const strict = process.env.CI === "true";
  if (strict) process.exitCode = 1;
  // Written at exit, to come after the other reporter's summary.
  process.on("exit", () => {
    process.stdout.write(`\nNot run on this host${strict ? ", which fails under CI=true" : ""}:\n${lines.join("")}`);
  });
  yield "";
}
