//! A source with a store of its own, run in this process as the node runs it.

use std::sync::Arc;

use anyhow::Result;
use serde_json::Value;
use tempfile::TempDir;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use weir_abi::evm::{Log, View};
use weir_sources::{Context, SourceConfig, SourceOptions};
use weir_stream::{Activity, Message, Parts, Phase, Space, Status, Store, Stream};

use super::{RUNTIME, bytes, number};
use crate::wait_for;

const NAME: &str = "chain";

#[derive(Debug, Clone, PartialEq)]
pub struct StoredLog {
    pub block: u64,
    pub block_hash: Vec<u8>,
    pub timestamp: u64,
    pub index: u64,
    pub transaction_hash: Vec<u8>,
    pub address: Vec<u8>,
    pub topics: Vec<Vec<u8>>,
    pub data: Vec<u8>,
}

impl StoredLog {
    pub fn of_json(log: &Value, timestamp: u64) -> Self {
        Self {
            block: number(&log["blockNumber"]),
            block_hash: bytes(&log["blockHash"]),
            timestamp,
            index: number(&log["logIndex"]),
            transaction_hash: bytes(&log["transactionHash"]),
            address: bytes(&log["address"]),
            topics: log["topics"].as_array().into_iter().flatten().map(bytes).collect(),
            data: bytes(&log["data"]),
        }
    }

    pub fn of_view(view: &[u8]) -> Vec<Self> {
        let view = View::new(view).expect("a view");
        let row = |log: &Log| Self {
            block: view.header.number.get(),
            block_hash: view.header.hash.into(),
            timestamp: view.header.timestamp.get(),
            index: log.index.get().into(),
            transaction_hash: log.transaction_hash.into(),
            address: log.address.into(),
            topics: log.topics[..log.topic_count.into()].iter().map(Vec::from).collect(),
            data: view.heap(log.data).expect("a log's data").into(),
        };
        view.rows().expect("logs").iter().map(row).collect()
    }
}

pub struct Source {
    pub config: SourceConfig,
    pub store: Store,
    pub space: Space,
    pub activity: Activity,
    /// The stream that the other methods look at.
    pub stream: Stream,
    running: Option<(CancellationToken, JoinHandle<Result<()>>)>,
    _folder: TempDir,
}

impl Source {
    /// Prepares a source, and does not start it.
    pub fn add(specs: &[String], options: SourceOptions) -> Result<Self> {
        let config = SourceConfig { specs: specs.into(), options };
        let (config, schema) = RUNTIME.block_on(weir_sources::prepare(config, None))?;
        let folder = TempDir::new()?;
        let store = Store::open(folder.path())?;
        store.create(NAME, schema)?.commit()?;
        let (stream, space, activity) = (store.stream(NAME)?, Space::random(), Activity::default());
        Ok(Self { config, store, space, activity, stream, running: None, _folder: folder })
    }

    /// Looks from now on at the stream for this filter.
    pub fn filter(&mut self, json: &str) -> Result<&mut Self> {
        self.stream = self.store.stream(&weir_sources::stream_for(&self.store, NAME, &self.config, json)?)?;
        Ok(self)
    }

    pub fn start(&mut self) -> &mut Self {
        let cancel = CancellationToken::new();
        self.activity = Activity::default();
        let cx = Context {
            name: NAME.into(),
            config: self.config.clone(),
            store: self.store.clone(),
            space: self.space,
            archives: None,
            activity: self.activity.clone(),
            cancel: cancel.clone(),
        };
        self.running = Some((cancel, RUNTIME.spawn(weir_sources::run(cx))));
        self
    }

    /// Waits for the source to end by itself.
    #[track_caller]
    pub fn ended(&mut self) -> Result<()> {
        let (_, task) = self.running.take().expect("a running source");
        let ended = RUNTIME.block_on(async { tokio::time::timeout(crate::PATIENCE, task).await });
        ended.unwrap_or_else(|_| panic!("the source did not end: {:?}", self.activity.report()))?
    }

    #[track_caller]
    pub fn stop(&mut self) {
        self.running.iter().for_each(|(cancel, _)| cancel.cancel());
        self.ended().expect("a clean stop");
    }

    pub fn rewind(&self, last_kept: u64) -> Result<()> {
        weir_sources::rewind(&self.store, NAME, self.space, &self.config, last_kept)
    }

    pub fn status(&self) -> Arc<Status> {
        self.stream.status()
    }

    /// Waits for something that needs the source to be running.
    #[track_caller]
    pub fn wait(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        wait_for(what, || {
            let has_ended = self.running.as_ref().is_some_and(|(_, task)| task.is_finished());
            let holds = holds(self);
            assert!(holds || !has_ended, "the source ended before {what}: {:?}", self.ended());
            holds.then_some(())
        });
    }

    #[track_caller]
    pub fn wait_for_tip(&mut self, hash: &str) {
        let hash = bytes(&hash.into());
        self.wait("the tip", |it| it.status().progress.block.as_ref().is_some_and(|block| block.hash == hash));
    }

    #[track_caller]
    pub fn wait_for_phase(&mut self, phase: Phase) {
        self.wait(&format!("{phase:?}"), |it| it.activity.report().state == phase);
    }

    pub fn messages(&self) -> Vec<Message> {
        (0..).map_while(|sequence| self.stream.message(sequence, Parts::All).expect("a stored message")).collect()
    }

    pub fn logs(&self) -> Vec<StoredLog> {
        self.messages().iter().flat_map(|message| StoredLog::of_view(&message.view)).collect()
    }

    /// What `weir status` shows of an endpoint.
    pub fn endpoint(&self, index: usize) -> Value {
        self.activity.report().detail.get("endpoints").map(|all| all[index].clone()).unwrap_or_default()
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the source, at {}: {:?}", self.status().progress, self.activity.report());
        }
        if let Some((cancel, task)) = self.running.take() {
            cancel.cancel();
            let _ = RUNTIME.block_on(task);
        }
    }
}
