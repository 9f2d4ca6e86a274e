"""Solidity's events and ABI decoding. A struct is a dataclass."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from functools import cache
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform, get_args, get_origin

from .evm import Log
from .keccak import keccak256
from .kinds import hints_of, name_of, unwrap
from .plugin import LogFilter

T = TypeVar("T")
WORD = 32


class MisfitError(ValueError):
    """The data does not fit its ABI types."""


class Reader:
    """Bounded reads. Offsets can point many values at the same data, which would take without end."""

    __slots__ = ("budget", "data")

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.budget = 32768 + 16 * len(data)

    def take(self, at: int, length: int) -> bytes:
        self.budget -= length
        if at + length > len(self.data) or self.budget < 0:
            raise MisfitError
        return self.data[at : at + length]

    def count(self, at: int) -> int:
        return int.from_bytes(self.take(at, WORD))


@dataclass(frozen=True, slots=True)
class Codec:
    name: str
    size: int | None
    read: Callable[[Reader, int], Any]
    mask: Callable[[bytes], Any] = bytes
    """The value of an indexed field, whatever its padding holds. For a type of several words, the hash."""

    def member(self, reader: Reader, start: int, head: int) -> object:
        """Reads the value whose head is at `head`, in a sequence that begins at `start`."""
        return self.read(reader, start + reader.count(head) if self.size is None else head)


def scalar(name: str, mask: Callable[[bytes], T], is_clean: Callable[[bytes, T], bool]) -> Codec:
    def read(reader: Reader, at: int) -> T:
        word = reader.take(at, WORD)
        value = mask(word)
        if not is_clean(word, value):
            raise MisfitError
        return value

    return Codec(name, WORD, read, mask)


def elementary(name: str) -> Codec:
    if name == "address":
        return scalar(name, lambda word: "0x" + word[12:].hex(), lambda word, _: not any(word[:12]))
    if name == "bool":
        return scalar(name, any, lambda word, _: int.from_bytes(word) < 2)
    if name == "bytes":
        return Codec(name, None, lambda reader, at: reader.take(at + WORD, reader.count(at)))
    if name == "string":
        return Codec(name, None, lambda reader, at: reader.take(at + WORD, reader.count(at)).decode())
    match = re.fullmatch(r"(u?int|bytes)([1-9]\d*)", "bytes24" if name == "function" else name)
    kind, width = (match[1], int(match[2])) if match else ("", 0)
    if kind == "bytes" and width <= WORD:
        return scalar(name, lambda word: word[:width], lambda word, _: not any(word[width:]))
    if kind.endswith("int") and width % 8 == 0 and width <= 256:
        signed, spare = kind == "int", WORD - width // 8
        return scalar(
            name,
            lambda word: int.from_bytes(word[spare:], signed=signed),
            lambda word, value: not spare or int.from_bytes(word, signed=signed) == value,
        )
    raise TypeError(f"`{name}` is not a Solidity type")


def array(item: Codec, length: int | None) -> Codec:
    stride = item.size or WORD

    def read(reader: Reader, at: int) -> list[object]:
        start, items = (at + WORD, reader.count(at)) if length is None else (at, length)
        return [item.member(reader, start, head) for head in range(start, start + items * stride, stride)]

    return Codec(f"{item.name}[{length or ''}]", length and item.size and length * item.size, read)


def struct(make: Callable[..., object], members: Sequence[Codec]) -> Codec:
    placed, size = [], 0
    for member in members:
        placed.append((member, size))
        size += member.size or WORD
    return Codec(
        f"({','.join(member.name for member in members)})",
        size if all(member.size for member in members) else None,
        lambda reader, at: make(*[member.member(reader, at, at + head) for member, head in placed]),
    )


@cache
def codec_of(hint: object) -> Codec:
    base, notes = unwrap(hint)
    if get_origin(base) is list:
        return array(codec_of(get_args(base)[0]), next((note for note in notes if isinstance(note, int)), None))
    if isinstance(base, type) and is_dataclass(base):
        return struct(base, [codec_of(field) for field in hints_of(base).values()])
    return elementary(name_of(hint))


def try_read(codec: Codec, data: bytes) -> Any:
    try:
        return codec.read(Reader(data), 0)
    except (MisfitError, UnicodeDecodeError):
        return None


def decode(fields: type[T], data: bytes) -> T | None:
    """Decodes return data or arguments as the fields of a dataclass, if they fit."""
    value: T | None = try_read(codec_of(fields), data)  # type: ignore[arg-type, unused-ignore]
    return value


def selector(signature: str) -> bytes:
    """The four bytes that call a function, given as `"balanceOf(address)"`."""
    return keccak256(signature.encode())[:4]


@dataclass_transform()
class Event:
    """A Solidity event, whose fields a subclass lists. The subclass's name is the event's, unless `name` is given.

    With `strict=True`, a log that has its signature but not its shape halts the plugin.
    An indexed string, array or struct is its hash: declare it as `Indexed[Annotated[bytes, "string"]]`.
    """

    event_signature: ClassVar[str]
    event_topic: ClassVar[bytes]
    event_is_strict: ClassVar[bool]
    _indexed: ClassVar[list[tuple[int, Callable[[bytes], object]]]]
    _body: ClassVar[Codec]

    def __init_subclass__(cls, *, name: str | None = None, strict: bool = False) -> None:
        names, body, cls._indexed = [], [], []
        for position, hint in enumerate(hints_of(dataclass(cls)).values()):
            base, notes = unwrap(hint)
            is_hash = "indexed" in notes and base is bytes and re.search(r"^string$|[\])]$", name_of(hint))
            codec = Codec(name_of(hint), None, Reader.count) if is_hash else codec_of(hint)
            names.append(codec.name)
            if "indexed" in notes:
                cls._indexed.append((position, codec.mask))
            else:
                body.append(codec)
        cls._body = struct(lambda *values: list(values), body)
        cls.event_signature = f"{name or cls.__name__}({','.join(names)})"
        cls.event_topic = keccak256(cls.event_signature.encode())
        cls.event_is_strict = strict

    @classmethod
    def log_filter(cls, addresses: Sequence[str] = (), topics: Sequence[Sequence[str]] = ()) -> LogFilter:
        """Selects this event. `topics` start at the first indexed field, and are hex: words or addresses."""
        padded = [["0x" + value.removeprefix("0x").rjust(64, "0") for value in values] for values in topics]
        return LogFilter(addresses, [["0x" + cls.event_topic.hex()], *padded])

    @classmethod
    def from_log(cls, log: Log) -> Self | None:
        """The event, if the log has its signature, its number of topics and valid data."""
        topics, data, body = log.topics, log.data, cls._body
        if len(topics) != len(cls._indexed) + 1 or topics[0] != cls.event_topic or body.size not in (None, len(data)):
            return None
        values = try_read(body, data)
        if values is None:
            return None
        for number, (position, mask) in enumerate(cls._indexed, 1):
            values.insert(position, mask(topics[number]))
        return cls(*values)
