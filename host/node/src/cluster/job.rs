//! A worker's job: running a plugin over some archived blocks.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use prost::Message as _;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use weir_firehose::archive::stamped::{self, Magic};
use weir_firehose::archive::{Excerpt, File, Folder};
use weir_queue::Job;
use weir_runtime::{Loader, Program, RemoteSteps, StatelessRun};
use weir_stream::{Digest, Schema};

use crate::compile::LazyEngine;
use crate::graph::blocking;

pub const PLUGIN_JOB: &str = "plugin-1";
const TASK_MAGIC: Magic = b"weirtsk1";
const RESULT_MAGIC: Magic = b"weirout1";
const KEPT_PROGRAMS: usize = 8;

/// All that a plugin's records depend on, besides its input's messages.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Task {
    #[prost(bytes = "bytes", tag = "1")]
    pub module: Bytes,
    /// In JSON.
    #[prost(string, tag = "2")]
    pub settings: String,
    #[prost(message, required, tag = "3")]
    pub input: Schema,
    #[prost(message, required, tag = "4")]
    pub output: Schema,
    /// The version of weir.
    #[prost(string, tag = "5")]
    pub host: String,
}

impl Task {
    pub fn key(&self) -> String {
        const_hex::encode(Digest::of([&self.encode_to_vec()[..]]).0)
    }

    fn file(folder: &Folder, key: &str) -> File {
        folder.file(&format!("results/plugins/{key}/task"))
    }

    pub async fn publish(&self, folder: &Folder, key: &str) -> Result<()> {
        let file = Self::file(folder, key);
        if !file.exists().await? {
            file.create(stamped::encode(TASK_MAGIC, self).into()).await?;
        }
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub struct PluginJob {
    pub plugin: String,
    /// The [`Task`]'s key.
    pub task: String,
    pub excerpt: Excerpt,
}

impl PluginJob {
    pub fn to_job(&self) -> Result<Job> {
        let parts = [&self.task, &self.excerpt.key, &self.excerpt.location.place, &self.excerpt.location.folder];
        let key = const_hex::encode(Digest::of(parts.map(String::as_bytes)).0);
        Ok(Job { kind: PLUGIN_JOB.into(), key, label: self.label(), body: serde_json::to_vec(self)?.into() })
    }

    fn label(&self) -> String {
        format!("blocks {} to {}", self.excerpt.blocks.start, self.excerpt.blocks.end.saturating_sub(1))
    }

    pub fn result_file(&self, folder: &Folder) -> File {
        folder.file(&format!("results/plugins/{}/{}", self.task, self.excerpt.key))
    }
}

pub async fn read_result(file: &File) -> Result<RemoteSteps> {
    file.find_stamped(RESULT_MAGIC).await?.ok_or_else(|| file.missing())
}

struct Compiled {
    key: String,
    program: Arc<dyn Program>,
    input: Schema,
    output: Schema,
}

pub struct PluginWorker {
    engine: Arc<LazyEngine>,
    /// The newest first. It stays locked while one compiles, so that each does once.
    programs: tokio::sync::Mutex<VecDeque<Arc<Compiled>>>,
}

impl PluginWorker {
    pub fn new(engine: LazyEngine) -> Self {
        Self { engine: Arc::new(engine), programs: Default::default() }
    }

    /// Says what it did. Dropping it stops the plugin.
    pub async fn run(&self, body: &[u8]) -> Result<String> {
        let job: PluginJob = serde_json::from_slice(body).context("the job is not valid")?;
        let folder = job.excerpt.location.open()?;
        let (file, what) = (job.result_file(&folder), format!("plugin `{}` over {}", job.plugin, job.label()));
        if file.exists().await? {
            return Ok(format!("found the result of {what}"));
        }
        let (compiled, stop) = (self.compiled(&folder, &job.task).await?, CancellationToken::new());
        let _stop_when_dropped = stop.clone().drop_guard();
        let result = blocking(move || {
            let Compiled { program, input, output, .. } = &*compiled;
            let run = StatelessRun { program: program.clone(), chains: &weir_chain::chains(), input, output, stop };
            Ok(stamped::encode_parts(RESULT_MAGIC, run.over(&job.excerpt.open()?, job.excerpt.sequences)?.into_parts()))
        });
        file.create_from(result.await?).await?;
        Ok(format!("ran {what}"))
    }

    async fn compiled(&self, folder: &Folder, key: &str) -> Result<Arc<Compiled>> {
        let mut programs = self.programs.lock().await;
        if let Some(known) = programs.iter().find(|known| known.key == key) {
            return Ok(known.clone());
        }
        let file = Task::file(folder, key);
        let Task { module, settings, input, output, host } =
            file.find_stamped(TASK_MAGIC).await?.ok_or_else(|| file.missing())?;
        let own = env!("CARGO_PKG_VERSION");
        ensure!(host == own, "the node runs weir {host}, and this worker {own}\nhelp: run one version on both");
        let engine = self.engine.clone();
        let program = blocking(move || engine.load(&module, &serde_json::from_str(&settings)?)).await?;
        let compiled = Arc::new(Compiled { key: key.into(), program, input, output });
        programs.push_front(compiled.clone());
        programs.truncate(KEPT_PROGRAMS);
        Ok(compiled)
    }
}
