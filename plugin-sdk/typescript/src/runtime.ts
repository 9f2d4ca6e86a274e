// The module's three exports.

import hostLog from "weir:plugin/log@1.0.0";
import { Batch, type Item, takePlace } from "./batch.ts";
import { SIZES, toJson, varint } from "./digits.ts";
import type { Input, Plugin } from "./plugin.ts";
import { Change, jsonTable, OPS, type Table } from "./table.ts";

const PAYLOAD_TYPE = "sf.ethereum.type.v2.Block";
const PLAIN = jsonTable<object>("rows");

type BlockRef = { number: bigint } | null;
/** For each line of the bundle, the columns at which a line of the user's sources starts. */
type UserLines = Record<number, [number, string][]>;

interface Exports {
  describe(params: [string, string][]): object;
  process(batch: {
    block: BlockRef;
    time: bigint;
    items: { input: number; sequence: bigint; data: Uint8Array }[];
  }): Uint8Array;
  invalidate(event: {
    input: number;
    sequence: bigint;
    kept: BlockRef;
    voided: { sequence: bigint; records: Uint8Array }[];
  }): Uint8Array;
}

/** The top level runs at build time, when there is no host to log to. */
let hasHost = false;

function logger(level: Parameters<typeof hostLog.write>[0]): (...values: unknown[]) => void {
  const show = (value: unknown): string =>
    typeof value === "object" && !(value instanceof Error) ? toJson(value) : String(value);
  return (...values) => {
    if (hasHost) hostLog.write(level, values.map(show).join(" "));
  };
}

globalThis.console = {
  debug: logger("debug"),
  log: logger("info"),
  info: logger("info"),
  warn: logger("warn"),
  error: logger("error"),
};

function report(error: unknown, lines: UserLines): string {
  const frames = error instanceof Error ? [...(error.stack ?? "").matchAll(/:(\d+):(\d+)\)?$/gm)] : [];
  const places = frames.flatMap(([, line, column]) => {
    const starts = lines[Number(line)] ?? [];
    return (starts.findLast(([start]) => start <= Number(column)) ?? starts[0])?.[1] ?? [];
  });
  return [String(error), ...new Set(places)].join("\n  at ") + takePlace();
}

function encode(output: Iterable<object> | undefined, tables: readonly Table[], field: string): Uint8Array {
  if (output && !(Symbol.iterator in Object(output))) {
    throw new TypeError("return an array or another iterable of rows; an async function cannot run here");
  }
  const records: string[] = [];
  const heads = new Map(tables.map((table, position) => [table, OPS.map((op) => `08${varint(position)}100${op}1a`)]));
  for (const item of output ?? []) {
    const { table, op, digits } = item instanceof Change ? item : PLAIN.row(item);
    const head = heads.get(table)?.[op];
    if (!head) throw undeclared(table, field);
    const size = SIZES[digits.length >> 1] ?? varint(digits.length >> 1);
    const total = (head.length + size.length + digits.length) >> 1;
    records.push("0a", SIZES[total] ?? varint(total), head, size, digits);
  }
  const message = records.join("");
  try {
    return Uint8Array.fromHex(message);
  } catch {
    throw new TypeError(
      `a value in a bytes or address column has \`${/[^0-9a-f]+/i.exec(message)}\` among its hex digits`,
    );
  }
}

function undeclared(table: Table, field: string): TypeError {
  if (table === PLAIN) return new TypeError(`a plugin with \`${field}\` returns \`TABLE.row({…})\`, not plain objects`);
  return new TypeError(`table \`${table.name}\` is not among the plugin's \`${field}\``);
}

function describe(plugin: Plugin, name: string, tables: readonly Table[], params: [string, string][]): object {
  const known = plugin.params ?? [];
  const unknown = params.find(([param]) => !known.includes(param));
  if (unknown) throw `there is no param \`${unknown[0]}\`\nhelp: this plugin takes ${known.join(", ") || "none"}`;
  if (!plugin.invalidate !== !plugin.notices?.length) throw "`invalidate` and `notices` only work together";
  const described = (list: readonly Table[]): object[] => list.map((table) => table.describe());
  const kind = ({ filter, tables }: Input): object =>
    filter
      ? { tag: "chain", val: { payloadType: PAYLOAD_TYPE, filter: JSON.stringify(filter(Object.fromEntries(params))) } }
      : { tag: "rows", val: described(tables) };
  return {
    name: plugin.name ?? name,
    version: plugin.version ?? "0.1.0",
    inputs: Object.entries(plugin.inputs).map(([name, input]) => ({ name, kind: kind(input) })),
    startBlock: plugin.startBlock === undefined ? null : BigInt(plugin.startBlock),
    tables: described(tables),
    notices: described(plugin.notices ?? []),
    stateVersion: plugin.stateVersion ?? 0,
    reuseInstance: plugin.reuseInstance ?? false,
    usesEthCall: plugin.usesEthCall ?? false,
  };
}

export function exportsOf(plugin: Plugin, name: string, userLines: () => UserLines): Exports {
  if (typeof plugin?.transform !== "function" || !plugin.inputs) {
    throw new TypeError("the script must `export default plugin({ inputs, transform })`");
  }
  const inputs = Object.entries(plugin.inputs);
  const tables = plugin.tables ?? [PLAIN];
  const numberOf = (block: BlockRef): number | null => (block ? Number(block.number) : null);
  const guarded =
    <A, R>(call: (argument: A) => R) =>
    (argument: A): R => {
      hasHost = true;
      // Cycles are otherwise left to go with the instance.
      if (plugin.reuseInstance) __cqjs.runGc();
      try {
        return call(argument);
      } catch (error) {
        throw report(error, userLines());
      }
    };
  return {
    describe: guarded((params) => describe(plugin, name, tables, params)),
    process: guarded(({ block, time, items }) => {
      const named = items.map(({ input: position, sequence, data }): Item => {
        const [name, input] = inputs[position] as [string, Input];
        return { name, input, sequence, data };
      });
      return encode(
        plugin.transform(new Batch(numberOf(block), new Date(Number(time / 1000n)), plugin.inputs, named)),
        tables,
        "tables",
      );
    }),
    invalidate: guarded(({ input, sequence, kept, voided }) => {
      const own = voided.map(({ sequence, records }): Item => ({ name, input: { tables }, sequence, data: records }));
      const page = new Batch(null, new Date(0), { own: { tables } }, own);
      const reorg = {
        input: inputs[input]?.[0] ?? "",
        sequence,
        keptBlock: numberOf(kept),
        rows: page.rows.bind(page),
      };
      return encode(plugin.invalidate?.(reorg), plugin.notices ?? [], "notices");
    }),
  };
}
