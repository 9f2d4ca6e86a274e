// Solidity's types, events and ABI decoding.

import { compile, digitsOf, fromText, type Hex, toText } from "./digits.ts";
import { DATA, type Log, TOPIC_COUNT, TOPICS } from "./evm.ts";
import { keccak256 } from "./keccak.ts";

/** A name such as `"uint256"` or `"address[]"`; an object for a struct; or `[struct, "[]"]` for an array of them. */
export type AbiType = string | AbiFields | readonly [AbiFields, string];

/** Named fields, in order. In an event, a type may end in ` indexed`. */
export interface AbiFields {
  readonly [name: string]: AbiType;
}

type Small = `${"u" | ""}int${8 | 16 | 24 | 32}`;
type Nested<T, Suffix> = Suffix extends `[${string}]${infer Rest}` ? Nested<T[], Rest> : T;

/** What a type decodes to. Integers of up to 32 bits are numbers. An indexed string, array or struct is its hash. */
export type AbiValue<T> = T extends `${infer Name} indexed`
  ? Name extends "string" | `${string}]`
    ? Hex
    : AbiValue<Name>
  : T extends `${infer Name}[${infer Rest}`
    ? Nested<AbiValue<Name>, `[${Rest}`>
    : T extends string
      ? Scalar<T>
      : T extends readonly [infer Struct, infer Suffix]
        ? Suffix extends `${string}indexed`
          ? Hex
          : Nested<AbiValue<Struct>, Suffix>
        : { -readonly [Name in keyof T]: AbiValue<T[Name]> };

type Scalar<T> = T extends Small
  ? number
  : T extends `${"u" | ""}int${string}`
    ? bigint
    : T extends "bool"
      ? boolean
      : T extends "string"
        ? string
        : Hex;

interface Codec {
  /** The type as a signature spells it. */
  name: string;
  /** In digits. A dynamic type has none. */
  size?: number | undefined;
  /** For a type of one word: its value, whatever the padding holds. */
  mask?: (word: string) => unknown;
  read(data: string, at: number): unknown;
}

const WORD = 64;
const ZEROS = "0".repeat(WORD);
const MISFIT = new TypeError("the data does not fit its ABI types");

/** How many more words may be read. Offsets can point many values at the same data, which would take without end. */
let budget = 0;

function word(data: string, at: number): string {
  if (at + WORD > data.length || --budget < 0) throw MISFIT;
  return data.slice(at, at + WORD);
}

/** An offset or a length. One too large for a number is still too large for the data. */
function count(data: string, at: number): number {
  return Number.parseInt(word(data, at), 16);
}

function scalar(name: string, mask: (word: string) => unknown, isClean: (word: string) => boolean): Codec {
  const read = (data: string, at: number): unknown => {
    const digits = word(data, at);
    if (!isClean(digits)) throw MISFIT;
    return mask(digits);
  };
  return { name, size: WORD, mask, read };
}

function integer(isSigned: boolean, bits: number): Codec {
  const spare = WORD - bits / 4;
  const [zeros, ones, range] = [ZEROS.slice(0, spare), "f".repeat(spare), 1n << BigInt(bits)];
  const isNegative = (digits: string): boolean => isSigned && digits.charAt(spare) >= "8";
  const mask = (digits: string): number | bigint => {
    const low = BigInt(`0x${digits.slice(spare)}`);
    const value = isNegative(digits) ? low - range : low;
    return bits <= 32 ? Number(value) : value;
  };
  return scalar(`${isSigned ? "" : "u"}int${bits}`, mask, (digits) =>
    digits.startsWith(isNegative(digits) ? ones : zeros),
  );
}

function bytes(data: string, at: number): string {
  const end = at + WORD + 2 * count(data, at);
  budget -= (end - at) / WORD;
  if (end > data.length || budget < 0) throw MISFIT;
  return data.slice(at + WORD, end);
}

