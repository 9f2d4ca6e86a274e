// Views of the host's flat rows. The offsets are those of the `weir-abi` crate's `evm` module.

import type { Hex } from "./digits.ts";

const VERSION = 1;
const LOG_BYTES = 201;
export const [TOPIC_COUNT, TOPICS, DATA] = [20, 21, 149];
const TRANSACTION_BYTES = 246;

class View {
  readonly numbers: DataView;
  readonly digits: string;
  readonly heap: number;
  sent: Transaction[] = [];

  constructor(bytes: Uint8Array) {
    this.numbers = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
    if (this.u32(0) !== VERSION)
      throw new Error("the host's block layout is not this library's; build the plugin again");
    this.digits = bytes.toHex();
    this.heap = this.u32(68);
  }

  u32(at: number): number {
    return this.numbers.getUint32(at, true);
  }

  u64(at: number): bigint {
    return this.numbers.getBigUint64(at, true);
  }

  hex(at: number, length: number): Hex {
    return `0x${this.digits.slice(2 * at, 2 * (at + length))}`;
  }

  optional(at: number, length: number): Hex | null {
    return this.numbers.getUint8(at) === 0 ? null : this.hex(at + 1, length);
  }

  amount(at: number): bigint | null {
    const value = this.optional(at, 32);
    return value === null ? null : BigInt(value);
  }

  span(at: number): string {
    const start = this.heap + this.numbers.getUint32(at, true);
    return this.digits.slice(2 * start, 2 * (start + this.numbers.getUint32(at + 4, true)));
  }

  rows<Row>(section: number, size: number, make: (at: number) => Row): Row[] {
    const rows: Row[] = [];
    const start = this.u32(4 + 8 * section);
    for (let at = start, end = start + this.u32(8 + 8 * section); at < end; at += size) rows.push(make(at));
    return rows;
  }
}

/** A block with what the input's filter matched. At `logs` detail only number, timestamp and hash are known. */
export class Block {
  readonly number: number;
  readonly timestamp: Date;
  readonly hash: Hex;
  readonly parentHash: Hex;
  readonly coinbase: Hex;
  readonly gasUsed: bigint;
  readonly gasLimit: bigint;
  readonly baseFee: bigint | null;
  readonly logs: Log[];
  /** Those that a transaction filter matches. */
  readonly transactions: Transaction[];

  constructor(bytes: Uint8Array) {
    const view = new View(bytes);
    this.number = Number(view.u64(72));
    this.timestamp = new Date(Number(view.u64(80)) * 1000);
    this.hash = view.hex(88, 32);
    this.parentHash = view.hex(120, 32);
    this.coinbase = view.hex(152, 20);
    this.gasUsed = view.u64(172);
    this.gasLimit = view.u64(180);
    this.baseFee = view.amount(188);
    view.sent = view.rows(1, TRANSACTION_BYTES, (at) => transactionAt(view, at, this));
    this.transactions = view.sent.filter(({ matched }) => matched);
    this.logs = view.rows(0, LOG_BYTES, (at) => new Log(this, view, at));
  }
}

/** A log of a receipt. Its fields are read when they are used. */
export class Log {
  declare readonly block: Block;
  /** @internal */
  declare readonly view: View;
  /** @internal */
  declare readonly at: number;

  constructor(block: Block, view: View, at: number) {
    this.block = block;
    this.view = view;
    this.at = at;
  }

  /** The contract that emitted it. */
  get address(): Hex {
    const start = 2 * this.at;
    return ("0x" + this.view.digits.slice(start, start + 40)) as Hex;
  }

  get topicCount(): number {
    return this.view.numbers.getUint8(this.at + TOPIC_COUNT);
  }

  get topics(): Hex[] {
    return Array.from({ length: this.topicCount }, (_, position) =>
      this.view.hex(this.at + TOPICS + 32 * position, 32),
    );
  }

  get data(): Hex {
    return `0x${this.view.span(this.at + DATA)}`;
  }

  /** Its position among the block's logs. */
  get index(): number {
    return this.view.numbers.getUint32(this.at + 157, true);
  }

  get transactionIndex(): number {
    return this.view.u32(this.at + 161);
  }

  get transactionHash(): Hex {
    const start = 2 * this.at + 330;
    return ("0x" + this.view.digits.slice(start, start + 64)) as Hex;
  }

  /** It needs `log_transactions: true` in the filter. */
  get transaction(): Transaction {
    const transaction = this.view.sent[this.view.u32(this.at + 197)];
    if (!transaction)
      throw new Error("the log came without its transaction; add `log_transactions: true` to the filter");
    return transaction;
  }
}

/** A transaction with its receipt. */
export interface Transaction {
  block: Block;
  hash: Hex;
  index: number;
  /** Its EIP-2718 type. */
  kind: number;
  /** Receipts from before Byzantium do not say. */
  succeeded: boolean | null;
  /** False if it is only here as the transaction of a log. */
  matched: boolean;
  from: Hex;
  /** For a creation, the new contract. */
  to: Hex | null;
  nonce: bigint;
  value: bigint;
  gasLimit: bigint;
  gasUsed: bigint;
  gasPrice: bigint | null;
  maxFeePerGas: bigint | null;
  maxPriorityFeePerGas: bigint | null;
  input: Hex;
}

function transactionAt(view: View, at: number, block: Block): Transaction {
  const status = view.numbers.getUint8(at + 40);
  return {
    block,
    hash: view.hex(at, 32),
    index: view.u32(at + 32),
    kind: view.u32(at + 36),
    succeeded: status === 0 ? null : status === 1,
    matched: view.numbers.getUint8(at + 41) !== 0,
    from: view.hex(at + 42, 20),
    to: view.optional(at + 62, 20),
    nonce: view.u64(at + 83),
    value: BigInt(view.hex(at + 91, 32)),
    gasLimit: view.u64(at + 123),
    gasUsed: view.u64(at + 131),
    gasPrice: view.amount(at + 139),
    maxFeePerGas: view.amount(at + 172),
    maxPriorityFeePerGas: view.amount(at + 205),
    input: `0x${view.span(at + 238)}`,
  };
}
