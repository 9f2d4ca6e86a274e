//! The running graph of sources, plugins and sinks, and the commands that change it.
//!
//! The store is the one source of truth. A change is committed first and started second,
//! so a restart resumes whatever a command has acknowledged.

mod callers;
mod catalogue;
mod plan;
mod plugins;
pub mod report;
mod retention;
mod sinks;
mod sources;
mod task;
mod update;
mod upkeep;
mod wiring;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;
use weir_firehose::archive::Archives;
use weir_runtime::{Environment, Handle, Record};
use weir_stream::Store;
pub use weir_stream::blocking;

use crate::access::Tokens;
use crate::cluster::Crews;
use crate::command::{Command, Kind};
use crate::compile::LazyEngine;
use crate::monitor::Monitor;
use crate::push::Inbox;
pub use catalogue::{Entry, SinkRecord, SourceRecord};
pub use plugins::swap;
pub use retention::{Retain, parse_duration};
pub use task::Task;
pub use wiring::{logs_filter, owner, readers};

pub struct Node {
    pub store: Store,
    archives: Arc<Archives>,
    crews: Arc<Crews>,
    /// What every plugin runs in.
    pub environment: Environment,
    /// Cancelled when the node shuts down.
    pub stop: CancellationToken,
    /// Where it listens, for `weir status`.
    pub addresses: OnceLock<Value>,
    pub tokens: Tokens,
    pub monitor: Monitor,
    pruning: retention::Pruning,
    /// Held by each command that changes the graph.
    changing: tokio::sync::Mutex<()>,
    sources: Mutex<BTreeMap<String, Task>>,
    inboxes: Mutex<BTreeMap<String, Inbox>>,
    plugins: Mutex<BTreeMap<String, Handle>>,
    sinks: Mutex<BTreeMap<String, Task>>,
}

impl Node {
    /// Opens the data folder, and starts nothing.
    pub async fn open(data: &Path, archive: Option<String>) -> Result<Arc<Self>> {
        crate::backup::check_restored(data)?;
        let path = data.to_owned();
        let store = blocking(move || Ok(Store::open(&path)?)).await?;
        let archived = store.clone();
        let archives = blocking(move || Archives::attach(&archived, archive.as_deref())).await?;
        let stop = CancellationToken::new();
        let mut environment =
            Environment::new(store.clone(), Arc::new(LazyEngine::new(Some(data))), weir_chain::chains());
        environment.callers = Some(callers::callers(store.clone()));
        environment.stop = stop.clone();
        let crews = Arc::new(Crews::new(archives.clone()));
        let hiring = crews.clone();
        environment.crews = Some(Arc::new(move |assignment| hiring.hire(assignment)));
        Ok(Arc::new(Self {
            tokens: Tokens::open(store.clone())?,
            monitor: Monitor::default(),
            pruning: retention::Pruning::default(),
            store,
            archives,
            crews,
            environment,
            stop,
            addresses: OnceLock::new(),
            changing: tokio::sync::Mutex::default(),
            sources: Mutex::default(),
            inboxes: Mutex::default(),
            plugins: Mutex::default(),
            sinks: Mutex::default(),
        }))
    }

    /// Starts all that the store lists.
    pub fn resume(&self) -> Result<()> {
        for record in SourceRecord::all(&self.store)?.into_iter().filter(|record| !record.paused) {
            self.start_source(record);
        }
        for record in Record::all(&self.store)? {
            self.start_plugin(record, false)?;
        }
        for record in SinkRecord::all(&self.store)?.into_iter().filter(|record| !record.paused) {
            self.start_sink(record, None, false)?;
        }
        self.collect_garbage();
        Ok(())
    }

