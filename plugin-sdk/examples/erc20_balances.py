"""Each holder's balance of each ERC-20 token: the same rows and state as the Rust example of this name."""

from collections import Counter
from collections.abc import Iterator

from weir import U256, Address, Batch, BigInt, Chain, Event, Indexed, Plugin, Row, Sums


class Transfer(Event):
    from_: Indexed[Address]
    to: Indexed[Address]
    value: U256


class Balances(Row, key=("token", "holder")):
    token: Address
    holder: Address
    balance: BigInt


TOTALS = Sums("balances", Address, Address)


def transform(batch: Batch) -> Iterator[Balances]:
    changes: Counter[tuple[str, str]] = Counter()
    for event, log in batch.events(Transfer):
        changes[log.address, event.from_] -= event.value
        changes[log.address, event.to] += event.value
    for key, amount in changes.items():
        yield Balances(*key, balance=TOTALS.add(key, amount))


plugin = Plugin(inputs={"chain": Chain(logs=[Transfer.log_filter()])}, tables=[Balances], transform=transform)
