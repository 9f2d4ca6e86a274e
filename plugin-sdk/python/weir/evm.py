"""The host's flat rows. The layouts are those of the `weir-abi` crate's `evm` module."""

from dataclasses import dataclass
from datetime import UTC, datetime
from struct import Struct

VERSION = 1
HEADER = Struct("<5I48xIQQ32s32s20sQQ?32s")
LOG = Struct("<20sB32s32s32s32s4I32sI")
TRANSACTION = Struct("<32sIIB?20s?20sQ32sQQ?32s?32s?32sII")


def amount(is_present: bool, raw: bytes) -> int | None:
    return int.from_bytes(raw) if is_present else None


class Block:
    """A block with what the input's filter matched. At `logs` detail only number, timestamp and hash are known."""

    def __init__(self, view: bytes) -> None:
        version, logs, log_bytes, sent, sent_bytes, heap_start, *own = HEADER.unpack_from(view)
        if version != VERSION:
            raise ValueError("the host's block layout is not this library's; build the plugin again")
        self.number: int = own[0]
        self.timestamp: datetime = datetime.fromtimestamp(own[1], UTC)
        self.hash: bytes = own[2]
        self.parent_hash: bytes = own[3]
        self.coinbase: str = "0x" + own[4].hex()
        self.gas_used: int = own[5]
        self.gas_limit: int = own[6]
        self.base_fee: int | None = amount(own[7], own[8])
        heap = view[heap_start:]
        self._sent = [
            Transaction(
                self, row[0], row[1], row[2], row[3] == 1 if row[3] else None, row[4], "0x" + row[5].hex(),
                "0x" + row[7].hex() if row[6] else None, row[8], int.from_bytes(row[9]), row[10], row[11],
                amount(row[12], row[13]), amount(row[14], row[15]), amount(row[16], row[17]),
                heap[row[18] : row[18] + row[19]],
            )
            for row in TRANSACTION.iter_unpack(view[sent : sent + sent_bytes])
        ]  # fmt: skip
        self.transactions: list[Transaction] = [transaction for transaction in self._sent if transaction.matched]
        self.logs: list[Log] = [
            Log(self, "0x" + row[0].hex(), row[2 : 2 + row[1]], heap[row[6] : row[6] + row[7]], *row[8:])
            for row in LOG.iter_unpack(view[logs : logs + log_bytes])
        ]


@dataclass(slots=True)
class Transaction:
    """A transaction with its receipt. For a creation, `to` is the new contract."""

    block: Block
    hash: bytes
    index: int
    kind: int
    succeeded: bool | None
    matched: bool
    from_: str
    to: str | None
    nonce: int
    value: int
    gas_limit: int
    gas_used: int
    gas_price: int | None
    max_fee_per_gas: int | None
    max_priority_fee_per_gas: int | None
    input: bytes


@dataclass(slots=True)
class Log:
    """A log of a receipt. `index` is its position among the block's logs."""

    block: Block
    address: str
    topics: tuple[bytes, ...]
    data: bytes
    index: int
    transaction_index: int
    transaction_hash: bytes
    _transaction_row: int

    @property
    def transaction(self) -> Transaction:
        """It needs `log_transactions=True` on the input."""
        if self._transaction_row >= len(self.block._sent):
            raise LookupError("the log came without its transaction; pass log_transactions=True to the Chain")
        return self.block._sent[self._transaction_row]
