//! `weir run`: one source, one plugin and one sink, in one process with no server.
//!
//! Each is stored under a name made from what identifies it, so that running the same
//! command again resumes it. They are stored as paused, so that `weir serve` leaves them be.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::HumanCount;
use weir_chain::evm::FilterSpec;
use weir_runtime::{Handle, Level, Loaded, Manifest, Record, Wiring};
use weir_sinks::{SinkConfig, SinkOptions};
use weir_sources::{Detail, SourceConfig, SourceOptions};
use weir_stream::secret::without_credentials;
use weir_stream::{Digest, Order, Phase, Space, Stream};

use super::progress::Progress;
use super::{Global, render};
use crate::command::{Kind, SettingsOptions};
use crate::graph::{Entry, Node, SinkRecord, SourceRecord, Task, logs_filter, readers, swap};

const POLL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Run {
    /// A .wasm file, a project's folder, or a .ts, .js or .py script
    module: PathBuf,
    /// demo, evm-rpc:URL, firehose:URL, fire-log:FILE, fire-exec:COMMAND, bundles:DIR_OR_URL or node:URL/STREAM. Several race
    #[arg(long = "source", required = true, value_name = "SPEC")]
    sources: Vec<String>,
    /// stdout, null, postgres://…, mongodb://…, parquet:DIR_OR_URL, nats://…, webhook:URL or function:URL
    #[arg(long, default_value = "stdout", value_name = "SPEC")]
    sink: String,
    /// Keeps this plugin's stored work apart from another's with the same module name
    #[arg(long)]
    name: Option<String>,
    /// Compute all rows again from stored data, and replace what the sink holds
    #[arg(long)]
    replay: bool,
    /// Keep the rows that an earlier module made, and go on with this one
    #[arg(long = "continue", conflicts_with = "replay")]
    go_on: bool,
    /// Also merge final blocks into Firehose bundles, in this folder or s3:// URL
    #[arg(long, value_name = "DIR_OR_URL")]
    archive: Option<String>,
    #[command(flatten)]
    settings: SettingsOptions,
    #[command(flatten)]
    source_options: SourceOptions,
    #[command(flatten)]
    sink_options: SinkOptions,
}

fn name_for(prefix: &str, identity: &impl serde::Serialize) -> Result<String> {
    let digest = Digest::of([&serde_json::to_vec(identity)?[..]]);
    let prefix: String =
        prefix.chars().filter(|letter| letter.is_ascii_alphanumeric() || *letter == '_').take(48).collect();
    Ok(format!("{}-{}", if prefix.is_empty() { "run" } else { &prefix }, const_hex::encode(&digest.0[..5])))
}

/// What identifies a source. A new key must not make it another, whose rows no destination would take.
fn places(specs: &[String]) -> Vec<String> {
    const KEYS: [&str; 5] = ["token", "api_key", "access_key_id", "secret_access_key", "session_token"];
    specs.iter().map(|spec| without_credentials(spec, |option| KEYS.contains(&option))).collect()
}

