// Tables, and their rows as protobuf.

import {
  BYTES,
  bigVarint,
  compile,
  digitsOf,
  fields,
  fromJson,
  fromSigned,
  fromText,
  fromUnsigned,
  type Hex,
  SIZES,
  toJson,
  toSigned,
  toText,
  toUnsigned,
  varint,
  withLength,
} from "./digits.ts";

interface Values {
  bool: boolean;
  uint32: number;
  int32: number;
  uint64: bigint;
  int64: bigint;
  uint256: bigint;
  int256: bigint;
  bigint: bigint;
  double: number;
  string: string;
  bytes: Hex;
  address: Hex;
  timestamp: Date;
  json: unknown;
}

/** A column's type. `[]` makes it a list, and `?` nullable. */
export type ColumnType = `${keyof Values}${"" | "[]" | "?"}`;
export type Columns = Readonly<Record<string, ColumnType>>;

type Cell<T, Wider = never> = T extends `${infer Item}[]`
  ? Cell<Item, Wider>[]
  : T extends `${infer Item}?`
    ? Cell<Item, Wider> | null
    : T extends keyof Values
      ? Values[T] | (Values[T] extends bigint ? Wider : never)
      : never;

/** A row as it is read. */
export type Row<C extends Columns> = { -readonly [Name in keyof C]: Cell<C[Name]> };
/** A row to write, in which a whole number may stand for a bigint. */
export type NewRow<C extends Columns> = { readonly [Name in keyof C]: Cell<C[Name], number> };

interface Codec {
  kind: string;
  wireType: number;
  write(value: unknown): string;
  read(field: never): unknown;
  /** Code for the usual case: a test of `value`, the digits that always follow the tag, and the parts after those. */
  shortcut?: [test: string, constant: string, ...parts: string[]];
}

function expect<T>(isRight: boolean, value: unknown, what: string): T {
  if (!isRight) throw new TypeError(`expected ${what}`);
  return value as T;
}

/** Checks that a value is an integer of that width. */
export function integerOf(bits: number, isSigned: boolean): (value: unknown) => bigint {
  const end = 1n << BigInt(isSigned ? bits - 1 : bits);
  const start = isSigned ? -end : 0n;
  const what = `${isSigned ? "a signed" : "an unsigned"} integer of ${bits} bits`;
  return (value) => {
    const whole = typeof value === "bigint" ? value : BigInt(expect<number>(Number.isSafeInteger(value), value, what));
    return whole >= start && whole < end ? whole : expect(false, value, what);
  };
}

const zigzag = (value: bigint): string => bigVarint(value < 0n ? -2n * value - 1n : 2n * value);
const unzigzag = (raw: bigint): bigint => (raw >> 1n) ^ -(raw & 1n);

function unsigned(bits: 32 | 64, read: (raw: bigint) => unknown): Codec {
  const check = integerOf(bits, false);
  const shortcut: Codec["shortcut"] = [
    'typeof value === "number" && value >>> 0 === value',
    "",
    "SIZES[value] ?? varint(value)",
  ];
  return { kind: `uint${bits}`, wireType: 0, write: (value) => bigVarint(check(value)), read, shortcut };
}

function signed(bits: 32 | 64, convert: (value: bigint) => unknown): Codec {
  const check = integerOf(bits, true);
  return {
    kind: `int${bits}`,
    wireType: 0,
    write: (value) => zigzag(check(value)),
    read: (raw) => convert(unzigzag(raw)),
  };
}

function large(kind: string, bits: number, isSigned: boolean): Codec {
  const [check, digits] = [integerOf(bits, isSigned), isSigned ? fromSigned : fromUnsigned];
  return {
    kind,
    wireType: 2,
    write: (value) => withLength(digits(check(value))),
    read: isSigned ? toSigned : toUnsigned,
  };
}

/** A block's rows mostly share one time. */
let lastTime = { millis: 0, digits: "00" };

function writeTime(value: unknown): string {
  const millis = value instanceof Date ? value.getTime() : Number.NaN;
  if (millis !== lastTime.millis) {
    lastTime = { millis, digits: zigzag(BigInt(expect<number>(!Number.isNaN(millis), millis, "a Date")) * 1000n) };
  }
  return lastTime.digits;
}

const asHex = (digits: string): Hex => `0x${digits}`;

