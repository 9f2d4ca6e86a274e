"""Protobuf, as records and rows use it."""

from collections.abc import Iterator
from typing import Any

INSERT, UPSERT, DELETE = range(3)


def encode_varint(value: int) -> bytes:
    out = bytearray()
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


SMALL = [encode_varint(value) for value in range(1024)]


def varint(value: int) -> bytes:
    return SMALL[value] if value < 1024 else encode_varint(value)


def with_length(data: bytes) -> bytes:
    return varint(len(data)) + data


def take_varint(message: bytes, at: int) -> tuple[int, int]:
    """The value at `at`, and where it ends."""
    value = shift = 0
    while message[at] >= 0x80:
        value |= (message[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return value | message[at] << shift, at + 1


def fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, with an `int` for a varint and otherwise `bytes`."""
    at = 0
    while at < len(message):
        tag, at = take_varint(message, at)
        value, at = (8, at) if tag & 7 == 1 else take_varint(message, at)
        if tag & 7 == 0:
            yield tag >> 3, value
        else:
            yield tag >> 3, message[at : at + value]
            at += value


def records(message: bytes) -> Iterator[tuple[int, int, bytes]]:
    """The table, operation and row of each record of a `weir.v1.Records` message."""
    for _, record in fields(message):
        parts = dict(fields(record))
        yield parts.get(1, 0), parts.get(2, INSERT), parts.get(3, b"")
