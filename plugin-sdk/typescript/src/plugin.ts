// What a plugin declares.

import host from "weir:plugin/eth-call@1.0.0";
import type { LogFilter } from "./abi.ts";
import type { Batch, Reorg } from "./batch.ts";
import { digitsOf, type Hex } from "./digits.ts";
import type { Change, Table } from "./table.ts";

/** The values of `--param NAME=VALUE`. */
export type Params = Readonly<Record<string, string | undefined>>;

/** What the host selects from an EVM chain. Entries are alternatives, and an empty list within one matches anything. */
export interface Filter {
  logs?: readonly LogFilter[];
  transactions?: readonly { from?: readonly string[]; to?: readonly string[]; selectors?: readonly string[] }[];
  /** Makes `log.transaction` work. */
  log_transactions?: boolean;
  /** Runs a step for blocks with no match too. */
  every_block?: boolean;
}

/** One stream that a plugin reads. */
export interface Input {
  readonly filter?: (params: Params) => Filter;
  readonly tables: readonly Table[];
}

/** An input that reads an EVM chain. */
export function chain(filter: Filter | ((params: Params) => Filter)): Input {
  return { filter: typeof filter === "function" ? filter : () => filter, tables: [] };
}

/** An input that reads these tables of another plugin, or pushed JSON. */
export function rows(...tables: Table[]): Input {
  return { tables };
}

export interface Plugin {
  /** The default is the name of the project's folder, or of the script. */
  name?: string;
  version?: string;
  /** By name, in the order in which `--input` gives them streams. */
  inputs: Readonly<Record<string, Input>>;
  /** With none, `transform` returns plain objects, which go to a JSON table named `rows`. */
  tables?: readonly Table[];
  /** The names of the params that it takes. Any other is refused at load. */
  params?: readonly string[];
  /** One step. It runs in a fresh instance, so only state outlives it. */
  transform(batch: Batch): Iterable<Change | object> | undefined;
  /** The tables that `invalidate` writes, in the stream `NAME.notices`. */
  notices?: readonly Table[];
  /** Runs after a reorg has removed rows of this plugin. It may read state, but not write it. */
  invalidate?(reorg: Reorg): Iterable<Change> | undefined;
  startBlock?: number;
  /** Raise it from 0 when what state holds changes. */
  stateVersion?: number;
  /** Claims that no step depends on what an earlier one left in memory. */
  reuseInstance?: boolean;
  usesEthCall?: boolean;
}

/** Declares the plugin, which must be the script's default export. */
export function plugin(definition: Plugin): Plugin {
  return definition;
}

/** Calls contracts at the step's block, in one batch. `data` is what each returned, or reverted with. */
export function ethCall(calls: readonly { to: Hex; data: Hex }[]): { reverted: boolean; data: Hex }[] {
  const bytes = (value: Hex): Uint8Array => Uint8Array.fromHex(digitsOf(value));
  const answers = host.call(calls.map(({ to, data }) => ({ to: bytes(to), data: bytes(data) })));
  return answers.map(({ tag, val }) => ({ reverted: tag === "err", data: `0x${val.toHex()}` }));
}
