//! The Python source of a plugin for a contract.

use alloy_dyn_abi::DynSolType;
use anyhow::Result;

use super::{Column, Contract, Event, Field, Kind, escaped, join};

const KEYWORDS: &str = "and as assert async await break class continue def del elif else except finally for from \
    global if import in is lambda nonlocal not or pass raise return try while with yield";

fn name(field: &Field) -> String {
    escaped(&field.name, KEYWORDS)
}

fn scalar_type(scalar: &DynSolType) -> String {
    match *scalar {
        DynSolType::Uint(bits @ (32 | 64 | 256)) => format!("weir.U{bits}"),
        DynSolType::Int(bits @ (32 | 64 | 256)) => format!("weir.I{bits}"),
        DynSolType::Uint(_) | DynSolType::Int(_) => format!("Annotated[int, \"{scalar}\"]"),
        DynSolType::FixedBytes(32) => "weir.Bytes32".into(),
        DynSolType::FixedBytes(_) | DynSolType::Function => format!("Annotated[bytes, \"{scalar}\"]"),
        DynSolType::Address => "weir.Address".into(),
        DynSolType::String => "str".into(),
        _ => scalar.to_string(),
    }
}

fn abi_type(kind: &Kind) -> String {
    match kind {
        Kind::Scalar(scalar) => scalar_type(scalar),
        Kind::Array(item, None) => format!("list[{}]", abi_type(item)),
        Kind::Array(item, Some(length)) => format!("Annotated[list[{}], {length}]", abi_type(item)),
        Kind::Struct(inner) => inner.name.clone(),
    }
}

fn canonical(kind: &Kind) -> String {
    kind.spelled(&|inner| format!("({})", join(&inner.fields, ",", |field| canonical(&field.kind))))
}

fn members(fields: &[Field]) -> String {
    let each = |field: &Field| {
        let kind = match field.column() {
            Column::Hash => format!("weir.Indexed[Annotated[bytes, \"{}\"]]", canonical(&field.kind)),
            _ if field.is_indexed => format!("weir.Indexed[{}]", abi_type(&field.kind)),
            _ => abi_type(&field.kind),
        };
        format!("    {}: {kind}\n", name(field))
    };
    if fields.is_empty() { "    pass\n".into() } else { join(fields, "", each) }
}

/// Integers of over 32 bits become decimal strings.
fn json(kind: &Kind, value: &str) -> String {
    match kind {
        Kind::Scalar(DynSolType::Uint(33..) | DynSolType::Int(33..)) => format!("str({value})"),
        Kind::Scalar(_) => value.into(),
        Kind::Array(item, _) => format!("[{} for item in {value}]", json(item, "item")),
        Kind::Struct(inner) => {
            let member =
                |field: &Field| format!("{:?}: {}", field.name, json(&field.kind, &format!("{value}.{}", name(field))));
            format!("{{{}}}", join(&inner.fields, ", ", member))
        }
    }
}

/// The column's type, and its value.
fn cell(field: &Field) -> (String, String) {
    let value = format!("event.{}", name(field));
    match field.column() {
        Column::Hash => ("bytes".into(), value),
        Column::Scalar(scalar) => (scalar_type(scalar), value),
        Column::List(scalar) => (format!("list[{}]", scalar_type(scalar)), value),
        Column::Json => ("weir.Json".into(), json(&field.kind, &value)),
    }
}

fn declarations(event: &Event) -> String {
    let Event { name: solidity, type_name, table, fields, .. } = event;
    let columns = join(fields, "", |field| format!("    {}: {}\n", name(field), cell(field).0));
    let values = join(fields, "", |field| format!("        {}={},\n", name(field), cell(field).1));
    format!(
        r#"class {type_name}Event(weir.Event, name="{solidity}"):
{}

class {type_name}Row(weir.Row, table="{table}", unique=("block_number", "log_index")):
    block_number: weir.U64
    log_index: weir.U32
    timestamp: datetime
    tx_hash: bytes
    contract: weir.Address
{columns}

def on_{table}(event: {type_name}Event, log: weir.Log) -> Iterator[weir.Row]:
    yield {type_name}Row(
        *log_columns(log),
{values}    )


"#,
        members(fields)
    )
}

pub fn python(contract: &Contract) -> Result<String> {
    let addresses = contract.address_list(|address| format!("{address:?}"));
    let structs = join(&contract.structs, "", |inner| {
        format!("@dataclass\nclass {}:\n{}\n\n", inner.name, members(&inner.fields))
    });
    let events = join(&contract.events, "", declarations);
    let dataclass = if structs.is_empty() { "" } else { "from dataclasses import dataclass\n" };
    let annotated = if structs.contains("Annotated[") || events.contains("Annotated[") { "Annotated, " } else { "" };
    let handlers = join(&contract.events, "", |event| format!("    {}Event: on_{},\n", event.type_name, event.table));
    let tables = join(&contract.events, "", |event| format!("        {}Row,\n", event.type_name));
    let start = join(contract.start_block, "", |number| format!("    start_block={number},\n"));
    Ok(format!(
        r#""""A table for each event of the contract. Edit the rows and the handlers as you like."""

from collections.abc import Callable, Iterator
{dataclass}from datetime import datetime
from typing import {annotated}Any

import weir

# With none, any contract's events are taken.
CONTRACTS: list[str] = [{addresses}]


def log_columns(log: weir.Log) -> tuple[int, int, datetime, bytes, str]:
    return log.block.number, log.index, log.block.timestamp, log.transaction_hash, log.address


{structs}{events}HANDLERS: dict[type[weir.Event], Callable[[Any, weir.Log], Iterator[weir.Row]]] = {{
{handlers}}}


def transform(batch: weir.Batch) -> Iterator[weir.Row]:
    for event, log in batch.events(*HANDLERS):
        yield from HANDLERS[type(event)](event, log)


plugin = weir.Plugin(
{start}    inputs={{"chain": weir.Chain(logs=[event.log_filter(CONTRACTS) for event in HANDLERS])}},
    tables=[
{tables}    ],
    transform=transform,
)
"#
    ))
}
