"""What a plugin declares."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from componentize_py_types import Err
from wit_world.imports import eth_call as host

from .kinds import address_bytes
from .table import Change, JsonTable, Row

if TYPE_CHECKING:
    from .batch import Batch, Reorg

Params: TypeAlias = Mapping[str, str]
AnyTable: TypeAlias = type[Row] | JsonTable
Output: TypeAlias = Iterable[Row | Change | Mapping[str, object]] | None


@dataclass(frozen=True)
class LogFilter:
    """Selects logs. Each list is a set of alternatives in hex, and an empty one matches anything."""

    addresses: Sequence[str] = ()
    topics: Sequence[Sequence[str]] = ()


@dataclass(frozen=True)
class TransactionFilter:
    """Selects transactions by sender, recipient and the function that they call."""

    from_: Sequence[str] = ()
    to: Sequence[str] = ()
    selectors: Sequence[bytes] = ()


@dataclass(frozen=True)
class Chain:
    """An input that reads what these filters select from an EVM chain."""

    logs: Sequence[LogFilter] = ()
    transactions: Sequence[TransactionFilter] = ()
    log_transactions: bool = False
    """Makes `log.transaction` work."""
    every_block: bool = False
    """Runs a step for blocks with no match too."""


class Rows:
    """An input that reads these tables of another plugin, or pushed JSON."""

    def __init__(self, *tables: AnyTable) -> None:
        self.tables = [table._table for table in tables]


Input: TypeAlias = Chain | Callable[[Params], Chain] | Rows


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """A plugin. Each step runs in a fresh instance, so only state outlives it."""

    inputs: Mapping[str, Input]
    """By name, in the order in which `--input` gives them streams."""
    transform: Callable[["Batch"], Output]
    tables: Sequence[AnyTable] = ()
    """With none, `transform` returns dicts, which go to a JSON table named `rows`."""
    params: Sequence[str] = ()
    """The names of the params that it takes. Any other is refused at load."""
    invalidate: Callable[["Reorg"], Output] | None = None
    """Runs after a reorg has removed rows of this plugin. It may read state, but not write it."""
    notices: Sequence[AnyTable] = ()
    """The tables that `invalidate` writes, in the stream `NAME.notices`."""
    name: str = ""
    """The default is the name of the project's folder, or of the script."""
    version: str = "0.1.0"
    start_block: int | None = None
    state_version: int = 0
    """Raise it when what state holds changes."""
    uses_eth_call: bool = False


def eth_call(calls: Iterable[tuple[str, bytes]]) -> list[tuple[bool, bytes]]:
    """Calls each contract with its calldata at the step's block. Gives whether it succeeded, and its data."""
    answers = host.call([host.Request(address_bytes(contract), data) for contract, data in calls])
    return [(not isinstance(answer, Err), answer.value) for answer in answers]
