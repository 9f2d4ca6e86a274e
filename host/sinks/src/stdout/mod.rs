//! `stdout`: a table for people on a terminal, and otherwise one JSON event a line.

mod table;

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;

use anyhow::{Context as _, Result};
use async_trait::async_trait;
use weir_stream::{EventKind, Schema, json};

use self::table::Tables;
use crate::fault::Outcome;
use crate::sink::{Batch, Sink, Written};

const BUFFER_BYTES: usize = 64 << 10;

/// Whether the reader of stdout has left, as `head` does. That is no failure.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.is::<ClosedPipe>()
}

#[derive(Debug, thiserror::Error)]
#[error("stdout was closed")]
struct ClosedPipe;

/// Prints events. Its calls block, and fail once the pipe is closed: see [`is_closed_pipe`].
#[derive(Default)]
pub struct Printer {
    /// `None` for JSON.
    tables: Option<Tables>,
    schema: Arc<Schema>,
    buffer: Vec<u8>,
}

impl Printer {
    pub fn new(json: bool) -> Self {
        let is_table = !json && io::stdout().is_terminal();
        let tables = is_table.then(|| Tables::new(console::Term::stdout().size().1.into()));
        Self { tables, ..Self::default() }
    }

    /// The event may stay in a buffer until [`Printer::flush`].
    pub fn print(&mut self, kind: &EventKind, cursor: &str) -> Result<()> {
        if let EventKind::Schema(schema) = kind {
            self.schema = schema.clone();
        }
        match &mut self.tables {
            Some(tables) => self.buffer.extend(tables.render(&self.schema, kind)?.bytes()),
            None => {
                json::put_event(&mut self.buffer, &self.schema, kind, cursor)?;
                self.buffer.push(b'\n');
            }
        }
        if self.buffer.len() >= BUFFER_BYTES { self.flush() } else { Ok(()) }
    }

    pub fn flush(&mut self) -> Result<()> {
        let mut stdout = io::stdout().lock();
        let written = stdout.write_all(&self.buffer).and_then(|()| stdout.flush());
        self.buffer.clear();
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ClosedPipe.into()),
            other => Ok(other?),
        }
    }
}

pub(crate) struct Stdout(Printer);

impl Stdout {
    pub fn new(json: bool) -> Self {
        Self(Printer::new(json))
    }
}

#[async_trait]
impl Sink for Stdout {
    async fn write(&mut self, batch: &Batch<'_>) -> Outcome<Written> {
        let (mut printer, events) = (std::mem::take(&mut self.0), batch.events.to_vec());
        // A reader that is slow must not hold up one of the runtime's threads.
        let printing = tokio::task::spawn_blocking(move || {
            events.iter().try_for_each(|event| printer.print(&event.kind, &event.cursor.to_string()))?;
            printer.flush().map(|()| printer)
        });
        self.0 = printing.await.context("printing failed")??;
        Ok(Written::Committed)
    }
}
