//! `weir serve`.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use super::Global;
use super::apply::Apply;
use crate::access::Scope;
use crate::config::Config;
use crate::graph::{Node, Retain, parse_duration};
use crate::server::{self, FAREWELL, Listeners, socket};

#[derive(clap::Args)]
pub struct Serve {
    /// Apply this file at the start, as `weir apply` would
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where final blocks are kept, as Firehose bundles: a folder or an s3:// URL [default: in the data folder]
    #[arg(long, value_name = "DIR_OR_URL")]
    archive: Option<String>,
    /// Drop what all plugins and sinks have read, beyond this many messages of each stream or an age such as 30d
    #[arg(long, value_name = "COUNT_OR_AGE", conflicts_with = "archive")]
    retain: Option<Retain>,
    /// Fail /readyz once a part that has work has not moved for this long
    #[arg(long, default_value = "5m", value_name = "TIME", value_parser = parse_duration)]
    stall_after: Duration,
    #[command(flatten)]
    listening: server::Options,
}

impl Serve {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let interrupted = super::interrupted()?;
        // A file size limit should fail a write, as a full disk does, and not end the process.
        let _file_size = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;
        // Connections must not use up the files that the store needs.
        let files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

        let config = self.config.as_deref().map(Config::read).transpose()?;
        let node = Node::open(&global.data_dir, self.archive).await?;
        for (variable, scope) in [("WEIR_ADMIN_TOKEN", Scope::Admin), ("WEIR_READ_TOKEN", Scope::Read)] {
            if let Some(token) = std::env::var(variable).ok().filter(|token| !token.is_empty()) {
                node.tokens.admit(&token, scope).with_context(|| format!("cannot use {variable}"))?;
            }
        }
        node.monitor.awaits_config.store(config.is_some(), Ordering::SeqCst);
        let listeners = Listeners::bind(self.listening, &node).await?;
        node.resume()?;
        node.start_archiving(self.retain.is_none());
        node.start_monitor(self.stall_after);
        let mut servers = listeners.serve(&node).await?;
        let result = tokio::select! {
            () = interrupted => Ok(()),
            Err(error) = configure(global, &node, config, self.retain) => Err(error),
            Some(ended) = servers.join_next() => ended.map_err(anyhow::Error::from).flatten(),
        };
        tracing::info!("shutting down");
        socket::remove(&global.data_dir);
        node.shut_down().await;
        let _ = tokio::time::timeout(FAREWELL, servers.join_all()).await;
        result
    }
}

/// Pruning starts only once the file's readers are there.
async fn configure(global: &Global, node: &Arc<Node>, config: Option<Config>, retain: Option<Retain>) -> Result<()> {
    if let Some(config) = config {
        Apply::at_start(&global.connect_here(false).await?, &config).await?;
        node.monitor.awaits_config.store(false, Ordering::SeqCst);
    }
    retain.into_iter().for_each(|retain| node.start_retention(retain));
    Ok(())
}
