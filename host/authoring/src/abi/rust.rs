//! The Rust source of a plugin for a contract.

use alloy_dyn_abi::DynSolType;
use anyhow::{Result, ensure};

use super::{Column, Contract, Event, Field, Kind, escaped, join};

/// Rust's, and those of Solidity that could be misread in a field's place.
const KEYWORDS: &str = "abstract as async await become box break const continue crate do dyn else enum extern false \
    final fn for gen if impl in let loop macro match mod move mut override priv pub ref return self static struct super \
    trait true try type typeof unsafe unsized use virtual where while yield calldata indexed memory payable storage";

fn name(field: &Field) -> String {
    escaped(&field.name, KEYWORDS)
}

fn scalar_type(scalar: &DynSolType) -> String {
    match *scalar {
        DynSolType::Uint(bits @ (8 | 16 | 32 | 64 | 128)) => format!("u{bits}"),
        DynSolType::Int(bits @ (8 | 16 | 32 | 64 | 128)) => format!("i{bits}"),
        DynSolType::Uint(256) => "U256".into(),
        DynSolType::Int(256) => "I256".into(),
        DynSolType::Uint(bits) => format!("weir_sdk::primitives::aliases::U{bits}"),
        DynSolType::Int(bits) => format!("weir_sdk::primitives::aliases::I{bits}"),
        DynSolType::FixedBytes(32) => "B256".into(),
        DynSolType::FixedBytes(size) => format!("FixedBytes<{size}>"),
        DynSolType::Function => "FixedBytes<24>".into(),
        DynSolType::Bool => "bool".into(),
        DynSolType::Address => "Address".into(),
        DynSolType::String => "String".into(),
        _ => "Bytes".into(),
    }
}

/// An expression for `json!` to take. Integers of over 32 bits become decimal strings.
fn json(kind: &Kind, value: &str) -> String {
    match kind {
        Kind::Scalar(DynSolType::Uint(24)) => format!("{value}.to::<u32>()"),
        Kind::Scalar(DynSolType::Int(24)) => format!("{value}.as_i32()"),
        Kind::Scalar(DynSolType::Uint(33..) | DynSolType::Int(33..)) => format!("{value}.to_string()"),
        Kind::Scalar(_) => value.into(),
        Kind::Array(item, _) => format!("Json::from_iter({value}.iter().map(|item| json!({})))", json(item, "item")),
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
        Column::Hash => ("B256".into(), value),
        Column::Scalar(scalar @ DynSolType::Function) => (scalar_type(scalar), format!("{value}.0")),
        Column::Scalar(scalar) => (scalar_type(scalar), value),
        // A `Vec<u8>` would be stored as bytes.
        Column::List(DynSolType::Uint(8)) => {
            ("Vec<u32>".into(), format!("{value}.into_iter().map(u32::from).collect()"))
        }
        Column::List(scalar) if matches!(field.kind, Kind::Array(_, None)) && *scalar != DynSolType::Function => {
            (format!("Vec<{}>", scalar_type(scalar)), value)
        }
        Column::List(scalar) => {
            (format!("Vec<{}>", scalar_type(scalar)), format!("{value}.into_iter().map(Into::into).collect()"))
        }
        Column::Json if matches!(field.kind, Kind::Array(..)) => ("Json".into(), json(&field.kind, &value)),
        Column::Json => ("Json".into(), format!("json!({})", json(&field.kind, &value))),
    }
}

fn declaration(field: &Field) -> String {
    let indexed = if field.is_indexed { " indexed" } else { "" };
    let kind = field.kind.spelled(&|inner| inner.name.clone());
    // Without `returns`, `sol!` would read the name of a function field as a modifier.
    let kind = kind
        .strip_prefix("function")
        .map_or(kind.clone(), |arrays| format!("function() external returns (bool){arrays}"));
    format!("{kind}{indexed} {}", name(field))
}

/// Events that share a name go in different modules.
fn module_name(overload: usize) -> String {
    if overload == 0 { "abi".into() } else { format!("abi{}", overload + 1) }
}

fn module(contract: &Contract, overload: usize) -> String {
    let structs = join(&contract.structs, "", |inner| {
        format!("        struct {} {{ {}; }}\n", inner.name, join(&inner.fields, "; ", declaration))
    });
    let events = join(contract.events.iter().filter(|event| event.overload == overload), "", |event| {
        format!("        event {}({});\n", event.name, join(&event.fields, ", ", declaration))
    });
    format!("mod {} {{\n    weir_sdk::sol! {{\n{structs}{events}    }}\n}}\n", module_name(overload))
}

fn row_and_handler(event: &Event) -> String {
    let Event { name: solidity, type_name, table, .. } = event;
    let columns = join(&event.fields, "", |field| {
        let rename =
            if name(field) == field.name { String::new() } else { format!("    #[row(name = {:?})]\n", field.name) };
        format!("{rename}    {}: {},\n", name(field), cell(field).0)
    });
    let values = join(&event.fields, "", |field| format!("        {}: {},\n", name(field), cell(field).1));
    let (module, variable) = (module_name(event.overload), if event.fields.is_empty() { "_" } else { "event" });
    format!(
        r#"#[derive(Row)]
#[row(table = "{table}", unique(block_number, log_index))]
struct {type_name}Row {{
    block_number: u64,
    log_index: u32,
    timestamp: Timestamp,
    tx_hash: B256,
    contract: Address,
{columns}}}

fn on_{table}({variable}: {module}::{solidity}, log: Log, cx: &mut Context) -> Result {{
    cx.emit(&{type_name}Row {{
        block_number: log.block().number(),
        log_index: log.index(),
        timestamp: log.block().timestamp(),
        tx_hash: log.transaction_hash(),
        contract: log.address(),
{values}    }})
}}
"#
    )
}

pub fn rust(contract: &Contract) -> Result<String> {
    for Event { name, .. } in &contract.events {
        let is_usable = !name.contains('$') && escaped(name, KEYWORDS) == *name;
        ensure!(is_usable, "Rust cannot spell the name of event {name}\nhelp: pass --lang ts or --lang python");
    }
    let overloads = contract.events.iter().map(|event| event.overload).max().unwrap_or(0);
    let modules = join(0..=overloads, "\n", |overload| module(contract, overload));
    let addresses = contract.address_list(|address| format!("address!({address:?})"));
    let handlers = join(&contract.events, "\n", row_and_handler);
    let start = join(contract.start_block, "", |number| format!("    plugin.start_block({number});\n"));
    let routes = join(&contract.events, "", |Event { type_name, table, .. }| {
        format!("    plugin.table::<{type_name}Row>().chain().on_event(on_{table}).filter(contracts);\n")
    });
    Ok(format!(
        r#"//! A table for each event of the contract. Edit the rows and the handlers as you like.

use weir_sdk::prelude::*;

/// With none, any contract's events are taken.
const CONTRACTS: &[Address] = &[{addresses}];

#[weir_sdk::plugin]
fn define(plugin: &mut Plugin) {{
    let contracts = || Ok(LogFilter::new().addresses(CONTRACTS.iter().copied()));
{start}{routes}}}

{modules}
{handlers}"#
    ))
}
