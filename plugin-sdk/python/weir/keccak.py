"""Ethereum's hash, whose padding is not that of hashlib's SHA-3."""

import struct

RATE_BYTES = 136


def rotate(lane: int, bits: int) -> int:
    return (lane << bits | lane >> 64 - bits) % 2**64


def permute(lanes: list[int]) -> list[int]:
    """Keccak-f[1600], with its constants computed as FIPS 202 defines them."""
    feedback = 1
    for _ in range(24):
        parity = [lanes[x] ^ lanes[x + 5] ^ lanes[x + 10] ^ lanes[x + 15] ^ lanes[x + 20] for x in range(5)]
        lanes = [lane ^ parity[(i - 1) % 5] ^ rotate(parity[(i + 1) % 5], 1) for i, lane in enumerate(lanes)]
        moved, x, y = lanes.copy(), 1, 0
        for step in range(1, 25):
            lane, x, y = lanes[x + 5 * y], y, (2 * x + 3 * y) % 5
            moved[x + 5 * y] = rotate(lane, step * (step + 1) // 2 % 64)
        rows = [moved[start : start + 5] for start in range(0, 25, 5)]
        lanes = [row[x] ^ (~row[(x + 1) % 5] & row[(x + 2) % 5]) for row in rows for x in range(5)]
        for bit in range(7):
            lanes[0] ^= (feedback & 1) << 2**bit - 1
            feedback = feedback << 1 ^ (0x171 if feedback & 0x80 else 0)
    return lanes


def keccak256(data: bytes) -> bytes:
    """It takes milliseconds, so call it at the top level, which runs once, at build time."""
    padded = bytearray(data + b"\x01" + bytes(-(len(data) + 1) % RATE_BYTES))
    padded[-1] |= 0x80
    lanes = [0] * 25
    for words in struct.iter_unpack("<17Q", padded):
        lanes = permute([lane ^ word for lane, word in zip(lanes, words + (0,) * 8, strict=True)])
    return struct.pack("<4Q", *lanes[:4])