/** By the number of a value's digits: its length in bytes, and a zero if the number is odd. */
const LENGTHS = Array.from({ length: 65 }, (_, digits) => BYTES[(digits + 1) >> 1] + (digits & 1 ? "0" : ""));

function fixedHex(bytes: number): [string, string, string] {
  return [
    `typeof value === "string" && value.length === ${2 + 2 * bytes} && value.startsWith("0x")`,
    varint(bytes),
    "value.slice(2)",
  ];
}

const CODECS: Record<string, Codec> = {
  bool: {
    kind: "boolean",
    wireType: 0,
    write: (value) => (expect(typeof value === "boolean", value, "a boolean") ? "01" : "00"),
    read: Boolean,
  },
  uint32: unsigned(32, Number),
  uint64: unsigned(64, BigInt),
  int32: signed(32, Number),
  int64: signed(64, BigInt),
  uint256: {
    ...large("uint256", 256, false),
    shortcut: [
      'typeof value === "bigint" && value > 0n && (text = value.toString(16)).length <= 64',
      "",
      "LENGTHS[text.length]",
      "text",
    ],
  },
  int256: large("int256", 256, true),
  bigint: large("bigint", 512, true),
  double: {
    kind: "double",
    wireType: 1,
    write: (value) =>
      new Uint8Array(Float64Array.of(expect(typeof value === "number", value, "a number")).buffer).toHex(),
    read: (digits) => new DataView(Uint8Array.fromHex(digits).buffer).getFloat64(0, true),
  },
  string: {
    kind: "text",
    wireType: 2,
    write: (value) => withLength(fromText(expect(typeof value === "string", value, "a string"))),
    read: toText,
  },
  bytes: {
    kind: "bytes",
    wireType: 2,
    write: (value) => withLength(digitsOf(value)),
    read: asHex,
    shortcut: fixedHex(32),
  },
  address: {
    kind: "address",
    wireType: 2,
    write: (value) => `14${digitsOf(value, 20)}`,
    read: asHex,
    shortcut: fixedHex(20),
  },
  timestamp: {
    kind: "timestamp",
    wireType: 0,
    write: writeTime,
    shortcut: ["true", "", "writeTime(value)"],
    read: (raw) => new Date(Number(unzigzag(raw) / 1000n)),
  },
  json: {
    kind: "json",
    wireType: 2,
    write: (value) => withLength(fromText(toJson(expect(value !== undefined, value, "a JSON value")))),
    read: (digits) => fromJson(toText(digits)),
  },
};

interface Column {
  name: string;
  codec: Codec;
  isList: boolean;
  nullable: boolean;
  /** The field with its tag, or nothing for a null. */
  write(value: unknown): string;
  tag: string;
}

function column([name, type]: [string, string], index: number): Column {
  const codec = CODECS[type.replace(/(\[\]|\?)$/, "")];
  if (!codec)
    throw new TypeError(
      `column \`${name}\` has the type \`${type}\`, which is none of ${Object.keys(CODECS).join(", ")}`,
    );
  const [isList, nullable, tag] = [type.endsWith("[]"), type.endsWith("?"), varint(8 * (index + 1) + codec.wireType)];
  const one = (value: unknown): string => tag + codec.write(value);
  const list = (value: unknown): string => expect<unknown[]>(Array.isArray(value), value, "an array").map(one).join("");
  const optional = (value: unknown): string => (value === null || value === undefined ? "" : one(value));
  return { name, codec, isList, nullable, tag, write: isList ? list : nullable ? optional : one };
}

type Writer = (row: unknown) => string;

/** One join makes the row, where each `+` would allocate. */
function writer(columns: Column[]): Writer {
  const items = columns.flatMap(({ name, codec, isList, nullable, tag }, index) => {
    const cell = `row[${JSON.stringify(name)}]`;
    if (isList || nullable || !codec.shortcut) return `writes[${index}](${cell})`;
    const [test, constant, ...parts] = codec.shortcut;
    const start = `(value = ${cell}, isUsual = ${test}) ? "${tag}${constant}" : writes[${index}](value)`;
    return [start, ...parts.map((part) => `isUsual ? ${part} : ""`)];
  });
  const scope = { writes: columns.map(({ write }) => write), LENGTHS, SIZES, varint, writeTime };
  return compile(`(row) => { var value, isUsual, text; return [${items}].join(""); }`, scope);
}

