//! A node's side: asking workers for a plugin's steps, and handing their results to its pipeline in order.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use weir_firehose::archive::{Archives, File, Folder, Shared};
use weir_queue::{Backlog, Standing};
use weir_runtime::{Assignment, Crew, Manifest, Offer, Record, RemoteSteps, Settings};
use weir_stream::{Phase, Schema, Stream};

use super::job::{PluginJob, Task, read_result};
use crate::graph::{blocking, owner};

/// A job ends at a multiple of this many heights. A plugin that is nearer the archive's end runs by itself.
const JOB_BLOCKS: u64 = 1000;

/// What `weir status` shows of one pipeline's crew.
#[derive(Clone, Default)]
struct Shown {
    standing: Standing,
    /// Why workers are no longer asked.
    note: Option<String>,
}

/// The crews of all of a node's plugins.
pub struct Crews {
    archives: Arc<Archives>,
    /// By the name of the stream that each writes.
    shown: Arc<Mutex<BTreeMap<String, Shown>>>,
}

impl Crews {
    pub fn new(archives: Arc<Archives>) -> Self {
        Self { archives, shown: Arc::default() }
    }

    /// Refuses a queue for a plugin that workers could not run.
    pub async fn check(&self, manifest: &Manifest, inputs: &[String]) -> Result<()> {
        const HELP: &str = "help: leave out --queue, or pass --queue '' to take it away";
        ensure!(!manifest.uses_eth_call, "workers cannot run a plugin that calls contracts\n{HELP}");
        let [input] = inputs else { anyhow::bail!("workers cannot run a plugin with several inputs\n{HELP}") };
        let (archives, name) = (self.archives.clone(), input.clone());
        let archive = blocking(move || archives.shared(&name)).await?.with_context(|| {
            format!(
                "workers read whole blocks from a shared archive, and `{input}` has none there\n\
                 help: read a source at full detail, on a node that was started with --archive"
            )
        })?;
        weir_chain::objects::check_has_no_secret(&archive.location().place)
    }

    /// See [`weir_runtime::Crews`].
    pub fn hire(&self, assignment: &Assignment<'_>) -> Result<Option<Box<dyn Crew>>> {
        let Assignment { output, schema, input, version } = *assignment;
        let (store, plugin) = (output.store(), owner(output.name()));
        let Some(record) = Record::find(store, plugin)? else { return Ok(None) };
        let settings = &record.version(version)?.settings;
        let Some(queue) = settings.queue.clone() else { return Ok(None) };
        let Some(archive) = self.archives.shared(input.name())? else { return Ok(None) };
        // Each node has a lane of its own, and where the output starts changes no step.
        let plain = |schema: &Schema| Schema { lane: Bytes::new(), ..schema.clone() };
        let task = Task {
            module: Bytes::new(),
            settings: serde_json::to_string(&Settings { queue: None, ..settings.clone() })?,
            input: plain(&input.status().schema),
            output: Schema { coverage: None, ..plain(schema) },
            host: env!("CARGO_PKG_VERSION").into(),
        };
        let (name, input, shown) = (output.name().into(), input.clone(), self.shown.clone());
        Ok(Some(Box::new(PluginCrew {
            name,
            record,
            version,
            queue,
            task,
            input,
            archive,
            shown,
            push: None,
            is_dismissed: false,
        })))
    }

    /// Adds to a plugin's report what its crew is doing.
    pub fn report(&self, name: &str, report: &mut Value) {
        let shown = self.shown.lock();
        let replay = shown.get(&Record::shadow_of(name));
        let Some(Shown { standing, note }) = replay.or(shown.get(name)) else { return };
        report["queue"] = json!(standing);
        report["queue"]["note"] = json!(note);
        match &standing.trouble {
            Some(trouble) if replay.is_some() && report["replay"].is_object() => {
                report["replay"]["error"] = json!(trouble)
            }
            Some(trouble) if report["state"] == json!(Phase::Running) => {
                (report["state"], report["error"]) = (json!(Phase::Retrying), json!(trouble));
            }
            _ => {}
        }
    }
}

struct PluginCrew {
    /// Of the stream that the pipeline writes.
    name: String,
    record: Record,
    version: u32,
    queue: String,
    /// Without its module.
    task: Task,
    input: Stream,
    archive: Shared,
    shown: Arc<Mutex<BTreeMap<String, Shown>>>,
    push: Option<Push>,
    is_dismissed: bool,
}

