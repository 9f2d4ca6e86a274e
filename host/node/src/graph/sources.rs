//! Adding, running, rewinding and removing sources.

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use weir_sources::SourceConfig;
use weir_stream::{Space, Stream, check_name};

use super::{Entry, Node, SourceRecord, Task, blocking, report, wiring};
use crate::command::Kind;
use crate::push::{self, Inbox};

impl Node {
    pub(super) async fn add_source(&self, name: String, config: SourceConfig) -> Result<Value> {
        let record =
            self.create_source(&name, config, false).await.with_context(|| format!("cannot add source `{name}`"))?;
        self.start_source(record.clone());
        Ok(self.report_source(&record))
    }

    /// Checks the source, and stores it with its stream.
    pub async fn create_source(&self, name: &str, config: SourceConfig, paused: bool) -> Result<SourceRecord> {
        check_name(name)?;
        ensure!(self.store.stream(name).is_err(), weir_stream::Error::Exists(name.into()));
        weir_sources::check_queue(&config, self.archives.place()).await?;
        let (config, schema) = match push::is_push(&config) {
            true => (config.clone(), push::schema(name, &config)?),
            false => weir_sources::prepare(config, Some(&self.clear_source_folder(name)?)).await?,
        };
        let _alone = self.changing.lock().await;
        let record = SourceRecord { name: name.into(), config, space: Space::random(), paused };
        let mut txn = self.store.begin();
        self.store.create(name, schema)?.stage(&mut txn)?;
        record.commit(txn).await?;
        Ok(record)
    }

    /// Blocks that an earlier source of this name left there may be of another chain.
    fn clear_source_folder(&self, name: &str) -> Result<PathBuf> {
        let folder = weir_sources::folder(&self.store, name);
        match std::fs::remove_dir_all(&folder) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(error).with_context(|| format!("cannot delete {}", folder.display()))
            }
            _ => Ok(folder),
        }
    }

    pub fn start_source(&self, record: SourceRecord) -> Task {
        let SourceRecord { name, config, space, .. } = record;
        let store = self.store.clone();
        let task = if push::is_push(&config) {
            let (inbox, requests) = Inbox::new();
            self.inboxes.lock().insert(name.clone(), inbox);
            Task::spawn(Kind::Source, &name, &self.stop, |activity, cancel| {
                push::run(store, name.clone(), space, requests, activity, cancel)
            })
        } else {
            Task::spawn(Kind::Source, &name, &self.stop, |activity, cancel| {
                let (name, archives) = (name.clone(), Some(self.archives.clone()));
                weir_sources::run(weir_sources::Context { name, config, store, space, archives, activity, cancel })
            })
        };
        self.sources.lock().insert(name, task.clone());
        task
    }

    /// Says whether it was running.
    pub(super) async fn stop_source(&self, name: &str) -> bool {
        self.inboxes.lock().remove(name);
        let Some(task) = self.sources.lock().remove(name) else { return false };
        task.stop().await;
        true
    }

    /// Where to send events for a `push` source that is running.
    pub fn inbox(&self, name: &str) -> Option<Inbox> {
        self.inboxes.lock().get(name).cloned()
    }

    /// Resuming also starts a halted source again.
    pub(super) async fn pause_source(&self, name: &str, paused: bool) -> Result<()> {
        let record = SourceRecord { paused, ..SourceRecord::get(&self.store, name)? };
        record.commit(self.store.begin()).await?;
        self.stop_source(name).await;
        if !paused {
            self.start_source(record);
        }
        Ok(())
    }

    pub(super) async fn rewind_source(&self, name: String, keep_block: u64, cascade: bool) -> Result<Value> {
        let _alone = self.changing.lock().await;
        let record = SourceRecord::get(&self.store, &name)?;
        let context = || format!("cannot rewind source `{name}`");
        ensure!(!push::is_push(&record.config), "{}: pushed events could never be fetched again", context());
        let readers = self.check_cascade(&name, cascade).with_context(context)?;
        self.stop_source(&name).await;
        let (store, stored) = (self.store.clone(), record.clone());
        let rewound =
            blocking(move || weir_sources::rewind(&store, &stored.name, stored.space, &stored.config, keep_block))
                .await;
        let stream = report::stream(&self.store.stream(&name)?);
        if !record.paused {
            self.start_source(record);
        }
        rewound.with_context(context)?;
        Ok(json!({"name": name, "stream": stream, "readers": readers}))
    }

    pub(super) async fn remove_source(&self, name: &str) -> Result<()> {
        let record = SourceRecord::get(&self.store, name)?;
        self.stop_source(name).await;
        let mut txn = self.store.begin();
        for stream in self.streams_of(name) {
            stream.writer()?.remove(&mut txn);
        }
        txn.discard(record.space);
        record.delete(txn).await?;
        self.clear_source_folder(name).map(drop)
    }

    /// The streams that a source or a plugin writes.
    pub fn streams_of(&self, owner: &str) -> Vec<Stream> {
        self.store.streams().into_iter().filter(|stream| wiring::owner(stream.name()) == owner).collect()
    }
}
