// containerd's filter language: `labels."a.b"==x,parent!=""`. Selectors are joined by "and", filters by "or".
import { RpcError, Status } from "./rpc.js";

const QUOTED = String.raw`"(?:[^"\\]|\\.)*"`;
const FIELD = String.raw`${QUOTED}|\w+`;
const PATTERN = String.raw`/(?:[^/\\]|\\.)*/|\|(?:[^|\\]|\\.)*\|`;
const SELECTOR = String.raw`\s*((?:${FIELD})(?:\.(?:${FIELD}))*)\s*(?:([=!~]=)\s*(${QUOTED}|${PATTERN}|[^\s,]+))?\s*(?:,|$)`;

/** Gives the value at a field path, if there is one. */
export type Fields = (path: string[]) => string | undefined;

function unquote(text: string): string {
  if (text.startsWith('"')) return JSON.parse(text);
  return /^([/|]).*\1$/.test(text) ? text.slice(1, -1) : text;
}

function parseSelector(fields: string, operator: string | undefined, operand = ""): (item: Fields) => boolean {
  const path = (fields.match(new RegExp(FIELD, "g")) as string[]).map(unquote);
  const value = unquote(operand);
  if (!operator) return (item) => item(path) !== undefined;
  if (operator === "==") return (item) => item(path) === value;
  if (operator === "!=") return (item) => (item(path) ?? "") !== value;
  const pattern = new RegExp(value);
  return (item) => pattern.test(item(path) ?? "");
}

function parseFilter(filter: string): (item: Fields) => boolean {
  try {
    const matches = [...filter.matchAll(new RegExp(SELECTOR, "gy"))];
    const read = matches.reduce((length, [text]) => length + text.length, 0);
    if (read < filter.length) throw new Error(`no selector at character ${read + 1}`);
    const selectors = matches.map(([, fields, operator, operand]) => parseSelector(fields, operator, operand));
    return (item) => selectors.every((selector) => selector(item));
  } catch (error) {
    throw new RpcError(Status.INVALID_ARGUMENT, `the filter ${filter} cannot be read: ${(error as Error).message}`);
  }
}

export function parseFilters(filters: string[]): (item: Fields) => boolean {
  const tests = filters.map(parseFilter);
  return (item) => tests.length === 0 || tests.some((test) => test(item));
}