/// The jobs of one stretch of catching up.
struct Push {
    backlog: Backlog<File>,
    folder: Folder,
    task: Arc<Published>,
    /// Where each job ends whose result the pipeline has not had.
    ends: VecDeque<u64>,
    /// The first message that no job has.
    next: u64,
    /// The pipeline itself runs what a worker left of its job, which ended here.
    local_below: u64,
    /// The result of the first job, on its way.
    download: Option<AbortOnDropHandle<Result<RemoteSteps>>>,
}

struct Published {
    key: String,
    task: Task,
    is_there: OnceCell<()>,
}

impl Crew for PluginCrew {
    fn offer(&mut self, position: u64, wait: Duration) -> Result<Offer> {
        if self.is_dismissed || (self.push.is_none() && !self.start_push(position)?) {
            return Ok(Offer::Nothing);
        }
        let Some(push) = &mut self.push else { return Ok(Offer::Nothing) };
        if position < push.local_below {
            return Ok(Offer::Nothing);
        }
        push.top_up(&self.archive, owner(&self.name))?;
        let result = tokio::runtime::Handle::current().block_on(async { timeout(wait, push.next_result()).await });
        let mut shown = Shown { standing: push.backlog.standing(), note: None };
        let offer = match result {
            Err(_) => Offer::NotYet,
            Ok(Ok(Some((steps, end)))) => {
                push.local_below = if steps.end < end { end } else { 0 };
                shown.note = steps.needs_state.then(|| "it uses state, so it runs in the node".into());
                if steps.end > position { Offer::Steps(steps) } else { Offer::NotYet }
            }
            Ok(Ok(None)) => {
                self.push = None;
                Offer::Nothing
            }
            // The pipeline can always do without a result.
            Ok(Err((error, end))) => {
                tracing::warn!("plugin `{}` runs a job's blocks itself: {error:#}", self.name);
                push.local_below = end;
                Offer::NotYet
            }
        };
        if let Some(note) = &shown.note {
            tracing::warn!("plugin `{}` asks no more of its workers: {note}", self.name);
            (self.push, self.is_dismissed, shown.standing) = (None, true, Standing::default());
        }
        self.shown.lock().insert(self.name.clone(), shown);
        Ok(offer)
    }
}

impl PluginCrew {
    /// Says whether enough is archived past `position` to be worth it.
    fn start_push(&mut self, position: u64) -> Result<bool> {
        let is_far_behind = self.input.status().first_stored.saturating_sub(position) >= JOB_BLOCKS;
        if !is_far_behind || self.archive.excerpt(position, JOB_BLOCKS).is_none() {
            return Ok(false);
        }
        weir_chain::objects::check_has_no_secret(&self.archive.location().place)?;
        let task = Task { module: self.record.module(self.input.store(), self.version)?, ..self.task.clone() };
        self.push = Some(Push {
            backlog: Backlog::open(&self.queue)?,
            folder: self.archive.folder()?,
            task: Arc::new(Published { key: task.key(), task, is_there: OnceCell::new() }),
            ends: VecDeque::new(),
            next: position,
            local_below: 0,
            download: None,
        });
        Ok(true)
    }
}

impl Drop for PluginCrew {
    fn drop(&mut self) {
        self.shown.lock().remove(&self.name);
    }
}

impl Push {
    fn top_up(&mut self, archive: &Shared, plugin: &str) -> Result<()> {
        while let Some(excerpt) = self.backlog.has_room().then(|| archive.excerpt(self.next, JOB_BLOCKS)).flatten() {
            self.next = excerpt.sequences.end;
            self.ends.push_back(self.next);
            let job = PluginJob { plugin: plugin.into(), task: self.task.key.clone(), excerpt };
            let (file, folder, published) = (job.result_file(&self.folder), self.folder.clone(), self.task.clone());
            self.backlog.push(job.to_job()?, move || {
                let (file, folder, published) = (file.clone(), folder.clone(), published.clone());
                async move {
                    published.is_there.get_or_try_init(|| published.task.publish(&folder, &published.key)).await?;
                    Ok(file.exists().await?.then_some(file))
                }
            });
        }
        Ok(())
    }

    /// The first job's result or why it cannot be read, with where that job ends. It is safe to cancel.
    async fn next_result(&mut self) -> Result<Option<(RemoteSteps, u64)>, (anyhow::Error, u64)> {
        let Some(&end) = self.ends.front() else { return Ok(None) };
        let result = async {
            let download = match &mut self.download {
                Some(download) => download,
                none => {
                    let file = self.backlog.next().await?.context("a job is missing")?;
                    none.insert(AbortOnDropHandle::new(tokio::spawn(async move { read_result(&file).await })))
                }
            };
            download.await?
        };
        let result = result.await;
        self.download = None;
        self.ends.pop_front();
        result.map(|steps| Some((steps, end))).map_err(|error| (error, end))
    }
}
