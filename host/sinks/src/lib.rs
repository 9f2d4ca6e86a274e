//! Sinks: each delivers one stream to one destination.
//!
//! - A destination implements `Sink`. The one driver, [`run`], owns batching, retries and status.
//! - The cursor is committed with the data wherever the destination can hold it.
//! - A destination has one writer at a time.

mod backoff;
mod config;
mod driver;
mod fault;
mod http;
mod mongo;
mod nats;
mod null;
mod parquet;
mod postgres;
mod sink;
mod stdout;
mod tables;

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use tokio_util::sync::CancellationToken;
use weir_stream::{Activity, Space, Stream};

pub use config::{SinkConfig, SinkOptions, describe, is_external, is_final_only};
pub use driver::run;
pub use sink::check_spec;
pub use stdout::{Printer, is_closed_pipe};

const CHECK_TIMEOUT: Duration = Duration::from_secs(30);

/// One sink, and what it runs with.
#[derive(Clone)]
pub struct Context {
    pub name: String,
    pub config: SinkConfig,
    pub stream: Stream,
    /// The sink's identity, and its place in the store for a cursor that the destination cannot hold.
    pub space: Space,
    pub stop_block: Option<u64>,
    /// Makes `stdout` print JSON on a terminal too.
    pub json: bool,
    pub activity: Activity,
    pub cancel: CancellationToken,
}

/// Validates the sink, reaches its destination, and refuses a second writer. It changes nothing.
pub async fn check(cx: &Context) -> Result<()> {
    let check = async {
        let cursor = sink::connect(cx, &cx.stream.status().schema).await?.check().await?;
        driver::check_cursor(cx, cursor)
    };
    let silent = |_| Err(anyhow!("it does not answer\nhelp: check the address, and that the server runs").into());
    let checked = tokio::time::timeout(CHECK_TIMEOUT, check).await.unwrap_or_else(silent);
    checked.map_err(|fault| fault.in_doing("cannot write to", cx))
}

/// Removes what the sink wrote, and its cursor, so that it starts again. It must not be running.
pub async fn reset(cx: &Context) -> Result<()> {
    let (stream, oldest) = (cx.stream.name(), cx.stream.status().first);
    ensure!(
        oldest <= cx.config.options.from_sequence.unwrap_or(0),
        "`{stream}` was pruned up to sequence {oldest}, so what a reset removed could not be written again\n\
         help: remove the sink, and add one with --from-sequence {oldest}, to an empty destination"
    );
    let reset = async { sink::connect(cx, &cx.stream.status().schema).await?.reset().await };
    reset.await.map_err(|fault| fault.in_doing("cannot reset", cx))?;
    cx.activity.update(|report| (report.block, report.position) = (None, Some(0)));
    Ok(())
}

/// Keeps what the sink wrote, and lets another writer take the destination. It must not be running.
pub async fn release(cx: &Context) -> Result<()> {
    let release = async { sink::connect(cx, &cx.stream.status().schema).await?.release().await };
    release.await.map_err(|fault| fault.in_doing("cannot release", cx))
}
