//! `weir stream`.

use anyhow::Result;
use clap::{Args, Subcommand};
use weir_client::{Start, SubscribeRequest};
use weir_sinks::Printer;

use super::{Global, render};
use crate::command::Command;

#[derive(Subcommand)]
pub enum Stream {
    /// List the streams
    List,
    /// Show a stream's head, finality, digest and progress
    Info { name: String },
    /// Show a stream's tables, and what it covers
    Schema { name: String },
    /// Print a stream's events, from its start unless told otherwise
    Tail(Tail),
}

#[derive(Args)]
pub struct Tail {
    name: String,
    /// Start at this sequence
    #[arg(long, value_name = "SEQ", group = "start")]
    from: Option<u64>,
    /// Start at this block
    #[arg(long, value_name = "BLOCK", group = "start")]
    from_block: Option<u64>,
    /// Go on after the event that carried this cursor
    #[arg(long, group = "start", allow_hyphen_values = true)]
    cursor: Option<String>,
    /// End after this block
    #[arg(long, value_name = "BLOCK")]
    to_block: Option<u64>,
    /// Only final data, and so no invalidations
    #[arg(long)]
    final_only: bool,
    /// End at the head instead of waiting for more
    #[arg(long)]
    no_follow: bool,
    /// Only the blocks that match this filter
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new(), long, value_name = "JSON")]
    filter: Option<String>,
}

impl Stream {
    pub async fn execute(self, global: &Global) -> Result<()> {
        match self {
            Self::List => global.report(Command::StreamList, render::streams).await,
            Self::Info { name } => global.report(Command::StreamInfo { name }, render::stream).await,
            Self::Schema { name } => global.report(Command::StreamSchema { name }, render::schema).await,
            Self::Tail(tail) => tail.execute(global).await,
        }
    }
}

impl Tail {
    async fn execute(self, global: &Global) -> Result<()> {
        let request = SubscribeRequest {
            stream: self.name,
            start: self
                .from
                .map(Start::Sequence)
                .or(self.from_block.map(Start::Block))
                .or(self.cursor.map(Start::Cursor)),
            stop_block: self.to_block,
            final_only: self.final_only,
            no_follow: self.no_follow,
            filter: self.filter.unwrap_or_default(),
            ..SubscribeRequest::default()
        };
        // Following a folder that no node writes would only keep it locked.
        let mut reader = global.connect(self.no_follow).await?.client().subscribe(request);
        let mut printer = Printer::new(global.json);
        while let Some(batch) = reader.next_or_lost().await? {
            batch.events.iter().try_for_each(|event| printer.print(&event.kind, &event.cursor))?;
            printer.flush()?;
        }
        Ok(())
    }
}