function elementary(name: string): Codec {
  const [, kind, width] = /^([a-z]+)(\d*)$/.exec(name) ?? [];
  const size = Number(width || 256);
  if (name === "address")
    return scalar(
      name,
      (digits) => `0x${digits.slice(24)}`,
      (digits) => digits.startsWith(ZEROS.slice(40)),
    );
  if (name === "bool")
    return scalar(
      name,
      (digits) => digits !== ZEROS,
      (digits) => /^0+[01]$/.test(digits),
    );
  if (name === "bytes") return { name, read: (data, at) => `0x${bytes(data, at)}` };
  if (name === "string") return { name, read: (data, at) => toText(bytes(data, at)) };
  if (name === "function") return { ...elementary("bytes24"), name };
  if ((kind === "uint" || kind === "int") && size % 8 === 0 && size >= 8 && size <= 256)
    return integer(kind === "int", size);
  if (kind === "bytes" && size >= 1 && size <= 32) {
    return scalar(
      name,
      (digits) => `0x${digits.slice(0, 2 * size)}`,
      (digits) => digits.endsWith(ZEROS.slice(2 * size)),
    );
  }
  throw new TypeError(`\`${name}\` is not a Solidity type`);
}

/** Reads the value whose head is at `head`, in a sequence that starts at `start`. */
function member(codec: Codec, data: string, start: number, head: number): unknown {
  return codec.read(data, codec.size === undefined ? start + 2 * count(data, head) : head);
}

function array(item: Codec, length: number | undefined): Codec {
  const stride = item.size ?? WORD;
  const read = (data: string, at: number): unknown[] => {
    const [start, items] = length === undefined ? [at + WORD, count(data, at)] : [at, length];
    if (start + items * stride > data.length) throw MISFIT;
    return Array.from({ length: items }, (_, index) => member(item, data, start, start + index * stride));
  };
  return { name: `${item.name}[${length ?? ""}]`, size: length && item.size && length * item.size, read };
}

function struct(members: [string, Codec][]): Codec {
  let size = 0;
  const placed = members.map(([name, codec]) => {
    const head = size;
    size += codec.size ?? WORD;
    return { name, codec, head };
  });
  const read = (data: string, at: number): Record<string, unknown> => {
    const value: Record<string, unknown> = {};
    for (const { name, codec, head } of placed) value[name] = member(codec, data, at, at + head);
    return value;
  };
  const isStatic = members.every(([, codec]) => codec.size !== undefined);
  return { name: `(${members.map(([, codec]) => codec.name)})`, size: isStatic ? size : undefined, read };
}

