"""Annotations that give a field its Solidity type and its column type.

Beside these, `bool`, `float`, `str`, `bytes`, `datetime`, `list[T]` and `T | None` work.
`Annotated[int, "int24"]` names any other Solidity type, and `Annotated[list[T], 3]` an array of fixed length.
"""

import keyword
from dataclasses import fields
from datetime import datetime
from typing import Annotated, Any, TypeAlias, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")

Address: TypeAlias = Annotated[str, "address"]
Bytes32: TypeAlias = Annotated[bytes, "bytes32"]
U32: TypeAlias = Annotated[int, "uint32"]
U64: TypeAlias = Annotated[int, "uint64"]
U256: TypeAlias = Annotated[int, "uint256"]
I32: TypeAlias = Annotated[int, "int32"]
I64: TypeAlias = Annotated[int, "int64"]
I256: TypeAlias = Annotated[int, "int256"]
BigInt: TypeAlias = Annotated[int, "bigint"]
Json: TypeAlias = Annotated[Any, "json"]
Indexed: TypeAlias = Annotated[T, "indexed"]

PLAIN = {bool: "bool", float: "double", str: "string", bytes: "bytes", datetime: "timestamp"}


def unwrap(hint: object) -> tuple[Any, tuple[object, ...]]:
    """A hint's type, and its annotations."""
    return (get_args(hint)[0], get_args(hint)[1:]) if get_origin(hint) is Annotated else (hint, ())


def name_of(hint: object) -> str:
    """The name of a type that is not a list or a struct."""
    base, notes = unwrap(hint)
    names = [note for note in notes if isinstance(note, str) and note != "indexed"]
    if not names and base not in PLAIN:
        raise TypeError(f"{base!r} does not say how it is stored; use a type such as weir.U64, weir.U256 or weir.Json")
    return names[-1] if names else PLAIN[base]


def hints_of(cls: type[Any]) -> dict[str, Any]:
    """A dataclass's fields, in order."""
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in fields(cls)}


def public_name(field: str) -> str:
    """The field `from_` is `from` outside Python."""
    return field[:-1] if field.endswith("_") and keyword.iskeyword(field[:-1]) else field


def address_bytes(address: str) -> bytes:
    """The 20 bytes of an address."""
    raw = bytes.fromhex(address[2:]) if address[:2] == "0x" else b""
    if len(raw) != 20:
        raise ValueError("expected 0x and 40 hex digits")
    return raw


def shortest_signed(value: int) -> bytes:
    """Big-endian two's complement, in which zero is empty."""
    return value.to_bytes((value if value > 0 else ~value).bit_length() // 8 + 1, signed=True) if value else b""
