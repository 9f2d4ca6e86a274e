//! The `weir` program. Reports go to stdout; progress, logs and errors go to stderr.

mod apply;
mod connection;
mod parts;
mod plugin;
mod progress;
mod render;
mod run;
mod serve;
mod stream;
mod upkeep;
mod worker;

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::command::Command;
pub use plugin::read_module;

/// Streams blockchain and off-chain data through WebAssembly plugins
#[derive(Parser)]
#[command(name = "weir", version)]
struct Cli {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    global: Global,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The folder that holds streams, state and the admin socket
    #[arg(long, global = true, env = "WEIR_DATA_DIR", default_value = ".weir", value_name = "DIR")]
    pub data_dir: PathBuf,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// Act on the node at this gRPC address, with the token in WEIR_TOKEN
    #[arg(long, global = true, env = "WEIR_NODE", hide_env_values = true, value_name = "URL")]
    pub node: Option<String>,
    /// How to write log lines. WEIR_LOG sets their level
    #[arg(long, global = true, env = "WEIR_LOG_FORMAT", default_value = "text", value_name = "FORMAT")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
enum Action {
    /// Run a node, and resume all that its data folder holds
    Serve(Box<serve::Serve>),
    /// Run one plugin from one source into one sink, with no server
    Run(Box<run::Run>),
    /// Fetch blocks and run plugins for the nodes that use a queue
    Worker(worker::Worker),
    /// Show what the node is doing
    Status,
    /// Bring data in
    #[command(subcommand)]
    Source(parts::Source),
    /// Write, load and swap plugins
    #[command(subcommand)]
    Plugin(plugin::Plugin),
    /// Deliver a stream
    #[command(subcommand)]
    Sink(parts::Sink),
    /// Look at streams
    #[command(subcommand)]
    Stream(stream::Stream),
    /// Give a running node the sources, plugins and sinks that a file declares
    Apply(apply::Apply),
    /// Say who may read, push and administer
    #[command(subcommand)]
    Token(upkeep::Token),
    /// Copy all that a node holds into a new folder, while it runs
    Backup { folder: PathBuf },
    /// Make a new data folder from a backup
    Restore { folder: PathBuf },
    /// Read every stored message and bundle, and compute their digests again
    Verify {
        /// [default: all]
        #[arg(value_name = "STREAM")]
        streams: Vec<String>,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Man { folder: PathBuf },
    /// Compile the module on stdin into a cache, as a node has a new one tried
    #[command(hide = true)]
    Compile { cache: PathBuf },
    /// Run the program of a `fire-exec:` source, and keep in a folder what the node does not store
    #[command(hide = true, name = weir_firehose::feeds::RELAY_COMMAND)]
    Relay {
        folder: Option<PathBuf>,
        #[arg(last = true)]
        command: Vec<String>,
    },
}

pub fn grammar() -> clap::Command {
    Cli::command()
}

pub fn main() -> ExitCode {
    crate::allocator::set_up();
    let Cli { action, global } = Cli::parse();
    // `run` reports a halt itself, as its error.
    let level =
        if matches!(action, Action::Serve(_) | Action::Worker(_)) { "warn,weir=info" } else { "warn,weir_halts=off" };
    let filter = EnvFilter::try_from_env("WEIR_LOG").unwrap_or_else(|_| EnvFilter::new(level));
    let stderr = std::io::stderr;
    // A log on a full disk must not stop the node.
    let logs = tracing_subscriber::fmt().log_internal_errors(false).with_env_filter(filter).with_writer(stderr);
    match global.log_format {
        LogFormat::Text => logs.with_ansi(stderr().is_terminal()).with_target(false).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }

    match execute(action, &global) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if weir_sinks::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) if global.log_format == LogFormat::Json && tracing::enabled!(tracing::Level::ERROR) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
        Err(error) => {
            eprintln!("error: {}", render::error(&error));
            ExitCode::FAILURE
        }
    }
}

fn execute(action: Action, global: &Global) -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(async {
        match action {
            Action::Serve(serve) => serve.execute(global).await,
            Action::Run(run) => run.execute(global).await,
            Action::Worker(worker) => worker.execute().await,
            Action::Status => global.report(Command::Status, render::status).await,
            Action::Source(source) => source.execute(global).await,
            Action::Plugin(plugin) => plugin.execute(global).await,
            Action::Sink(sink) => sink.execute(global).await,
            Action::Stream(stream) => stream.execute(global).await,
            Action::Apply(apply) => apply.execute(global).await,
            Action::Token(token) => token.execute(global).await,
            Action::Backup { folder } => upkeep::backup(global, &folder).await,
            Action::Restore { folder } => upkeep::restore(global, &folder).await,
            Action::Verify { streams } => upkeep::verify(global, streams).await,
            Action::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut grammar(), "weir", &mut script);
                Ok(std::io::stdout().write_all(&script)?)
            }
            Action::Compile { cache } => crate::compile::run_trial(&cache),
            Action::Relay { folder, command } => {
                // A service manager sends this to every process, and this one must be the last to end.
                let _ignored = signal(SignalKind::terminate())?;
                std::process::exit(weir_firehose::feeds::run_relay(folder, &command)?)
            }
            Action::Man { folder } => Ok(clap_mangen::generate_to(grammar(), folder)?),
        }
    });
    // All that matters is committed by now. Garbage collection goes on at the next start.
    runtime.shutdown_background();
    result
}

/// Resolves on Ctrl-C or SIGTERM. A second signal ends the process at once, which loses nothing.
fn interrupted() -> Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut either = async move || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    let first = tokio_util::sync::CancellationToken::new();
    let seen = first.clone();
    tokio::spawn(async move {
        either().await;
        seen.cancel();
        either().await;
        std::process::exit(1);
    });
    Ok(first.cancelled_owned())
}
