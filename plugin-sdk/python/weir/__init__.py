"""Write weir plugins in Python. A script assigns a `Plugin` to the name `plugin`."""

from .abi import Event, decode, selector
from .batch import Batch, Reorg
from .evm import Block, Log, Transaction
from .keccak import keccak256
from .kinds import I32, I64, I256, U32, U64, U256, Address, BigInt, Bytes32, Indexed, Json
from .plugin import Chain, LogFilter, Params, Plugin, Rows, TransactionFilter, eth_call
from .state import StateMap, Sums
from .table import JsonTable, Row

__all__ = [
    "I32",
    "I64",
    "I256",
    "U32",
    "U64",
    "U256",
    "Address",
    "Batch",
    "BigInt",
    "Block",
    "Bytes32",
    "Chain",
    "Event",
    "Indexed",
    "Json",
    "JsonTable",
    "Log",
    "LogFilter",
    "Params",
    "Plugin",
    "Reorg",
    "Row",
    "Rows",
    "StateMap",
    "Sums",
    "Transaction",
    "TransactionFilter",
    "decode",
    "eth_call",
    "keccak256",
    "selector",
]
