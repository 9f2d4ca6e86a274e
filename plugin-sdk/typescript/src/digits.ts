// Bytes are held as hex digits with no prefix. QuickJS slices, joins and converts
// strings in native code, where a loop over a typed array is interpreted.

/** Bytes or an address: `0x` and hex digits. What weir hands out is lowercase. */
export type Hex = `0x${string}`;

export const BYTES = Array.from({ length: 256 }, (_, byte) => byte.toString(16).padStart(2, "0"));

/** The digits of `value`, which must have `length` bytes if that is given. */
export function digitsOf(value: unknown, length?: number): string {
  if (typeof value === "string" && value.startsWith("0x")) {
    if (length === undefined ? value.length % 2 === 0 : value.length === 2 + 2 * length) return value.slice(2);
  }
  throw new TypeError(`expected 0x and ${length === undefined ? "pairs of" : 2 * length} hex digits`);
}

/** Of an unsigned 32-bit integer. */
export function varint(value: number): string {
  let digits = "";
  let rest = value;
  for (; rest >= 128; rest >>>= 7) digits += BYTES[(rest & 127) | 128];
  return digits + BYTES[rest];
}

/** The varints that are needed most. */
export const SIZES = Array.from({ length: 1024 }, (_, size) => varint(size));

export function bigVarint(value: bigint): string {
  return value <= 0xffffffffn ? varint(Number(value)) : BYTES[Number(value & 127n) + 128] + bigVarint(value >> 7n);
}

export function withLength(digits: string): string {
  return (digits.length < 256 ? BYTES[digits.length >> 1] : varint(digits.length >> 1)) + digits;
}

/** The fields of a protobuf message: integers for varints, and otherwise digits. */
export function* fields(message: string): Generator<[number, bigint | string]> {
  let at = 0;
  const take = (bytes: number): string => {
    at += 2 * bytes;
    return message.slice(at - 2 * bytes, at);
  };
  const takeVarint = (): bigint => {
    const byte = BigInt(`0x${take(1)}`);
    return byte < 128n ? byte : (byte & 127n) | (takeVarint() << 7n);
  };
  while (at < message.length) {
    const tag = Number(takeVarint());
    const kind = tag & 7;
    yield [tag >> 3, kind === 0 ? takeVarint() : take(kind === 1 ? 8 : Number(takeVarint()))];
  }
}

export function fromUnsigned(value: bigint): string {
  const digits = value === 0n ? "" : value.toString(16);
  return digits.length & 1 ? `0${digits}` : digits;
}

export function toUnsigned(digits: string): bigint {
  return BigInt(`0x0${digits}`);
}

/** The shortest two's complement. */
export function fromSigned(value: bigint): string {
  const magnitude = fromUnsigned(value < 0n ? -value - 1n : value);
  const padded = magnitude >= "8" || value === -1n ? `00${magnitude}` : magnitude;
  return value < 0n ? ((1n << BigInt(4 * padded.length)) + value).toString(16) : padded;
}

export function toSigned(digits: string): bigint {
  return digits >= "8" ? toUnsigned(digits) - (1n << BigInt(4 * digits.length)) : toUnsigned(digits);
}

// QuickJS has no TextEncoder or TextDecoder, but URI escapes are UTF-8.

export function fromText(text: string): string {
  return Uint8Array.fromBase64(btoa(unescape(encodeURIComponent(text.toWellFormed())))).toHex();
}

/** Throws if the bytes are not UTF-8. */
export function toText(digits: string): string {
  return decodeURIComponent(digits.replace(/../g, "%$&"));
}

/** JSON in which a bigint is a decimal string, as in weir's own output. */
export function toJson(value: unknown): string {
  return JSON.stringify(value, (_, item: unknown) => (typeof item === "bigint" ? item.toString() : item));
}

const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.e+-]*/gi;

/** An integer that a number would round becomes a decimal string. */
export function fromJson<T>(text: string): T {
  const exact = (token: string) => (/^-?\d+$/.test(token) && !Number.isSafeInteger(+token) ? `"${token}"` : token);
  return JSON.parse(/\d{16}/.test(text) ? text.replace(STRING_OR_NUMBER, exact) : text);
}

/**
 * Makes a function from source text, with `scope` as its outer variables. A call is dear in QuickJS, so the code that
 * runs for each row is put together in one piece, at build time.
 */
export function compile<F>(source: string, scope: Record<string, unknown>): F {
  return new Function(...Object.keys(scope), `return ${source}`)(...Object.values(scope));
}
