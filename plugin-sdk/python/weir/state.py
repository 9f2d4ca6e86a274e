"""What a plugin keeps between steps. The host stores it, and rolls it back on a reorg.

A key is a tuple of `Address`, `Bytes32`, `U64`, `U256` and `str` parts, with the same bytes as in the Rust SDK.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from wit_world.imports import state as host

from .kinds import address_bytes, name_of, shortest_signed

V = TypeVar("V")
Key = tuple[Any, ...]
SCAN_PAGE = 256


class Part(NamedTuple):
    write: Callable[[Any], bytes]
    pattern: bytes
    read: Callable[[bytes], object]


def word_bytes(word: bytes) -> bytes:
    if len(word) != 32:
        raise ValueError("expected 32 bytes")
    return word


PARTS = {
    "address": Part(address_bytes, rb"(.{20})", lambda raw: "0x" + raw.hex()),
    "bytes32": Part(word_bytes, rb"(.{32})", bytes),
    "uint64": Part(lambda value: int.to_bytes(value, 8), rb"(.{8})", int.from_bytes),
    "uint256": Part(lambda value: int.to_bytes(value, 32), rb"(.{32})", int.from_bytes),
    "string": Part(
        lambda text: str.encode(text).replace(b"\0", b"\0\xff") + b"\0\0",
        rb"((?:\x00\xff|[^\x00])*)\x00\x00",
        lambda raw: raw.replace(b"\xff", b"").decode(),
    ),
}


class Collection(ABC, Generic[V]):
    def __init__(self, name: str, *key: object) -> None:
        """`name` must be unique among the plugin's collections. `key` gives the type of each part of a key."""
        if "/" in name:
            raise ValueError("the name of a state collection cannot contain `/`")
        if unknown := [name_of(hint) for hint in key if name_of(hint) not in PARTS]:
            raise TypeError(f"`{unknown[0]}` is none of the key types {', '.join(PARTS)}")
        self._prefix = f"{name}/".encode()
        self._parts = [PARTS[name_of(hint)] for hint in key]
        self._pattern = re.compile(b"".join(part.pattern for part in self._parts), re.DOTALL)

    @abstractmethod
    def _read(self, value: bytes) -> V: ...

    def _bytes(self, key: Key, is_whole: bool = True) -> bytes:
        if type(key) is not tuple or (is_whole and len(key) != len(self._parts)):
            raise TypeError(f"this key is a tuple of {len(self._parts)} parts")
        return self._prefix + b"".join([part.write(value) for part, value in zip(self._parts, key, strict=False)])

    def delete(self, key: Key) -> None:
        host.delete(self._bytes(key))

    def entries(self, *first: object) -> Iterator[tuple[Key, V]]:
        """The entries whose key starts with these parts, in key order."""
        prefix, after = self._bytes(first, is_whole=False), None
        while page := host.scan(prefix, after, SCAN_PAGE):
            for after, value in page:
                match = self._pattern.fullmatch(after, len(self._prefix))
                if not match:
                    raise TypeError("a key was stored with other types; raise state_version, and load with --replay")
                key = tuple(part.read(raw) for part, raw in zip(self._parts, match.groups(), strict=True))
                yield key, self._read(value)


class StateMap(Collection[V]):
    """Entries whose values are JSON."""

    def get(self, key: Key) -> V | None:
        value = host.get(self._bytes(key))
        return None if value is None else self._read(value)

    def set(self, key: Key, value: V) -> None:
        host.set(self._bytes(key), json.dumps(value, separators=(",", ":")).encode())

    def _read(self, value: bytes) -> V:
        decoded: V = json.loads(value)
        return decoded


class Sums(Collection[int]):
    """Running totals that start at zero, and hold up to 512 bits."""

    def add(self, key: Key, amount: int) -> int:
        """Adds to a total, and returns the new one."""
        return self._read(host.add(self._bytes(key), shortest_signed(amount)))

    def get(self, key: Key) -> int:
        return self._read(host.get(self._bytes(key)) or b"")

    def _read(self, value: bytes) -> int:
        return int.from_bytes(value, signed=True)
