//! What the sinks that keep tables share: names, claims, and a batch as rows.

mod claim;
mod json;
mod rows;

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};
use weir_abi::wire::{Field, put_field, zigzag};
use weir_stream::{Column, ColumnType, Event, EventKind, Op, RECORDS_TYPE, Record, Schema, Table};

pub use self::claim::{Claim, Plan, displaced};
pub use self::json::{clean_json, exact_double, members};
pub use self::rows::{Keys, Row, Rows};
use crate::Context;

/// The column in which each row has the sequence of the message that wrote it.
pub const CURSOR: &str = "_cursor";
/// The start of the name of all that weir keeps for itself in a destination.
pub const RESERVED: &str = "_weir";

/// A stream's tables, and what the destination calls them.
pub struct Shape {
    pub schema: Arc<Schema>,
    pub names: Vec<String>,
    /// The stream holds blocks, which are rows of one table.
    pub is_blocks: bool,
}

impl Shape {
    /// `fit` changes a name that the destination cannot take.
    pub fn new(cx: &Context, schema: &Arc<Schema>, fit: fn(&str) -> String) -> Result<Self> {
        let is_blocks = !schema.has_records();
        let schema = if is_blocks { Arc::new(blocks_schema(schema)) } else { schema.clone() };
        let (stream, tables) = (cx.stream.name(), &schema.tables);
        ensure!(!tables.is_empty(), "stream `{stream}` has no tables\nhelp: declare one in its plugin");
        let mut names: Vec<String> = tables.iter().map(|table| table.name.clone()).collect();
        let listed = names.join(", ");
        for rename in &cx.config.options.tables {
            // A bare name means the first table, which stays first when a new version adds others.
            let (old, new) = rename.split_once('=').unwrap_or((&tables[0].name, rename));
            let index = tables.iter().position(|table| table.name == old);
            let index = index.with_context(|| {
                format!("--table names `{old}`, which stream `{stream}` lacks\nhelp: its tables are {listed}")
            })?;
            names[index] = new.into();
        }
        let mut seen = HashSet::new();
        for name in &mut names {
            if name.is_empty() || name.starts_with(RESERVED) || name.contains(char::is_control) {
                bail!("a table cannot be called {name:?}\nhelp: give it another name with --table OLD=NEW");
            }
            *name = fit(name);
            ensure!(seen.insert(name.clone()), "two tables would be called `{name}`\nhelp: use --table OLD=NEW");
        }
        Ok(Self { schema, names, is_blocks })
    }
}

/// A field's name in a destination that keeps the names `_WORD` in `reserved` for itself.
/// Such a name gets one more `_`, as do those that it could then be taken for.
pub fn field_name(name: &str, reserved: &[&str]) -> String {
    let word = name.trim_start_matches('_');
    let is_reserved = word.len() < name.len() && reserved.iter().any(|reserved| reserved[1..] == *word);
    if is_reserved { format!("_{name}") } else { name.into() }
}

fn blocks_schema(schema: &Schema) -> Schema {
    use ColumnType as T;
    let columns = [("number", T::U64), ("hash", T::Bytes), ("time", T::Timestamp), ("payload", T::Bytes)]
        .map(|(name, kind)| Column { name: name.into(), r#type: kind.into(), ..Column::default() });
    let table =
        Table { name: "blocks".into(), columns: columns.into(), key: vec!["number".into()], ..Table::default() };
    Schema { payload_type: RECORDS_TYPE.into(), tables: vec![table], ..schema.clone() }
}

/// Turns each block into a row of the table that [`Shape`] gives a stream of blocks.
pub fn tabulate_blocks(events: &mut [Event]) {
    for event in events {
        let EventKind::Data { message, .. } = &mut event.kind else { continue };
        let block = message.mark.block.clone().unwrap_or_default();
        let (mut row, mut payload) = (Vec::new(), Vec::new());
        put_field(&mut row, 1, Field::Varint(block.number));
        put_field(&mut row, 2, Field::Bytes(&block.hash));
        put_field(&mut row, 3, Field::Varint(zigzag(message.mark.time)));
        put_field(&mut row, 4, Field::Bytes(&message.payload));
        Record { table: 0, op: Op::Insert, row: &row }.put(&mut payload);
        message.payload = payload.into();
    }
}
