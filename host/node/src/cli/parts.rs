//! `weir source` and `weir sink`, and the commands that they share with `weir plugin`.

use anyhow::Result;
use clap::Subcommand;
use weir_sinks::{SinkConfig, SinkOptions};
use weir_sources::{SourceConfig, SourceOptions};

use super::Global;
use super::render::{self, text};
use crate::command::{Command, Kind};

#[derive(Subcommand)]
pub enum Manage {
    /// List them, with their state
    List,
    /// Stop one where it is, across restarts too
    Pause { name: String },
    /// Go on after a pause, or try again after a halt
    Resume { name: String },
    /// Delete one, with all that the node stores for it
    Remove { name: String },
}

impl Manage {
    pub async fn execute(self, kind: Kind, global: &Global) -> Result<()> {
        let (command, done) = match self {
            Self::List => return global.report(Command::List { kind }, |parts| render::parts(kind, parts)).await,
            Self::Pause { name } => (Command::Pause { kind, name, paused: true }, "paused"),
            Self::Resume { name } => (Command::Pause { kind, name, paused: false }, "resumed"),
            Self::Remove { name } => (Command::Remove { kind, name }, "removed"),
        };
        let render = |report: &serde_json::Value| {
            let warning = report["warning"].as_str().map(|warning| format!("warning: {warning}")).unwrap_or_default();
            format!("{done} {kind} `{}`\n{warning}", text(&report["name"]))
        };
        global.report(command, render).await
    }
}

#[derive(Subcommand)]
pub enum Source {
    /// Start writing a stream
    Add {
        name: String,
        /// demo, evm-rpc:URL, firehose:URL, fire-log:FILE, fire-exec:COMMAND, bundles:DIR_OR_URL, node:URL/STREAM or push. Several race
        #[arg(required = true, value_name = "SPEC")]
        specs: Vec<String>,
        #[command(flatten)]
        options: Box<SourceOptions>,
    },
    /// Drop the blocks after one, final or not, and fetch them again
    Rewind {
        name: String,
        /// The last block to keep
        #[arg(long, value_name = "BLOCK")]
        to: u64,
        /// Accept that the plugins which read it rebuild, and that its sinks may halt
        #[arg(long)]
        cascade: bool,
    },
    #[command(flatten)]
    Manage(Manage),
}

impl Source {
    pub async fn execute(self, global: &Global) -> Result<()> {
        match self {
            Self::Add { name, specs, options } => {
                let config = SourceConfig { specs, options: *options }.anchored()?;
                global
                    .report(Command::SourceAdd { name, config }, |source| {
                        format!("added source `{}`: {}", text(&source["name"]), text(&source["spec"]))
                    })
                    .await
            }
            Self::Rewind { name, to, cascade } => {
                let render =
                    |report: &serde_json::Value| format!("rewound source `{}` to block {to}", text(&report["name"]));
                global.report(Command::SourceRewind { name, keep_block: to, cascade }, render).await
            }
            Self::Manage(manage) => manage.execute(Kind::Source, global).await,
        }
    }
}

#[derive(Subcommand)]
pub enum Sink {
    /// Start delivering a stream
    Add {
        name: String,
        /// stdout, null, postgres://…, mongodb://…, parquet:DIR_OR_URL, nats://…, webhook:URL or function:URL
        spec: String,
        /// The stream to deliver
        #[arg(long, value_name = "STREAM")]
        input: String,
        #[command(flatten)]
        options: Box<SinkOptions>,
    },
    /// Delete what it wrote at its destination, and start again
    Reset { name: String },
    #[command(flatten)]
    Manage(Manage),
}

impl Sink {
    pub async fn execute(self, global: &Global) -> Result<()> {
        match self {
            Self::Add { name, spec, input, options } => {
                let config = SinkConfig { spec, options: *options }.anchored()?;
                global
                    .report(Command::SinkAdd { name, input, config }, |sink| {
                        format!("added sink `{}`: {}", text(&sink["name"]), text(&sink["spec"]))
                    })
                    .await
            }
            Self::Reset { name } => {
                global.report(Command::SinkReset { name }, |sink| format!("reset sink `{}`", text(&sink["name"]))).await
            }
            Self::Manage(manage) => manage.execute(Kind::Sink, global).await,
        }
    }
}
