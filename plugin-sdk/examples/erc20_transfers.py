"""Every ERC-20 transfer. `--param tokens=0x…,0x…` narrows it to some tokens."""

from collections.abc import Iterator
from datetime import datetime

from weir import U32, U64, U256, Address, Batch, Chain, Event, Indexed, Params, Plugin, Row


class Transfer(Event):
    from_: Indexed[Address]
    to: Indexed[Address]
    value: U256


class Transfers(Row, unique=("block_number", "log_index")):
    block_number: U64
    log_index: U32
    timestamp: datetime
    tx_hash: bytes
    token: Address
    from_: Address
    to: Address
    value: U256


def chain(params: Params) -> Chain:
    return Chain(logs=[Transfer.log_filter(params["tokens"].split(",") if "tokens" in params else [])])


def transform(batch: Batch) -> Iterator[Transfers]:
    for event, log in batch.events(Transfer):
        block = log.block
        yield Transfers(
            block.number,
            log.index,
            block.timestamp,
            log.transaction_hash,
            log.address,
            event.from_,
            event.to,
            event.value,
        )


plugin = Plugin(params=["tokens"], inputs={"chain": chain}, tables=[Transfers], transform=transform)
