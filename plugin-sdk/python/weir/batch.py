"""What a transform and the invalidate hook are given."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, TypeVar

from wit_world.imports import config
from wit_world.imports import log as host_log

from .abi import Event
from .evm import Block, Log, Transaction
from .plugin import Params
from .table import JsonTable, Row, Table
from .wire import DELETE, records

E = TypeVar("E", bound=Event)
R = TypeVar("R", bound=Row)


class Place:
    """What an iterator last handed out, until it ends. Errors name it."""

    current: Log | str | None = None

    def describe(self) -> str:
        if isinstance(self.current, Log):
            return f"\n  in log {self.current.index} of transaction 0x{self.current.transaction_hash.hex()}"
        return f"\n  in {self.current}" if self.current else ""


PLACE = Place()


@dataclass
class Item:
    """One input's message in a step. That of a chain has no tables."""

    name: str
    tables: Sequence[Table]
    sequence: int
    data: bytes

    @cached_property
    def block(self) -> Block:
        return Block(self.data)


@dataclass
class Records:
    _items: Sequence[Item]
    _inputs: Mapping[str, Sequence[Table]]

    def rows(self, table: type[R]) -> Iterator[R]:
        """The rows inserted or upserted in a table, in order."""
        return (table(**cells) for cells in self._records(table._table, is_delete=False))

    def objects(self, table: JsonTable) -> Iterator[dict[str, Any]]:
        """The objects of a JSON table, in order."""
        return self._records(table._table, is_delete=False)

    def deletes(self, table: type[Row]) -> Iterator[dict[str, Any]]:
        """The keys deleted from a keyed table, in order."""
        for cells in self._records(table._table, is_delete=True):
            yield {field: cells[field] for field in table._table.key}

    def _records(self, table: Table, is_delete: bool) -> Iterator[dict[str, Any]]:
        if not any(table in tables for tables in self._inputs.values()):
            raise LookupError(f"table `{table.name}` is not among those that are read here")
        for item in self._items:
            for index, (position, op, row) in enumerate(records(item.data) if table in item.tables else ()):
                if item.tables[position] is table and (op == DELETE) == is_delete:
                    PLACE.current = f"record {index} of message {item.sequence} of input `{item.name}`"
                    yield table.read(row)
        PLACE.current = None


@dataclass
class Reorg(Records):
    """A reorg, and one page of this plugin's rows that it removed."""

    input: str
    """The input that was cut."""
    sequence: int
    """The input's messages at or above this sequence are void."""
    kept_block: int | None
    """The last block that still stands."""


@dataclass
class Batch(Records):
    """All that the inputs hold for one block, or one pushed request."""

    block_number: int | None
    time: datetime

    @cached_property
    def params(self) -> Params:
        """The values of `--param NAME=VALUE`."""
        return dict(config.params())

    def input(self, name: str) -> "Batch":
        """Only what one input holds."""
        if name not in self._inputs:
            raise LookupError(f"the plugin has no input `{name}`")
        items = [item for item in self._items if item.name == name]
        return Batch(items, {name: self._inputs[name]}, self.block_number, self.time)

    @property
    def blocks(self) -> list[Block]:
        """The block of each chain input that has one in this step."""
        return [item.block for item in self._items if not item.tables]

    def logs(self) -> Iterator[Log]:
        """The matching logs, undecoded."""
        for block in self.blocks:
            for log in block.logs:
                PLACE.current = log
                yield log
        PLACE.current = None

    def events(self, *events: type[E]) -> Iterator[tuple[E, Log]]:
        """The matching logs that are one of these events. Those with its signature but not its shape are counted."""
        skipped: Counter[str] = Counter()
        for log in self.logs():
            claimed = None
            for event in events:
                if log.topics and log.topics[0] == event.event_topic:
                    claimed = event
                    if (decoded := event.from_log(log)) is not None:
                        yield decoded, log
                        break
            else:
                if claimed and claimed.event_is_strict:
                    raise TypeError(f"a log does not fit {claimed.event_signature}")
                if claimed:
                    skipped[claimed.event_signature] += 1
        for signature, count in skipped.items():
            host_log.write(host_log.Level.DEBUG, f"skipped logs that do not fit {signature}: {count}")

    def transactions(self) -> Iterator[Transaction]:
        """The transactions that a transaction filter matches."""
        for block in self.blocks:
            for transaction in block.transactions:
                PLACE.current = f"transaction 0x{transaction.hash.hex()}"
                yield transaction
        PLACE.current = None
