import { digitsOf, type Hex } from "./digits.ts";

const RATE_BYTES = 136;
const LANE = (1n << 64n) - 1n;

function rotate(lane: bigint, bits: number): bigint {
  return ((lane << BigInt(bits)) | (lane >> BigInt(64 - bits))) & LANE;
}

/** Keccak-f[1600], with its constants computed as FIPS 202 defines them. */
function permute(lanes: BigUint64Array): void {
  const at = (x: number, y: number): bigint => lanes[(x % 5) + 5 * y] as bigint;
  let feedback = 1;
  for (let round = 0; round < 24; round++) {
    const parity = [0, 1, 2, 3, 4].map((x) => at(x, 0) ^ at(x, 1) ^ at(x, 2) ^ at(x, 3) ^ at(x, 4));
    const spread = parity.map((_, x) => (parity[(x + 4) % 5] as bigint) ^ rotate(parity[(x + 1) % 5] as bigint, 1));
    lanes.set(lanes.map((lane, index) => lane ^ (spread[index % 5] as bigint)));
    for (let step = 1, x = 1, y = 0, moving = at(1, 0); step <= 24; step++) {
      [x, y] = [y, (2 * x + 3 * y) % 5];
      [moving, lanes[x + 5 * y]] = [at(x, y), rotate(moving, ((step * (step + 1)) / 2) % 64)];
    }
    lanes.set(lanes.map((lane, i) => lane ^ (~at(i + 1, Math.floor(i / 5)) & at(i + 2, Math.floor(i / 5)))));
    for (let bit = 0; bit < 7; bit++) {
      if (feedback & 1) lanes[0] = at(0, 0) ^ (1n << BigInt(2 ** bit - 1));
      feedback = ((feedback << 1) ^ (feedback & 0x80 ? 0x71 : 0)) & 0xff;
    }
  }
}

/** Ethereum's hash. It takes milliseconds, so call it at the top level, which runs once, at build time. */
export function keccak256(data: Hex): Hex {
  const message = Uint8Array.fromHex(digitsOf(data));
  const padded = new Uint8Array((Math.floor(message.length / RATE_BYTES) + 1) * RATE_BYTES);
  padded.set(message);
  padded[padded.length - 1] = 0x80;
  padded[message.length] = (padded[message.length] as number) | 1;
  const lanes = new BigUint64Array(25);
  for (let offset = 0; offset < padded.length; offset += RATE_BYTES) {
    lanes.set(new BigUint64Array(padded.buffer, offset, RATE_BYTES / 8).map((word, i) => word ^ (lanes[i] as bigint)));
    permute(lanes);
  }
  return `0x${new Uint8Array(lanes.buffer, 0, 32).toHex()}`;
}
