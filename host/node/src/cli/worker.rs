//! `weir worker`.

use std::num::NonZero;

use anyhow::{Result, bail};
use tokio_util::sync::CancellationToken;
use weir_sources::{RANGE_JOB, RangeWorker};

use crate::cluster::{PLUGIN_JOB, PluginWorker};
use crate::compile::LazyEngine;

#[derive(clap::Args)]
pub struct Worker {
    /// The queue to serve, as nats://HOST:PORT or nats://HOST:PORT/NAME
    #[arg(long, value_name = "URL")]
    queue: String,
    /// How many jobs to run at a time [default: one for each core]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..=256))]
    jobs: Option<u16>,
}

impl Worker {
    pub async fn execute(self) -> Result<()> {
        let (interrupted, stop) = (super::interrupted()?, CancellationToken::new());
        let cores = || std::thread::available_parallelism().map_or(1, NonZero::get);
        let (ranges, plugins) = (RangeWorker::default(), PluginWorker::new(LazyEngine::new(None)));
        let run = async |kind: &str, body: bytes::Bytes| match kind {
            RANGE_JOB => ranges.run(&body).await,
            PLUGIN_JOB => plugins.run(&body).await,
            _ => bail!(
                "the worker knows no job of the kind `{kind}`\nhelp: run one version of weir on nodes and workers"
            ),
        };
        let stopping = stop.clone();
        tokio::spawn(async move {
            interrupted.await;
            stopping.cancel();
        });
        weir_queue::serve(&self.queue, self.jobs.map_or_else(cores, usize::from), stop, run).await
    }
}