/** A type's base, and what follows it: array brackets, then `indexed`. */
function split(type: AbiType): [string | AbiFields, string] {
  if (typeof type !== "string") return Array.isArray(type) ? [type[0], type[1]] : [type as AbiFields, ""];
  const base = type.replace(/[[ ].*/, "");
  return [base, type.slice(base.length)];
}

function codecOf(type: AbiType): Codec {
  const [base, suffix] = split(type);
  if (!/^(\[([1-9]\d*)?\])*( ?indexed)?$/.test(suffix))
    throw new TypeError(`a Solidity type cannot end in \`${suffix}\``);
  const item =
    typeof base === "string"
      ? elementary(base)
      : struct(Object.entries(base).map(([name, field]) => [name, codecOf(field)]));
  return [...suffix.matchAll(/\[(\d*)\]/g)].reduce(
    (inner, [, length]) => array(inner, length ? Number(length) : undefined),
    item,
  );
}

function tryRead(codec: Codec, data: string): unknown {
  budget = 1024 + data.length / 4;
  try {
    return codec.read(data, 0);
  } catch (error) {
    if (error === MISFIT || error instanceof URIError) return undefined;
    throw error;
  }
}

/** Decodes return data or arguments. It gives `undefined` if they do not fit. */
export function decode<const Fields extends AbiFields>(fields: Fields, data: Hex): AbiValue<Fields> | undefined {
  return tryRead(codecOf(fields), digitsOf(data).toLowerCase()) as AbiValue<Fields> | undefined;
}

/** The four bytes that call a function, given as `"balanceOf(address)"`. */
export function selector(signature: string): Hex {
  return keccak256(`0x${fromText(signature)}`).slice(0, 10) as Hex;
}

/** Selects logs. Each list is a set of alternatives, and an empty one matches anything. */
export interface LogFilter {
  addresses?: readonly string[];
  topics?: readonly (readonly string[])[];
}

/** A log, decoded as one of the events asked for. `name` tells which. */
export type Decoded<E> =
  E extends Event<infer Name, infer Args> ? { name: Name; event: unknown; args: Args; log: Log } : never;

/** A Solidity event. */
export interface Event<Name extends string = string, Args = unknown> {
  readonly name: Name;
  /** Such as `Transfer(address,address,uint256)`. */
  readonly signature: string;
  /** The hash of the signature. */
  readonly topic: Hex;
  /** Halts the plugin on a log that has its signature but not its shape. */
  readonly strict: boolean;
  /** Selects this event. `topics` start at the first indexed field, and may be addresses. */
  filter(where?: LogFilter): LogFilter;
  /** The event's fields, if the log has its signature, its number of topics and valid data. */
  decode(log: Log): Args | undefined;
  /** Whether a log was decoded as this event, and not as another of the same name. */
  is(decoded: { event: unknown }): decoded is Decoded<Event<Name, Args>>;
}

function decoder<Args>(
  topic: Hex,
  fields: { field: string; codec: Codec; isIndexed: boolean }[],
): (log: Log) => Args | undefined {
  const plain = fields.filter(({ isIndexed }) => !isIndexed);
  const body = struct(plain.map(({ field, codec }) => [field, codec]));
  // Any word is a valid uint256, so such data needs no checks.
  const isAmounts = plain.every(({ codec }) => codec.name === "uint256");
  const hex = (text: string, start: string, from: number): string =>
    `"0x" + ${text}.slice(${start} + ${from}, ${start} + ${WORD})`;
  let [topics, words] = [1, 0];
  const values = fields.map(({ field, codec, isIndexed }, index) => {
    const name = JSON.stringify(field);
    if (!isIndexed) return `${name}: ${isAmounts ? `BigInt(${hex("data", `${WORD * words++}`, 0)})` : `body[${name}]`}`;
    const start = `first + ${WORD * topics++}`;
    if (codec.name === "address" || !codec.mask) return `${name}: ${hex("digits", start, codec.mask ? 24 : 0)}`;
    return `${name}: masks[${index}](digits.slice(${start}, ${start} + ${WORD}))`;
  });
  const source = `(log) => {
    var { view, at } = log, digits = view.digits, first = 2 * at + ${2 * TOPICS};
    if (view.numbers.getUint8(at + ${TOPIC_COUNT}) !== ${topics}) return;
    if (digits.slice(first, first + ${WORD}) !== "${topic.slice(2)}") return;
    var data = view.span(at + ${DATA});
    if (data.length !== ${body.size ?? "data.length"}) return;
    var body = ${isAmounts || "tryRead(codec, data)"};
    return body && { ${values} };
  }`;
  return compile(source, { tryRead, codec: body, masks: fields.map(({ codec }) => codec.mask) });
}

/** Declares an event: `event("Deposit", { owner: "address indexed", amount: "uint256" })`. */
export function event<const Name extends string, const Fields extends AbiFields>(
  name: Name,
  fields: Fields,
  { strict = false }: { strict?: boolean } = {},
): Event<Name, AbiValue<Fields>> {
  const all = Object.entries(fields).map(([field, type]) => ({
    field,
    codec: codecOf(type),
    isIndexed: split(type)[1].endsWith("indexed"),
  }));
  const signature = `${name}(${all.map(({ codec }) => codec.name)})`;
  const topic = keccak256(`0x${fromText(signature)}`);
  const padded = (values: readonly string[]): Hex[] =>
    values.map((value) => `0x${digitsOf(value).padStart(WORD, "0")}` as const);
  return {
    name,
    signature,
    topic,
    strict,
    filter: ({ addresses = [], topics = [] } = {}) => ({ addresses, topics: [[topic], ...topics.map(padded)] }),
    is(decoded): decoded is Decoded<Event<Name, AbiValue<Fields>>> {
      return decoded.event === this;
    },
    decode: decoder(topic, all),
  };
}
