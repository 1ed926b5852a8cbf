// How a command declares its flags, and how a command line is read against them.
import { parseArgs } from "node:util";
import { LazuliError } from "../errors.js";

export interface Flag {
  /** What the flag takes, for the help text: "REF". A flag without it is a switch. */
  value?: string;
  help: string;
  short?: string;
  /** Other long names. */
  aliases?: readonly string[];
  multiple?: true;
  required?: true;
  choices?: readonly string[];
  /** The variable that is read when the flag is not given. */
  env?: string;
}

export type Flags = Record<string, Flag>;

type Text<F> = F extends { choices: readonly (infer Choice)[] } ? Choice : string;
type Value<F> = F extends { value: string }
  ? F extends { multiple: true }
    ? Text<F>[]
    : Text<F> | (F extends { required: true } ? never : undefined)
  : boolean;
export type Values<F extends Flags> = { [Name in keyof F]: Value<F[Name]> };

export interface Definition<F extends Flags> {
  /** What follows the flags, as the help shows it: "REF [PATH]", "REF [-- CMD...]". Brackets mark what is optional. */
  operands?: string;
  flags: F;
  /** Returns the exit status, or nothing for 0. */
  run(values: Values<F>, operands: string[]): Promise<number | undefined> | Promise<void>;
}

/** Runs a command, called `name` in messages, on its arguments. Resolves to the exit status. */
export type Command = (name: string, summary: string, args: string[]) => Promise<number>;

export function defineCommand<const F extends Flags>(definition: Definition<F>): Command {
  return async (name, summary, args) => {
    const usage = (problem: string) => new LazuliError("USAGE", problem, { remedy: `See '${name} --help'.` });
    const { given, operands } = split(definition, args, usage);
    if (given.has("help")) {
      process.stdout.write(helpText(name, summary, definition));
      return 0;
    }
    const values = Object.entries(definition.flags).map(([flag, rules]) => [
      flag,
      flagValue(flag, rules, given.get(flag), usage),
    ]);
    checkOperands(definition.operands ?? "", operands, usage);
    return (await definition.run(Object.fromEntries(values), operands)) ?? 0;
  };
}

type Syntax = Pick<Definition<Flags>, "operands" | "flags">;
type Usage = (problem: string) => LazuliError;

const operandNames = (pattern: string): string[] => pattern.match(/[A-Z][A-Z_]*/g) ?? [];

function split({ flags, operands: pattern = "" }: Syntax, args: string[], usage: Usage) {
  const all: Flags = { help: { help: "", short: "h" }, ...flags };
  const owners = new Map<string, string>();
  const options: Record<string, { type: "string" | "boolean"; short?: string }> = {};
  for (const [name, { value, short, aliases = [] }] of Object.entries(all)) {
    for (const spelling of [name, ...aliases]) {
      owners.set(spelling, name);
      options[spelling] = { type: value ? "string" : "boolean", ...(short && spelling === name && { short }) };
    }
  }
  const { tokens } = parseArgs({ args, options, strict: false, tokens: true });
  const given = new Map<string, string[]>();
  const operands: string[] = [];
  const commandAt = operandNames(pattern).indexOf("CMD");
  for (const token of tokens) {
    if (token.kind === "positional") {
      // As in Docker, all that follows a program's name is that program's, even without "--".
      if (operands.length === commandAt) return { given, operands: [...operands, ...args.slice(token.index)] };
      operands.push(token.value);
    }
    if (token.kind !== "option") continue;
    const name = owners.get(token.name);
    if (!name) throw usage(`the flag ${token.rawName} is not supported`);
    const lacksValue = token.value === undefined || (!token.inlineValue && token.value.startsWith("--"));
    if (all[name].value && lacksValue) throw usage(`${token.rawName} needs a value`);
    given.set(name, [...(given.get(name) ?? []), token.value ?? "true"]);
  }
  return { given, operands };
}

function flagValue(name: string, flag: Flag, given: string[] | undefined, usage: Usage) {
  const fromEnv = flag.env && process.env[flag.env];
  const choices = flag.value ? flag.choices : ["true", "false", "1", "0"];
  const texts = (given ?? (fromEnv ? [fromEnv] : [])).map((text) => {
    const choice = choices ? choices.find((known) => known === text.trim().toLowerCase()) : text;
    if (choice === undefined) throw usage(`--${name} takes ${choices?.join(", ")}; not "${text}"`);
    return choice;
  });
  if (flag.required && texts.length === 0) throw usage(`--${name} is required`);
  if (!flag.value) return ["true", "1"].includes(texts.at(-1) ?? "");
  return flag.multiple ? texts : texts.at(-1);
}

function checkOperands(pattern: string, operands: string[], usage: Usage): void {
  const missing = operandNames(pattern.split("[")[0])[operands.length];
  if (missing) throw usage(`${missing} is missing`);
  const extra = operands[operandNames(pattern).length];
  if (extra !== undefined && !pattern.includes("...")) throw usage(`"${extra}" was not expected`);
}

/** Two aligned, indented columns. */
export function helpRows(rows: [string, string][]): string {
  const width = Math.max(...rows.map(([left]) => left.length));
  return rows.map(([left, right]) => `  ${left.padEnd(width)}  ${right}\n`).join("");
}

function helpText(name: string, summary: string, { operands = "", flags }: Syntax) {
  const rows = Object.entries(flags).map(([flag, { short, aliases = [], value, choices, help }]): [string, string] => {
    const spellings = [...(short ? [`-${short}`] : []), ...[flag, ...aliases].map((long) => `--${long}`)];
    return [[spellings.join(", "), value].join(" ").trim(), choices ? `${help} [${choices.join(", ")}]` : help];
  });
  return `${`Usage: ${name} [flags] ${operands}`.trim()}\n\n${summary}\n\n${helpRows(rows)}`;
}

/** Commands by name. Each is loaded only when it runs. */
export type CommandTable = Record<string, [summary: string, load: () => Promise<{ default: Command }>]>;

/** A command whose first argument picks one from `table`. */
export function defineGroup(table: CommandTable): Command {
  return async (name, summary, [first, ...args]) => {
    if (first === undefined || ["help", "--help", "-h"].includes(first)) {
      const rows = Object.entries(table).map(([command, [text]]): [string, string] => [command, text]);
      process.stdout.write(`Usage: ${name} COMMAND [flags]\n\n${summary}\n\n${helpRows(rows)}`);
      return first === undefined ? 2 : 0;
    }
    if (!Object.hasOwn(table, first)) {
      throw new LazuliError("USAGE", `there is no command "${first}"`, { remedy: `See '${name} --help'.` });
    }
    const [text, load] = table[first];
    return (await load()).default(`${name} ${first}`, text, args);
  };
}
