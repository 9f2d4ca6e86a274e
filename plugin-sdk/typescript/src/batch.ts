// What a transform and the invalidate hook are given.

import config from "weir:plugin/config@1.0.0";
import hostLog from "weir:plugin/log@1.0.0";
import type { Decoded, Event } from "./abi.ts";
import { Block, Log, type Transaction } from "./evm.ts";
import type { Input, Params } from "./plugin.ts";
import { DELETE, records, type Table } from "./table.ts";

/** One input's message in a step. */
export interface Item {
  name: string;
  input: Input;
  sequence: bigint;
  data: Uint8Array;
  block?: Block;
}

/** What an iterator last handed out, until it ends. Errors name it. */
let place: Log | string | undefined;

export function takePlace(): string {
  const last = place;
  place = undefined;
  if (last instanceof Log) return `\n  in log ${last.index} of transaction ${last.transactionHash}`;
  return last ? `\n  in ${last}` : "";
}

/** All that the inputs hold for one block, or one pushed request. */
export class Batch {
  private cachedParams: Params | undefined;

  /** @internal */
  constructor(
    /** The step's block, if it has one. */
    readonly blockNumber: number | null,
    /** The time of the block or of the pushed request. */
    readonly time: Date,
    private readonly inputs: Readonly<Record<string, Input>>,
    private readonly items: Item[],
  ) {}

  get params(): Params {
    this.cachedParams ??= Object.fromEntries(config.params());
    return this.cachedParams;
  }

  /** Only what one input holds. */
  input(name: string): Batch {
    const input = this.inputs[name];
    if (!input) throw new TypeError(`the plugin has no input \`${name}\``);
    return new Batch(
      this.blockNumber,
      this.time,
      { [name]: input },
      this.items.filter((item) => item.name === name),
    );
  }

  /** The block of each chain input that has one in this step. */
  get blocks(): Block[] {
    return this.items.flatMap((item) => {
      if (item.input.filter) item.block ??= new Block(item.data);
      return item.block ?? [];
    });
  }

  /** The matching logs, undecoded. */
  *logs(): Generator<Log> {
    for (const log of this.allLogs()) {
      place = log;
      yield log;
    }
    place = undefined;
  }

  /** The matching logs that are one of these events, in order. Those with its signature but not its shape are counted. */
  *events<const Events extends readonly Event[]>(...events: Events): Generator<Decoded<Events[number]>> {
    const skipped = new Map<Event, number>();
    for (const log of this.allLogs()) {
      place = log;
      let args: unknown;
      let index = 0;
      while (!args && index < events.length) args = (events[index++] as Event).decode(log);
      if (args) {
        const event = events[index - 1] as Event;
        yield { name: event.name, event, args, log } as Decoded<Events[number]>;
        continue;
      }
      const first = log.topics[0];
      const claimed = events.find(({ topic }) => topic === first);
      if (claimed?.strict) throw new TypeError(`a log does not fit ${claimed.signature}`);
      if (claimed) skipped.set(claimed, (skipped.get(claimed) ?? 0) + 1);
    }
    place = undefined;
    for (const [{ signature }, count] of skipped)
      hostLog.write("debug", `skipped logs that do not fit ${signature}: ${count}`);
  }

  /** The transactions that a transaction filter matches. */
  *transactions(): Generator<Transaction> {
    for (const transaction of this.blocks.flatMap((block) => block.transactions)) {
      place = `transaction ${transaction.hash}`;
      yield transaction;
    }
    place = undefined;
  }

  /** The rows inserted or upserted in a table of an input, or its JSON objects. */
  rows<Read>(table: Table<Read>): Generator<Read> {
    return this.records(table, false);
  }

  /** The keys deleted from a keyed table of an input. */
  deletes<Read>(table: Table<Read>): Generator<Partial<Read>> {
    return this.records(table, true);
  }

  private allLogs(): Log[] {
    const { blocks } = this;
    return blocks.length === 1 ? (blocks[0] as Block).logs : blocks.flatMap((block) => block.logs);
  }

  private *records<Read>(table: Table<Read>, isDelete: boolean): Generator<Read> {
    if (!Object.values(this.inputs).some(({ tables }) => tables.includes(table))) {
      throw new TypeError(`table \`${table.name}\` is not among those that are read here`);
    }
    for (const { name, input, sequence, data } of this.items) {
      const position = input.tables.indexOf(table);
      let index = 0;
      for (const record of position < 0 ? [] : records(data)) {
        place = `record ${index++} of message ${sequence} of input \`${name}\``;
        if (record.table === position && (record.op === DELETE) === isDelete) yield table.read(record.digits);
      }
    }
    place = undefined;
  }
}

/** A reorg, and one page of this plugin's rows that it removed. */
export interface Reorg {
  /** The input that was cut. */
  input: string;
  /** The input's messages at or above this sequence are void. */
  sequence: bigint;
  /** The last block that still stands. */
  keptBlock: number | null;
  /** The rows of one table that are now void, oldest first. */
  rows<Read>(table: Table<Read>): Generator<Read>;
}
