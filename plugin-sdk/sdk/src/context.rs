//! What a handler writes to.

use std::fmt::Display;

use serde::Serialize;
use weir_abi::wire::{Op, Record};

use crate::host::{self, Level};
use crate::row::{Declared, Keyed, Row};
use crate::{Error, Result, Timestamp};

/// One step's output. In the `invalidate` hook it takes notices instead of rows.
pub struct Context<'a> {
    tables: &'a [Declared],
    /// The method of `Plugin` that declares such tables, for errors.
    declarer: &'static str,
    pub(crate) block_number: Option<u64>,
    pub(crate) time: Timestamp,
    pub(crate) records: Vec<u8>,
    row: Vec<u8>,
}

impl<'a> Context<'a> {
    pub(crate) fn new(tables: &'a [Declared], declarer: &'static str, capacity: usize) -> Self {
        let (row, records) = (Vec::with_capacity(512), Vec::with_capacity(capacity));
        Self { tables, declarer, block_number: None, time: Timestamp(0), records, row }
    }

    /// The step's block, if it has one. In the `invalidate` hook, the last block kept.
    pub fn block_number(&self) -> Option<u64> {
        self.block_number
    }

    /// The time of the step's block or pushed request. It is zero in the `invalidate` hook.
    pub fn time(&self) -> Timestamp {
        self.time
    }

    /// Adds a row. In a keyed table it replaces the row with the same key.
    #[inline]
    #[track_caller]
    pub fn emit<R: Row>(&mut self, row: &R) -> Result {
        let table = self.position::<R>()?;
        row.put(&mut self.row);
        self.finish_row(table, if R::table().is_keyed { Op::Upsert } else { Op::Insert });
        Ok(())
    }

    /// Removes the row of a keyed table that has this key.
    #[track_caller]
    pub fn delete<R: Keyed>(&mut self, key: &R::Key) -> Result {
        let table = self.position::<R>()?;
        R::put_key(key, &mut self.row);
        self.finish_row(table, Op::Delete);
        Ok(())
    }

    /// Adds a value, which must serialize as an object, to a table that
    /// [`Plugin::json_table`](crate::Plugin::json_table) declared.
    #[track_caller]
    pub fn emit_json(&mut self, table: &str, object: &impl Serialize) -> Result {
        let Some(position) = self.tables.iter().position(|declared| declared.holds_json(table)) else {
            return Err(undeclared(table, &format!("json_table({table:?})")));
        };
        let text = serde_json::to_vec(object)?;
        if !text.starts_with(b"{") {
            return Err(Error::new(format_args!("a row of JSON table `{table}` must be an object")));
        }
        Record { table: position as u32, op: Op::Insert, row: &text }.put(&mut self.records);
        Ok(())
    }

    /// Writes a line for `weir plugin logs`.
    pub fn log(&self, message: impl Display) {
        host::write(Level::Info, &message.to_string());
    }

    /// Writes a warning for `weir plugin logs`.
    pub fn warn(&self, message: impl Display) {
        host::write(Level::Warn, &message.to_string());
    }

    #[inline]
    #[track_caller]
    fn position<R: Row>(&self) -> Result<u32> {
        match self.tables.iter().position(Declared::holds::<R>) {
            Some(position) => Ok(position as u32),
            None => Err(undeclared(R::table().name, &format!("{}::<{}>()", self.declarer, std::any::type_name::<R>()))),
        }
    }

    #[inline]
    fn finish_row(&mut self, table: u32, op: Op) {
        Record { table, op, row: &self.row }.put(&mut self.records);
        self.row.clear();
    }
}

#[cold]
#[track_caller]
fn undeclared(table: &str, call: &str) -> Error {
    Error::new(format_args!("table `{table}` is not declared\nhelp: add `plugin.{call};`"))
}
