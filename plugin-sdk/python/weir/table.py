"""Tables, and their rows as protobuf."""

import json
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from types import NoneType
from typing import Any, ClassVar, dataclass_transform, get_args, get_origin

from .kinds import address_bytes, hints_of, name_of, public_name, shortest_signed, unwrap
from .wire import DELETE, INSERT, UPSERT, fields, varint, with_length

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
DOUBLE = struct.Struct("<d")


def json_form(value: object) -> object:
    """What stands in JSON for a value that it lacks."""
    if isinstance(value, bytes):
        return "0x" + value.hex()
    if isinstance(value, datetime):
        return value.isoformat()
    if is_dataclass(value):
        return {public_name(name): item for name, item in vars(value).items()}
    raise TypeError(f"{type(value).__name__} has no JSON form")


def to_json(value: object) -> bytes:
    return json.dumps(value, default=json_form, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()


@dataclass(frozen=True, slots=True)
class Codec:
    kind: str
    wire_type: int
    write: Callable[[Any], bytes]
    read: Callable[[Any], object]


def zigzag(value: int) -> bytes:
    return varint(2 * value if value >= 0 else ~(2 * value))


def unzigzag(raw: int) -> int:
    return raw >> 1 ^ -(raw & 1)


def shortest_unsigned(value: int) -> bytes:
    return with_length(value.to_bytes((value.bit_length() + 7) // 8))


def integer(bits: int, signed: bool) -> Codec:
    """The narrowest column that holds such an integer."""
    width = next(width for width in (32, 64, 256, 512) if bits <= width)
    start, end = (-(2 ** (bits - 1)), 2 ** (bits - 1)) if signed else (0, 2**bits)
    put: Callable[[int], bytes]
    read: Callable[[Any], int]
    if width <= 64:
        put, read = (zigzag, unzigzag) if signed else (varint, int)
    else:
        put = (lambda value: with_length(shortest_signed(value))) if signed else shortest_unsigned
        read = lambda raw: int.from_bytes(raw, signed=signed)  # noqa: E731

    def write(value: object) -> bytes:
        if type(value) is not int or not start <= value < end:
            raise ValueError(f"expected {'a signed' if signed else 'an unsigned'} integer of {bits} bits")
        return put(value)

    kind = "BIGINT" if width == 512 else f"{'' if signed else 'U'}INT{width}"
    return Codec(kind, 0 if width <= 64 else 2, write, read)


@lru_cache(maxsize=1)
def write_time(time: datetime) -> bytes:
    """Cached, as a block's rows mostly share one time."""
    return zigzag((time - EPOCH) // MICROSECOND)


def write_bool(value: object) -> bytes:
    if not isinstance(value, bool):
        raise TypeError("expected a bool")
    return varint(value)


CODECS = {
    "bool": Codec("BOOLEAN", 0, write_bool, bool),
    "bigint": integer(512, signed=True),
    "double": Codec("DOUBLE", 1, DOUBLE.pack, lambda raw: DOUBLE.unpack(raw)[0]),
    "string": Codec("TEXT", 2, lambda text: with_length(str.encode(text)), bytes.decode),
    "bytes": Codec("BYTES", 2, with_length, bytes),
    "address": Codec("ADDRESS", 2, lambda address: b"\x14" + address_bytes(address), lambda raw: "0x" + raw.hex()),
    "timestamp": Codec("TIMESTAMP", 0, write_time, lambda raw: EPOCH + unzigzag(raw) * MICROSECOND),
    "json": Codec("JSON", 2, lambda value: with_length(to_json(value)), json.loads),
}


class Column:
    def __init__(self, field: str, hint: object, number: int) -> None:
        base = unwrap(hint)[0]
        self.field = field
        self.is_list = get_origin(base) is list
        self.nullable = NoneType in get_args(base)
        if self.is_list or self.nullable:
            hint = next(item for item in get_args(base) if item is not NoneType)
        name = re.sub(r"^(bytes\d+|function)$", "bytes", name_of(hint))
        sized = re.fullmatch(r"(u?)int(\d+)", name)
        self.codec = integer(int(sized[2]), signed=not sized[1]) if sized else CODECS[name]
        self.tag = varint(number << 3 | self.codec.wire_type)


class Table:
    """A table's declaration, and how its rows are written and read."""

    def __init__(self, name: str, kind: str, columns: Sequence[Column] = (), key: Sequence[str] = ()) -> None:
        self.name, self.kind, self.columns, self.key = name, kind, columns, key
        self.op = UPSERT if kind == "KEYED" else INSERT

    def write(self, columns: Sequence[Column], cells: Mapping[str, Any]) -> bytes:
        parts: list[bytes] = []
        for column in columns:
            value = cells[column.field]
            try:
                if column.is_list:
                    parts += [column.tag + column.codec.write(item) for item in value]
                elif value is not None or not column.nullable:
                    parts += column.tag, column.codec.write(value)
            except (TypeError, ValueError, struct.error) as error:
                raise TypeError(
                    f"column `{column.field}` of table `{self.name}` cannot be {value!r}: {error}"
                ) from None
        return b"".join(parts)

    def read(self, row: bytes) -> dict[str, Any]:
        if self.kind == "JSON":
            return dict(json.loads(row))
        cells: dict[str, Any] = {column.field: [] if column.is_list else None for column in self.columns}
        for number, raw in fields(row):
            column = self.columns[number - 1]
            if column.is_list:
                cells[column.field].append(column.codec.read(raw))
            else:
                cells[column.field] = column.codec.read(raw)
        return cells


@dataclass(slots=True)
class Change:
    """A delete, or a row of a JSON table, for a transform to return."""

    table: Table
    op: int
    row: bytes


@dataclass_transform()
class Row:
    """A row of a table, whose columns a subclass lists. The table's name is the subclass's, in snake case.

    With `key`, rows are upserted and deleted by it. With `unique`, no two appended rows share it.
    """

    _table: ClassVar[Table]

    def __init_subclass__(cls, *, table: str = "", key: Sequence[str] = (), unique: Sequence[str] = ()) -> None:
        hints = hints_of(dataclass(cls)).items()
        columns = [Column(field, hint, number) for number, (field, hint) in enumerate(hints, 1)]
        name = table or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        cls._table = Table(name, "KEYED" if key else "APPEND", columns, key or unique)

    @classmethod
    def delete(cls, **key: object) -> Change:
        """Removes a row of a keyed table."""
        table = cls._table
        if table.kind != "KEYED" or set(key) != set(table.key):
            raise TypeError(f"a delete needs a keyed table and exactly its key, which is {list(table.key)}")
        return Change(table, DELETE, table.write([column for column in table.columns if column.field in key], key))


class JsonTable:
    """A table of JSON objects. As an input, one with no name reads a `push` source."""

    def __init__(self, name: str = "") -> None:
        self._table = Table(name, "JSON")

    def row(self, value: Mapping[str, object]) -> Change:
        """Adds an object. Bytes in it become `0x` hex."""
        return Change(self._table, INSERT, to_json(dict(value)))
