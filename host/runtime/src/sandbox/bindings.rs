//! The types of `wit/plugin.wit`, and their conversion to the runtime's own.

use wasmtime::component::{ComponentType, Lower};
use weir_stream::{Column, ColumnType, Mark, Table, TableKind};

use crate::{Input, InputKind, Invalidation, Manifest, Step};

mod generated {
    wasmtime::component::bindgen!({ path: "../../wit", world: "plugin", imports: { default: trappable } });
}

pub use generated::Plugin;
pub use generated::weir::plugin::{config, eth_call, log, state, types};

// The generated `Batch` owns its bytes. These borrow them, which saves a copy on each step.

#[derive(ComponentType, Lower)]
#[component(record)]
pub struct BatchRef<'a> {
    block: Option<BlockRef<'a>>,
    time: i64,
    items: Vec<ItemRef<'a>>,
}

#[derive(ComponentType, Lower)]
#[component(record)]
pub struct BlockRef<'a> {
    number: u64,
    hash: &'a [u8],
}

#[derive(ComponentType, Lower)]
#[component(record)]
pub struct ItemRef<'a> {
    input: u32,
    sequence: u64,
    data: &'a [u8],
}

impl<'a> From<&'a Step> for BatchRef<'a> {
    fn from(step: &'a Step) -> Self {
        Self {
            block: step.mark.block.as_ref().map(|block| BlockRef { number: block.number, hash: &block.hash }),
            time: step.mark.time,
            items: step
                .items
                .iter()
                .map(|item| ItemRef { input: item.input, sequence: item.sequence, data: &item.data })
                .collect(),
        }
    }
}

impl From<&Invalidation> for types::Invalidation {
    fn from(page: &Invalidation) -> Self {
        let block = |mark: &Mark| {
            mark.block.as_ref().map(|block| types::BlockRef { number: block.number, hash: block.hash.to_vec() })
        };
        let voided = page.voided.iter().map(|voided| types::Voided {
            sequence: voided.sequence,
            block: block(&voided.mark),
            records: voided.records.to_vec(),
        });
        Self { input: page.input, sequence: page.sequence, kept: block(&page.kept), voided: voided.collect() }
    }
}

impl From<types::Manifest> for Manifest {
    fn from(manifest: types::Manifest) -> Self {
        let input = |input: types::Input| Input {
            name: input.name,
            kind: match input.kind {
                types::InputKind::Chain(chain) => {
                    InputKind::Chain { payload_type: chain.payload_type, filter: chain.filter }
                }
                types::InputKind::Rows(wanted) => InputKind::Rows(tables(wanted)),
            },
        };
        Self {
            name: manifest.name,
            version: manifest.version,
            inputs: manifest.inputs.into_iter().map(input).collect(),
            start_block: manifest.start_block,
            tables: tables(manifest.tables),
            notices: tables(manifest.notices),
            state_version: manifest.state_version,
            reuse_instance: manifest.reuse_instance,
            uses_eth_call: manifest.uses_eth_call,
        }
    }
}

fn tables(tables: Vec<types::Table>) -> Vec<Table> {
    let table = |table: types::Table| {
        let kind = match table.kind {
            types::TableKind::Append => TableKind::Append,
            types::TableKind::Keyed => TableKind::Keyed,
            types::TableKind::Json => TableKind::Json,
        };
        Table {
            name: table.name,
            kind: kind.into(),
            columns: table.columns.into_iter().map(column).collect(),
            key: table.key,
        }
    };
    tables.into_iter().map(table).collect()
}

fn column(column: types::Column) -> Column {
    use types::ColumnType as Wit;
    let kind = match column.kind {
        Wit::Boolean => ColumnType::Bool,
        Wit::Uint32 => ColumnType::U32,
        Wit::Uint64 => ColumnType::U64,
        Wit::Int32 => ColumnType::I32,
        Wit::Int64 => ColumnType::I64,
        Wit::Double => ColumnType::F64,
        Wit::Uint256 => ColumnType::U256,
        Wit::Int256 => ColumnType::I256,
        Wit::Bigint => ColumnType::Bigint,
        Wit::Text => ColumnType::Text,
        Wit::Bytes => ColumnType::Bytes,
        Wit::Address => ColumnType::Address,
        Wit::Timestamp => ColumnType::Timestamp,
        Wit::Json => ColumnType::Json,
    };
    Column { name: column.name, r#type: kind.into(), list: column.is_list, nullable: column.nullable }
}