function writeObject(row: unknown): string {
  const text = toJson(row);
  return fromText(expect(text?.startsWith("{"), text, "an object as the row of a JSON table"));
}

export const OPS = [0, 1, 2] as const;
export const [INSERT, UPSERT, DELETE] = OPS;

/** What a transform returns: one insert, upsert or delete. */
export class Change {
  // With `declare`, no initialiser runs beside the constructor.
  declare readonly table: Table;
  declare readonly op: number;
  declare readonly digits: string;

  constructor(table: Table, op: number, digits: string) {
    this.table = table;
    this.op = op;
    this.digits = digits;
  }
}

/** A table that a plugin writes or reads. `Key` is what identifies a row of a keyed one. */
export class Table<Read = unknown, Written = never, Key = never> {
  private readonly columns: Column[];
  private readonly keyColumns: Column[];
  private readonly writeRow: Writer;
  private readonly writeKey: Writer;
  private readonly op: number;

  /** @internal */
  constructor(
    readonly name: string,
    private readonly kind: "append" | "keyed" | "json",
    columns: Columns,
    private readonly key: readonly string[],
  ) {
    this.columns = Object.entries(columns).map(column);
    this.keyColumns = this.columns.filter(({ name }) => key.includes(name));
    this.writeRow = kind === "json" ? writeObject : writer(this.columns);
    this.writeKey = writer(this.keyColumns);
    this.op = kind === "keyed" ? UPSERT : INSERT;
  }

  /** Adds a row. In a keyed table it replaces the row with the same key. */
  row(row: Written): Change {
    try {
      return new Change(this, this.op, this.writeRow(row));
    } catch (error) {
      throw this.explain(this.columns, row) ?? error;
    }
  }

  /** Removes a row of a keyed table. */
  delete(key: Key): Change {
    try {
      return new Change(this, DELETE, this.writeKey(key));
    } catch (error) {
      throw this.explain(this.keyColumns, key) ?? error;
    }
  }

  /** Finds the column that could not be written. */
  private explain(columns: Column[], row: unknown): TypeError | undefined {
    for (const { name, write } of columns) {
      const value = (row as Record<string, unknown>)[name];
      try {
        write(value);
      } catch (error) {
        const cell = `column \`${name}\` of table \`${this.name}\``;
        return new TypeError(`${cell} cannot be ${toJson(value)}: ${(error as Error).message}`);
      }
    }
    return undefined;
  }

  /** @internal */
  read(digits: string): Read {
    if (this.kind === "json") return fromJson(toText(digits));
    const row: Record<string, unknown> = Object.fromEntries(
      this.columns.map(({ name, isList }) => [name, isList ? [] : null]),
    );
    for (const [number, field] of fields(digits)) {
      const { name, codec, isList } = this.columns[number - 1] as Column;
      if (isList) (row[name] as unknown[]).push(codec.read(field as never));
      else row[name] = codec.read(field as never);
    }
    return row as Read;
  }

  /** @internal */
  describe(): object {
    const columns = this.columns.map(({ name, codec, isList, nullable }) => ({
      name,
      kind: codec.kind,
      isList,
      nullable,
    }));
    return { name: this.name, kind: this.kind, columns, key: this.key };
  }
}

/** Declares a table. With `key`, rows are upserted and deleted by it; with `unique`, no two appended rows share it. */
export function table<const C extends Columns, const Key extends keyof C & string = never>(
  name: string,
  columns: C,
  { key, unique = [] }: { key?: readonly Key[]; unique?: readonly (keyof C & string)[] } = {},
): Table<Row<C>, NewRow<C>, [Key] extends [never] ? never : Pick<NewRow<C>, Key>> {
  return new Table(name, key ? "keyed" : "append", columns, key ?? unique);
}

/** Declares a table of JSON objects. As an input, one with no name reads a `push` source. */
export function jsonTable<T extends object = Record<string, unknown>>(name = ""): Table<T, T> {
  return new Table(name, "json", {}, []);
}

/** The records of a `weir.v1.Records` message. */
export function* records(message: Uint8Array): Generator<{ table: number; op: number; digits: string }> {
  for (const [, record] of fields(message.toHex())) {
    const parts = new Map(fields(record as string));
    yield {
      table: Number(parts.get(1) ?? 0),
      op: Number(parts.get(2) ?? INSERT),
      digits: (parts.get(3) ?? "") as string,
    };
  }
}
