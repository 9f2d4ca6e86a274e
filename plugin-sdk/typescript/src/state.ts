// What a plugin keeps between steps. The host stores it, and rolls it back on a reorg.

import host from "weir:plugin/state@1.0.0";
import { digitsOf, fromSigned, fromText, type Hex, toSigned, toText, toUnsigned } from "./digits.ts";
import { integerOf } from "./table.ts";

interface KeyValues {
  address: Hex;
  bytes32: Hex;
  uint64: bigint | number;
  uint256: bigint | number;
  string: string;
}

/** The type of one part of a key. Keys have the same bytes as in the Rust SDK. */
export type KeyType = keyof KeyValues;
export type Key<Types extends readonly KeyType[]> = { -readonly [Index in keyof Types]: KeyValues[Types[Index]] };

interface Part {
  write(value: unknown): string;
  /** Matches the part at the start of some digits. */
  pattern: RegExp;
  read(digits: string): unknown;
}

function fixed(bytes: number): Part {
  return {
    write: (value) => digitsOf(value, bytes),
    pattern: new RegExp(`^.{${2 * bytes}}`),
    read: (digits) => `0x${digits}`,
  };
}

function unsigned(bits: number): Part {
  const check = integerOf(bits, false);
  return {
    ...fixed(bits / 8),
    write: (value) =>
      check(value)
        .toString(16)
        .padStart(bits / 4, "0"),
    read: toUnsigned,
  };
}

const PARTS: Record<KeyType, Part> = {
  address: fixed(20),
  bytes32: fixed(32),
  uint64: unsigned(64),
  uint256: unsigned(256),
  string: {
    write: (value) => `${(value as string).split("\0").map(fromText).join("00ff")}0000`,
    pattern: /^(00ff|(?!00)..)*0000/,
    read: (digits) => toText(digits.slice(0, -4).replace(/../g, (byte) => (byte === "ff" ? "" : byte))),
  },
};

const SCAN_PAGE = 256;

abstract class Collection<Types extends readonly KeyType[], Value> {
  private readonly prefix: string;
  private readonly parts: Part[];

  /** The name must be unique among the plugin's collections. */
  constructor(name: string, key: Types) {
    if (name.includes("/")) throw new TypeError("the name of a state collection cannot contain `/`");
    const unknown = key.find((type) => !(type in PARTS));
    if (unknown) throw new TypeError(`\`${unknown}\` is none of the key types ${Object.keys(PARTS).join(", ")}`);
    this.prefix = fromText(`${name}/`);
    this.parts = key.map((type) => PARTS[type]);
  }

  protected abstract read(value: Uint8Array): Value;

  protected bytes(key: readonly unknown[], length = this.parts.length): Uint8Array {
    if (!Array.isArray(key) || key.length !== length) throw new TypeError(`this key is an array of ${length} parts`);
    let digits = this.prefix;
    for (let index = 0; index < length; index++) digits += (this.parts[index] as Part).write(key[index]);
    return Uint8Array.fromHex(digits);
  }

  delete(key: Key<Types>): void {
    host.delete(this.bytes(key));
  }

  /** The entries whose key starts with these parts, in key order. */
  *entries(...first: Partial<Key<Types>> & unknown[]): Generator<[Key<Types>, Value]> {
    const prefix = this.bytes(first, first.length);
    for (
      let page = host.scan(prefix, null, SCAN_PAGE);
      page.length > 0;
      page = host.scan(prefix, page.at(-1)?.[0] ?? null, SCAN_PAGE)
    ) {
      for (const [key, value] of page) {
        let rest = key.toHex().slice(this.prefix.length);
        const parts = this.parts.map(({ pattern, read }) => {
          const digits = pattern.exec(rest)?.[0] ?? "";
          rest = rest.slice(digits.length);
          return read(digits);
        });
        yield [parts as Key<Types>, this.read(value)];
      }
    }
  }
}

/** Entries whose values are JSON, in which bigints may appear. */
export class StateMap<const Types extends readonly KeyType[], Value = unknown> extends Collection<Types, Value> {
  get(key: Key<Types>): Value | undefined {
    const value = host.get(this.bytes(key));
    return value ? this.read(value) : undefined;
  }

  set(key: Key<Types>, value: Value): void {
    const text = JSON.stringify(value, (_, item: unknown) =>
      typeof item === "bigint" ? { $bigint: item.toString() } : item,
    );
    host.set(this.bytes(key), Uint8Array.fromHex(fromText(text)));
  }

  protected read(value: Uint8Array): Value {
    return JSON.parse(toText(value.toHex()), (_, item) =>
      typeof item?.$bigint === "string" ? BigInt(item.$bigint) : item,
    );
  }
}

/** Running totals that start at zero, and hold up to 512 bits. */
export class Sums<const Types extends readonly KeyType[]> extends Collection<Types, bigint> {
  /** Adds to a total, and returns the new one. */
  add(key: Key<Types>, amount: bigint | number): bigint {
    return this.read(host.add(this.bytes(key), Uint8Array.fromHex(fromSigned(BigInt(amount)))));
  }

  get(key: Key<Types>): bigint {
    return this.read(host.get(this.bytes(key)) ?? new Uint8Array());
  }

  protected read(value: Uint8Array): bigint {
    return toSigned(value.toHex());
  }
}
