/// <reference path="./host.d.ts" />

// Write weir plugins in TypeScript or JavaScript. Scripts import this as "weir".

export {
  type AbiFields,
  type AbiType,
  type AbiValue,
  type Decoded,
  decode,
  type Event,
  event,
  type LogFilter,
  selector,
} from "./abi.ts";
export type { Batch, Reorg } from "./batch.ts";
export type { Hex } from "./digits.ts";
export type { Block, Log, Transaction } from "./evm.ts";
export { keccak256 } from "./keccak.ts";
export { chain, ethCall, type Filter, type Input, type Params, type Plugin, plugin, rows } from "./plugin.ts";
export { type Key, type KeyType, StateMap, Sums } from "./state.ts";
export { type Change, type ColumnType, jsonTable, type NewRow, type Row, type Table, table } from "./table.ts";