    /// Looks after the store and the archive until the node stops. With `merge`, final blocks move there.
    pub fn start_archiving(&self, merge: bool) {
        self.start_upkeep();
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(self.archives.clone().run(merge)));
    }

    /// Stops everything, once each part has committed what it had done.
    pub async fn shut_down(&self) {
        self.stop.cancel();
        let tasks: Vec<Task> = [&self.sources, &self.sinks]
            .iter()
            .flat_map(|tasks| std::mem::take(&mut *tasks.lock()).into_values())
            .collect();
        let plugins = std::mem::take(&mut *self.plugins.lock());
        let stopped = async {
            for task in tasks {
                task.stop().await;
            }
            for plugin in plugins.into_values() {
                plugin.stop().await;
            }
        };
        // A commit that waits for room never returns once fjall's own threads have failed.
        let patience = if self.store.failure().is_some() { Duration::from_secs(5) } else { Duration::MAX };
        let _ = tokio::time::timeout(patience, stopped).await;
    }

    pub async fn execute(&self, command: Command, module: Bytes) -> Result<Value> {
        let _hold = command.may_need_old_messages().then(|| self.hold_pruning(&command));
        match command {
            Command::Status => self.status(),
            Command::List { kind } => Ok(self.list(kind)?.into()),
            Command::Pause { kind, name, paused } => {
                let _alone = self.changing.lock().await;
                match kind {
                    Kind::Source => self.pause_source(&name, paused).await?,
                    Kind::Plugin => self.pause_plugin(&name, paused).await?,
                    Kind::Sink => self.pause_sink(&name, paused).await?,
                }
                Ok(json!({"name": name, "paused": paused}))
            }
            Command::Remove { kind, name } => {
                let _alone = self.changing.lock().await;
                let mut warning = None;
                if kind != Kind::Sink {
                    self.check_unread(kind, &name)?;
                }
                match kind {
                    Kind::Source => self.remove_source(&name).await?,
                    Kind::Plugin => self.remove_plugin(&name).await?,
                    Kind::Sink => warning = self.remove_sink(&name).await?,
                }
                self.collect_garbage();
                Ok(json!({"name": name, "warning": warning}))
            }
            Command::SourceAdd { name, config } => self.add_source(name, config).await,
            Command::SourceUpdate { name, config } => self.update_source(&name, config).await,
            Command::SourceRewind { name, keep_block, cascade } => {
                self.check_rewindable(&name, keep_block)?;
                self.rewind_source(name, keep_block, cascade).await
            }
            Command::PluginLoad { name, options, replay } => self.load_plugin(name, module, options, replay).await,
            Command::PluginRollback { name, version, replay } => self.roll_back_plugin(name, version, replay).await,
            Command::PluginCancelReplay { name } => {
                self.plugin(&name)?.cancel_replay().await.map(|()| json!({"name": name}))
            }
            Command::PluginInspect { name } => self.inspect_plugin(&name).await,
            Command::PluginLogs { name, since } => Ok(serde_json::to_value(self.plugin(&name)?.logs().since(since))?),
            Command::SinkAdd { name, input, config } => self.add_sink(name, input, config).await,
            Command::SinkUpdate { name, config } => self.update_sink(&name, config).await,
            Command::SinkReset { name } => self.reset_sink(&name).await,
            Command::StreamList => Ok(self.store.streams().iter().map(report::stream).collect()),
            Command::StreamInfo { name } => Ok(report::stream(&self.store.stream(&name)?)),
            Command::StreamSchema { name } => {
                Ok(weir_stream::json::describe_schema(&self.store.stream(&name)?.status().schema))
            }
            Command::Plan { declared } => Ok(serde_json::to_value(self.plan(&declared).await?)?),
            Command::TokenCreate { name, rights } => {
                let _alone = self.changing.lock().await;
                self.tokens.create(name, rights).await
            }
            Command::TokenList => self.tokens.list(),
            Command::TokenRevoke { name } => self.tokens.revoke(&name).await,
            Command::Backup { folder } => self.back_up(folder).await,
            Command::Verify { streams } => self.verify(&streams).await,
        }
    }

    pub fn collect_garbage(&self) {
        let store = self.store.clone();
        tokio::task::spawn_blocking(move || store.collect_garbage().inspect_err(|error| tracing::error!("{error}")));
    }

    fn check_unread(&self, kind: Kind, name: &str) -> Result<()> {
        let readers = wiring::readers(&self.store, name, true)?;
        ensure!(
            readers.is_empty(),
            "cannot remove {kind} `{name}`: it is read by {}\nhelp: remove those first",
            wiring::list(&readers)
        );
        Ok(())
    }

    /// Refuses a change that may cut final data from under readers, unless the user has accepted that.
    fn check_cascade(&self, name: &str, cascade: bool) -> Result<Vec<String>> {
        let readers = wiring::readers(&self.store, name, false)?;
        ensure!(
            cascade || readers.is_empty(),
            "this may remove final data, which is read by {}\nhelp: pass --cascade; those plugins then rebuild, and an external sink that loses rows halts until `weir sink reset`",
            wiring::list(&readers)
        );
        Ok(readers.iter().map(|(kind, name)| format!("{kind} {name}")).collect())
    }
}
