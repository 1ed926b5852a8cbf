// One object of a configuration document, read key by key.
import { LazuliError } from "../../errors.js";

/** Keys match whatever their letter case, texts are trimmed, and null or an empty text counts as absent. */
export class Section {
  readonly #values = new Map<string, unknown>();
  readonly #unread = new Set<string>();
  readonly #children: Section[] = [];
  readonly #source: string;
  readonly #prefix: string;

  /** `source` names the document in messages, and `path` this object within it. */
  constructor(value: unknown, source: string, path = "") {
    this.#source = source;
    this.#prefix = path && `${path}.`;
    if (typeof value !== "object" || value === null || Array.isArray(value)) {
      throw new LazuliError("USAGE", `${source}: ${path || "the document"} must be an object`);
    }
    for (const [spelling, member] of Object.entries(value)) {
      const key = spelling.trim().toLowerCase();
      if (this.#values.has(key)) throw this.error(key, "is given twice");
      this.#values.set(key, (typeof member === "string" ? member.trim() || null : member) ?? undefined);
      this.#unread.add(key);
    }
  }

  /** The keys, here and below, that nothing has asked for. */
  get unread(): string[] {
    return [...[...this.#unread].map((key) => this.#prefix + key), ...this.#children.flatMap((child) => child.unread)];
  }

  /** The object under `key`, which is empty if absent. */
  section(key: string): Section {
    const child = new Section(this.value(key) ?? {}, this.#source, this.#prefix + key);
    this.#children.push(child);
    return child;
  }

  value(key: string): unknown {
    this.#unread.delete(key);
    return this.#values.get(key);
  }

  text(key: string): string | undefined {
    const value = this.value(key);
    if (value === undefined || typeof value === "string") return value;
    throw this.error(key, "must be a string");
  }

  required(key: string): string {
    const text = this.text(key);
    if (text === undefined) throw this.error(key, "is missing");
    return text;
  }

  texts(key: string): string[] {
    const value = this.value(key) ?? [];
    if (!Array.isArray(value) || value.some((item) => typeof item !== "string")) {
      throw this.error(key, "must be a list of strings");
    }
    return value.map((item) => item.trim()).filter(Boolean);
  }

  flag(key: string, fallback = false): boolean {
    const value = this.value(key) ?? fallback;
    if (typeof value !== "boolean") throw this.error(key, "must be true or false, without quotes");
    return value;
  }

  choice<const T extends string>(key: string, choices: readonly T[]): T | undefined {
    const text = this.text(key);
    const choice = choices.find((known) => known === text?.toLowerCase());
    if (text === undefined || choice !== undefined) return choice;
    throw this.error(key, `"${text}" is not supported; it can be ${choices.join(", ")}`);
  }

  /** Accepts keys that only tune Nydus and cannot change what is served. */
  ignore(...keys: string[]): void {
    for (const key of keys) this.#unread.delete(key);
  }

  /** Refuses each of `keys` that turns something on. */
  refuse(...keys: string[]): void {
    for (const key of keys) {
      const value = this.value(key);
      const isSet = typeof value === "object" ? Object.keys(value as object).length > 0 : Boolean(value);
      if (isSet) throw this.error(key, "is not supported");
    }
  }

  error(key: string, problem: string): LazuliError {
    return new LazuliError("USAGE", `${this.#source}: ${this.#prefix}${key} ${problem}`);
  }
}

/** Reads a JSON document. The parser's own message is left out, as it quotes text that may be a secret. */
export function jsonSection(text: string, source: string): Section {
  let value: unknown;
  try {
    value = JSON.parse(text.trimStart());
  } catch (error) {
    const position = /at position (\d+)/.exec(String(error))?.[1];
    const end = text.length - text.trimStart().length + Number(position);
    const where = position ? ` at line ${text.slice(0, end).split("\n").length}` : "";
    throw new LazuliError("USAGE", `${source} is not valid JSON${where}`);
  }
  return new Section(value, source);
}