impl Run {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let interrupted = super::interrupted()?;
        let module = super::plugin::read_module(&self.module)?;
        let node = Node::open(&global.data_dir, self.archive.clone()).await?;
        node.start_archiving(self.archive.is_some());
        let result = tokio::select! {
            result = self.run(&node, module, global) => result,
            () = interrupted => match self.source_options.to {
                Some(last) => Err(anyhow!("interrupted before block {last}\nhelp: run the same command to go on")),
                None => Ok(()),
            },
        };
        node.shut_down().await;
        result
    }

    async fn run(&self, node: &Node, module: bytes::Bytes, global: &Global) -> Result<()> {
        let started = Instant::now();
        let cannot_load = || format!("cannot load {}", self.module.display());
        let loaded = node.compile(module, self.settings.over(Default::default())).await.with_context(cannot_load)?;
        let program = loaded.program.clone();
        let manifest = program.manifest();
        let source = self.source(node, manifest).await?;

        let name = name_for(
            self.name.as_ref().unwrap_or(&manifest.name),
            &(&self.name, places(&self.sources), &self.source_options.from),
        )?;
        let mut inputs = vec![source.name.clone(); manifest.inputs.len()];
        let created = node.narrow_inputs(manifest, &mut inputs).await?;
        let input = node.store.stream(&inputs[0])?;
        let from_block = manifest.start_block.filter(|start| *start > input.status().schema.first_block());
        let plugin = self.plugin(node, &name, loaded, Wiring { inputs, from_block }).await;
        node.settle_new_streams(&created, plugin.is_ok()).await?;
        let plugin = plugin.with_context(cannot_load)?;
        let sink = self.sink(node, &name).await?;

        let is_drawn_over = self.sink == "stdout" && std::io::stdout().is_terminal();
        let mut job = Job {
            node,
            input,
            output: node.store.stream(&name)?,
            source: node.start_source(source),
            plugin,
            sink_record: sink,
            sink: None,
            stop_block: self.source_options.to,
            json: global.json,
            progress: Progress::new("indexing", !is_drawn_over),
            next_log_line: 0,
            // A call fails once its block is orphaned, which the source hears of a moment later.
            grace: if manifest.uses_eth_call { Duration::from_secs(10) } else { Duration::ZERO },
        };
        job.finish().await?;
        if let (Some(last), false) = (job.stop_block, is_drawn_over) {
            let blocks = HumanCount((last + 1).saturating_sub(job.output.status().schema.first_block()));
            job.progress.say(&format!(
                "done: {blocks} blocks, through block {last}, in {:.1} s",
                started.elapsed().as_secs_f64()
            ));
        }
        Ok(())
    }

    /// The stored source for these SPECs and this start, at the cheapest detail that serves the plugin.
    async fn source(&self, node: &Node, manifest: &Manifest) -> Result<SourceRecord> {
        let mut config =
            SourceConfig { specs: self.sources.clone(), options: self.source_options.clone() }.anchored()?;
        ensure!(
            !crate::push::is_push(&config),
            "`push` needs a server\nhelp: use `weir serve`, and `weir source add NAME push`"
        );
        let needs_only_logs = manifest.inputs.iter().all(|input| logs_filter(input).is_some());
        let is_free = config.options.detail.is_none() && config.options.queue.is_none();
        if is_free && needs_only_logs && weir_sources::supports_logs_detail(&config.specs) {
            config.options.detail = Some(Detail::Logs);
        }
        config.options.from = config.options.from.or(manifest.start_block.map(Into::into));
        // A source of logs fills all its streams, so each filter gets its own, and a run fetches for no other.
        let filters =
            manifest.inputs.iter().filter_map(logs_filter).filter(|_| config.options.detail == Some(Detail::Logs));
        let filters: Vec<String> = filters.map(|json| Ok(FilterSpec::parse(json)?.to_json())).collect::<Result<_>>()?;
        let name = name_for("run", &(places(&config.specs), &config.options.from, &config.options.detail, filters))?;
        let Some(mut record) = SourceRecord::find(&node.store, &name)? else {
            return node.create_source(&name, config, true).await.context("cannot use the source");
        };
        weir_sources::check_queue(&config, self.archive.as_deref()).await.context("cannot use the source")?;
        let SourceOptions { from, detail, .. } = record.config.options;
        record.config = SourceConfig { options: SourceOptions { from, detail, ..config.options }, ..config };
        record.commit(node.store.begin()).await?;
        Ok(record)
    }

    /// Resumes the plugin if nothing about it has changed. Otherwise it never silently keeps old rows.
    async fn plugin(&self, node: &Node, name: &str, loaded: Loaded, wiring: Wiring) -> Result<Handle> {
        let Some(record) = Record::find(&node.store, name)? else {
            return node.create_plugin(name, loaded, wiring, true).await;
        };
        let last = record.versions.iter().rfind(|version| version.rejected.is_none()).context("it has no version")?;
        let is_wired_alike = (&record.live.inputs, record.live.from_block) == (&wiring.inputs, wiring.from_block);
        let is_same =
            is_wired_alike && last.module == loaded.digest() && last.settings.params == loaded.settings.params;
        let holders: Vec<SinkRecord> =
            SinkRecord::all(&node.store)?.into_iter().filter(|sink| sink.input == name).collect();
        if !self.replay && (is_same || self.go_on) {
            let is_settled = is_same && last.settings == loaded.settings;
            let handle = node.start_plugin(record, true)?;
            if !is_settled {
                swap(&handle, loaded, wiring).await?;
            }
            return Ok(handle);
        }
        if let (Some(sink), false) = (holders.first(), self.replay) {
            bail!(
                "the module or its parameters have changed, and {} holds rows that the earlier one made\n\
                 help: pass --replay to replace those rows, or --continue to keep them and go on with this one",
                weir_sinks::describe(&sink.config)
            );
        }
        let is_read = readers(&node.store, name, true)?.iter().any(|(kind, _)| *kind == Kind::Plugin);
        ensure!(
            !is_read,
            "other plugins read its stream `{name}`\nhelp: use `weir plugin load --replay --cascade` on the node"
        );
        loaded.check(&node.environment, &wiring)?;
        node.remove_plugin(name).await?;
        node.collect_garbage();
        node.create_plugin(name, loaded, wiring, true).await
    }

    /// An external sink is stored, so that its destination knows it again.
    async fn sink(&self, node: &Node, input: &str) -> Result<SinkRecord> {
        let config = SinkConfig { spec: self.sink.clone(), options: self.sink_options.clone() }.anchored()?;
        let name = name_for("run", &(input, config.destination(), &config.options.db_schema, &config.options.tables))?;
        let stored = SinkRecord::find(&node.store, &name)?.map(|record| record.space);
        let record =
            SinkRecord { name, input: input.into(), config, space: stored.unwrap_or_else(Space::random), paused: true };
        let context = node.sink_context(&record)?;
        if self.replay && stored.is_some() {
            weir_sinks::reset(&context).await?;
        }
        weir_sinks::check(&context).await?;
        if weir_sinks::is_external(&record.config) {
            record.commit(node.store.begin()).await?;
        }
        Ok(record)
    }
}

