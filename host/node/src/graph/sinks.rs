//! Adding, running, resetting and removing sinks.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use weir_runtime::Record;
use weir_sinks::SinkConfig;
use weir_stream::{Activity, Space, check_name};

use super::{Entry, Node, SinkRecord, Task};
use crate::command::Kind;

impl Node {
    /// For a call on a sink that is not running.
    pub fn sink_context(&self, record: &SinkRecord) -> Result<weir_sinks::Context> {
        Ok(weir_sinks::Context {
            name: record.name.clone(),
            config: record.config.clone(),
            stream: self.store.stream(&record.input)?,
            space: record.space,
            stop_block: None,
            json: false,
            activity: Activity::default(),
            cancel: self.stop.child_token(),
        })
    }

    pub(super) async fn add_sink(&self, name: String, input: String, config: SinkConfig) -> Result<Value> {
        let record = SinkRecord { name, input, config, space: Space::random(), paused: false };
        let _alone = self.changing.lock().await;
        let add = async {
            check_name(&record.name)?;
            ensure!(
                SinkRecord::find(&self.store, &record.name)?.is_none(),
                "it already exists\nhelp: choose another name"
            );
            ensure!(
                !Record::is_shadow(&record.input),
                "`{}` only lasts until its replay is done\nhelp: read the plugin's own stream",
                record.input
            );
            weir_sinks::check(&self.sink_context(&record)?).await?;
            record.commit(self.store.begin()).await
        };
        add.await.with_context(|| format!("cannot add sink `{}`", record.name))?;
        self.start_sink(record.clone(), None, false)?;
        Ok(self.report_sink(&record))
    }

    pub fn start_sink(&self, record: SinkRecord, stop_block: Option<u64>, json: bool) -> Result<Task> {
        let context = self.sink_context(&record)?;
        let task = Task::spawn(Kind::Sink, &record.name, &self.stop, |activity, cancel| {
            weir_sinks::run(weir_sinks::Context { stop_block, json, activity, cancel, ..context })
        });
        self.sinks.lock().insert(record.name, task.clone());
        Ok(task)
    }

    pub(super) async fn stop_sink(&self, name: &str) {
        let Some(task) = self.sinks.lock().remove(name) else { return };
        task.stop().await;
    }

    /// Resuming also starts a halted sink again.
    pub(super) async fn pause_sink(&self, name: &str, paused: bool) -> Result<()> {
        let record = SinkRecord { paused, ..SinkRecord::get(&self.store, name)? };
        record.commit(self.store.begin()).await?;
        self.stop_sink(name).await;
        if !paused {
            self.start_sink(record, None, false)?;
        }
        Ok(())
    }

    pub(super) async fn reset_sink(&self, name: &str) -> Result<Value> {
        let _alone = self.changing.lock().await;
        let record = SinkRecord::get(&self.store, name)?;
        self.stop_sink(name).await;
        let reset = weir_sinks::reset(&self.sink_context(&record)?).await;
        if !record.paused {
            self.start_sink(record, None, false)?;
        }
        reset.map(|()| json!({"name": name}))
    }

    /// A destination that is gone cannot stop this. Returns a warning if it could not be released.
    pub(super) async fn remove_sink(&self, name: &str) -> Result<Option<String>> {
        let record = SinkRecord::get(&self.store, name)?;
        self.stop_sink(name).await;
        let released = async { weir_sinks::release(&self.sink_context(&record)?).await }.await;
        let mut txn = self.store.begin();
        txn.discard(record.space);
        record.delete(txn).await?;
        Ok(released.err().map(|error| format!("{error:#}\nthe next sink that writes there needs --take-over")))
    }
}
