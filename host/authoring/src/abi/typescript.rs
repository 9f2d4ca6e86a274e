//! The TypeScript source of a plugin for a contract.

use alloy_dyn_abi::DynSolType;
use anyhow::Result;

use super::{Column, Contract, Event, Field, Kind, Struct, join};

fn scalar_column(scalar: &DynSolType) -> String {
    let width = |bits: usize| [32, 64].into_iter().find(|width| bits <= *width).unwrap_or(256);
    match *scalar {
        DynSolType::Uint(bits) => format!("uint{}", width(bits)),
        DynSolType::Int(bits) => format!("int{}", width(bits)),
        DynSolType::Bool | DynSolType::Address | DynSolType::String => scalar.to_string(),
        _ => "bytes".into(),
    }
}

fn column(field: &Field) -> String {
    match field.column() {
        Column::Hash => "bytes".into(),
        Column::Scalar(scalar) => scalar_column(scalar),
        Column::List(scalar) => scalar_column(scalar) + "[]",
        Column::Json => "json".into(),
    }
}

fn base_struct(kind: &Kind) -> Option<&Struct> {
    match kind {
        Kind::Scalar(_) => None,
        Kind::Array(item, _) => base_struct(item),
        Kind::Struct(inner) => Some(inner),
    }
}

fn fields(fields: &[Field]) -> String {
    let each = |field: &Field| {
        let text = field.kind.spelled(&|_| String::new()) + if field.is_indexed { " indexed" } else { "" };
        let kind = match base_struct(&field.kind) {
            None => format!("{text:?}"),
            Some(inner) if text.is_empty() => inner.name.clone(),
            Some(inner) => format!("[{}, {text:?}]", inner.name),
        };
        format!("  {}: {kind},\n", field.name)
    };
    format!("{{\n{}}}", join(fields, "", each))
}

fn declarations(event: &Event) -> String {
    let Event { name, type_name, table, .. } = event;
    let columns = join(&event.fields, "", |field| format!("    {}: {:?},\n", field.name, column(field)));
    format!(
        r#"const {type_name}Event = event("{name}", {});

const {type_name}Table = table(
  "{table}",
  {{
    ...LOG_COLUMNS,
{columns}  }},
  {{ unique: ["block_number", "log_index"] }},
);

function on{type_name}({{ args, log }}: Decoded<typeof {type_name}Event>): Change[] {{
  return [{type_name}Table.row({{ ...logColumns(log), ...args }})];
}}
"#,
        fields(&event.fields)
    )
}

pub fn typescript(contract: &Contract) -> Result<String> {
    let addresses = contract.address_list(|address| format!("{address:?}"));
    let structs =
        join(&contract.structs, "", |inner| format!("const {} = {} as const;\n\n", inner.name, fields(&inner.fields)));
    let events = join(&contract.events, "\n", declarations);
    let list = |suffix: &str| join(&contract.events, "", |event| format!("  {}{suffix},\n", event.type_name));
    let (event_list, table_list) = (list("Event"), list("Table"));
    let start = join(contract.start_block, "", |number| format!("  startBlock: {number},\n"));
    let routes = join(&contract.events, "", |Event { type_name, .. }| {
        format!("      if ({type_name}Event.is(decoded)) yield* on{type_name}(decoded);\n")
    });
    Ok(format!(
        r#"// A table for each event of the contract. Edit the tables and the handlers as you like.

import {{ type Change, chain, type Decoded, event, type Log, plugin, type Row, table }} from "weir";

/** With none, any contract's events are taken. */
const CONTRACTS: string[] = [{addresses}];

const LOG_COLUMNS = {{
  block_number: "uint64",
  log_index: "uint32",
  timestamp: "timestamp",
  tx_hash: "bytes",
  contract: "address",
}} as const;

function logColumns(log: Log): Row<typeof LOG_COLUMNS> {{
  return {{
    block_number: BigInt(log.block.number),
    log_index: log.index,
    timestamp: log.block.timestamp,
    tx_hash: log.transactionHash,
    contract: log.address,
  }};
}}

{structs}{events}
const EVENTS = [
{event_list}];

const TABLES = [
{table_list}];

export default plugin({{
{start}  inputs: {{ chain: chain({{ logs: EVENTS.map((each) => each.filter({{ addresses: CONTRACTS }})) }}) }},
  tables: TABLES,
  *transform(batch) {{
    for (const decoded of batch.events(...EVENTS)) {{
{routes}    }}
  }},
}});
"#
    ))
}
