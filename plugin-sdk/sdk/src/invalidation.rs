//! What the `invalidate` hook is told.

use serde::de::DeserializeOwned;
use weir_abi::wire::{Op, records};

use crate::row::{Declared, Row};
use crate::{Error, Plugin, Result, wit};

/// A reorg, and one page of this plugin's rows that it removed.
pub struct Invalidation<'a> {
    pub(crate) event: &'a wit::Invalidation,
    pub(crate) plugin: &'a Plugin,
}

impl Invalidation<'_> {
    /// The input that was cut.
    pub fn input(&self) -> &'static str {
        self.plugin.inputs[self.event.input as usize].name
    }

    /// The input's messages at or above this sequence are void.
    pub fn sequence(&self) -> u64 {
        self.event.sequence
    }

    /// The last block that still stands.
    pub fn kept_block(&self) -> Option<u64> {
        self.event.kept.as_ref().map(|block| block.number)
    }

    /// The rows of one table that were emitted and are now void, oldest first.
    pub fn rows<R: Row>(&self) -> Result<Vec<R>> {
        typed_rows(&self.plugin.tables, self.messages())
    }

    /// As [`rows`](Self::rows), for a JSON table.
    pub fn json<T: DeserializeOwned>(&self, table: &str) -> Result<Vec<T>> {
        json_rows(&self.plugin.tables, table, self.messages())
    }

    fn messages(&self) -> impl Iterator<Item = &[u8]> {
        self.event.voided.iter().map(|voided| voided.records.as_slice())
    }
}

pub(crate) fn typed_rows<'a, R: Row>(tables: &[Declared], messages: impl Iterator<Item = &'a [u8]>) -> Result<Vec<R>> {
    let position = tables.iter().position(Declared::holds::<R>);
    read(R::table().name, position, messages, |op| op != Op::Delete, R::take)
}

pub(crate) fn json_rows<'a, T: DeserializeOwned>(
    tables: &[Declared],
    name: &str,
    messages: impl Iterator<Item = &'a [u8]>,
) -> Result<Vec<T>> {
    let position = tables.iter().position(|table| table.holds_json(name));
    read(name, position, messages, |_| true, |row| serde_json::from_slice(row).ok())
}

/// Decodes the records of the table at `position` whose operation is `wanted`.
pub(crate) fn read<'a, T>(
    name: &str,
    position: Option<usize>,
    messages: impl Iterator<Item = &'a [u8]>,
    wanted: impl Fn(Op) -> bool,
    decode: impl Fn(&[u8]) -> Option<T>,
) -> Result<Vec<T>> {
    let position = position.ok_or_else(|| Error::plain(format!("table `{name}` is not declared")))?;
    let mut rows = Vec::new();
    for record in messages.flat_map(records) {
        let record = record?;
        if record.table as usize == position && wanted(record.op) {
            rows.push(decode(record.row).ok_or_else(|| unfit(name))?);
        }
    }
    Ok(rows)
}

#[cold]
pub(crate) fn unfit(table: &str) -> Error {
    Error::plain(format!(
        "a row of table `{table}` does not fit the type that reads it\n\
         help: make fields that can be missing an `Option`, and integers wide enough"
    ))
}