/// The three parts while they run.
struct Job<'a> {
    node: &'a Node,
    input: Stream,
    output: Stream,
    source: Task,
    plugin: Handle,
    sink_record: SinkRecord,
    sink: Option<Task>,
    stop_block: Option<u64>,
    json: bool,
    progress: Progress,
    next_log_line: u64,
    /// How long a halted plugin gets for a reorg to set it going again.
    grace: Duration,
}

impl Job<'_> {
    async fn finish(&mut self) -> Result<()> {
        // Stored blocks may have been orphaned since the last run, and must not be delivered as they are.
        while self.source.activity.report().state == Phase::Starting || !self.is_plugin_on_same_fork() {
            self.check_plugin_runs()?;
            self.tick(Duration::from_millis(5)).await;
        }
        let (sink, mut halted_at) = (self.start_sink()?, None);
        loop {
            if sink.has_ended() {
                return self.outcome(&sink);
            }
            self.check_plugin_runs()?;
            let (source, plugin) = (self.source.activity.report(), self.plugin.activity().report());
            halted_at = (plugin.state == Phase::Halted).then(|| halted_at.unwrap_or_else(Instant::now));
            let has_plugin_halted = halted_at.is_some_and(|at| self.source.has_ended() || at.elapsed() >= self.grace);
            let is_exhausted = self.source.has_ended() && self.has_plugin_caught_up();
            let has_enough = self.stop_block.is_some() && self.deliverable() >= self.stop_block;
            if (has_plugin_halted || is_exhausted) && !has_enough {
                // What is done is delivered first.
                let asked = self.stop_block;
                self.drain(sink).await?;
                return match (
                    plugin.error.filter(|_| has_plugin_halted),
                    source.error.filter(|_| source.state == Phase::Halted),
                    asked,
                ) {
                    (Some(error), ..) => Err(anyhow!(error).context("the plugin halted")),
                    (_, Some(error), _) => Err(anyhow!(error).context("the source halted")),
                    (.., Some(asked)) => Err(anyhow!(
                        "the source ended before block {asked} was there, or final where the sink needs that"
                    )),
                    _ => Ok(()),
                };
            }
            tokio::select! {
                () = sink.ended() => {}
                () = self.tick(POLL) => {}
            }
        }
    }

    fn start_sink(&mut self) -> Result<Task> {
        Ok(self.sink.insert(self.node.start_sink(self.sink_record.clone(), self.stop_block, self.json)?).clone())
    }

    fn outcome(&mut self, sink: &Task) -> Result<()> {
        self.show();
        let report = sink.activity.report();
        report
            .error
            .filter(|_| report.state == Phase::Halted)
            .map_or(Ok(()), |error| Err(anyhow!(error).context("the sink halted")))
    }

    fn check_plugin_runs(&self) -> Result<()> {
        ensure!(
            !self.plugin.has_ended(),
            "the plugin halted: {}",
            self.plugin.activity().report().error.unwrap_or_default()
        );
        Ok(())
    }

    fn is_plugin_on_same_fork(&self) -> bool {
        let inherited = self.output.status().inherited.clone();
        self.input.status().roots().iter().all(|root| inherited.contains(root))
    }

    fn has_plugin_caught_up(&self) -> bool {
        let (input, output) = (self.input.status(), self.output.status());
        let is_behind =
            input.progress.is_after(&output.progress) || input.finality.mark.is_after(&output.finality.mark);
        self.is_plugin_on_same_fork() && !is_behind && self.plugin.activity().report().position >= Some(input.length)
    }

    /// The last block that the sink can be given now.
    fn deliverable(&self) -> Option<u64> {
        let status = self.output.status();
        if weir_sinks::is_final_only(&self.sink_record.config) {
            status.finality.mark.number()
        } else {
            status.progress.number()
        }
    }

    /// Has the sink deliver all that there is, now that no more will come.
    async fn drain(&mut self, mut sink: Task) -> Result<()> {
        let status = self.output.status();
        self.stop_block = self
            .deliverable()
            .filter(|last| status.schema.order() == Order::Block && *last >= status.schema.first_block());
        // Only a stop makes a sink close its files. One that prints would start over, and needs none.
        if self.stop_block.is_some() && weir_sinks::is_external(&self.sink_record.config) {
            sink.stop().await;
            sink = self.start_sink()?;
            while !sink.has_ended() {
                self.tick(POLL).await;
            }
        }
        let end =
            if weir_sinks::is_final_only(&self.sink_record.config) { status.finality.position } else { status.length };
        while !sink.has_ended() && sink.activity.report().position.unwrap_or(0) < end {
            self.tick(POLL).await;
        }
        self.outcome(&sink)
    }

    async fn tick(&mut self, pause: Duration) {
        self.show();
        tokio::time::sleep(pause).await;
    }

    fn show(&mut self) {
        let plugin = self.plugin.activity().report();
        for line in self.plugin.logs().since(self.next_log_line) {
            self.next_log_line = line.number + 1;
            // The cause of a halt is shown as the error.
            let is_cause = line.level == Level::Error && plugin.state == Phase::Halted;
            if line.level != Level::Debug && !is_cause {
                self.progress.say(&render::printable(&render::log_line(&serde_json::json!(line))));
            }
        }
        let (source, sink) = (self.source.activity.report(), self.sink.as_ref().map(|sink| sink.activity.report()));
        let trouble = [Some(&source), Some(&plugin), sink.as_ref()]
            .into_iter()
            .flatten()
            .find_map(|report| report.error.as_deref());
        let status = self.output.status();
        // A sink that writes files confirms rarely, so the plugin's progress says more.
        self.progress.show(
            "blocks",
            status.schema.first_block(),
            status.progress.number(),
            self.stop_block.or(source.upstream_head),
            trouble,
        );
    }
}
