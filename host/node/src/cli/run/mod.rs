//! `weir run`: one source, one plugin and one sink, in one process with no server.
//!
//! Each is stored under a name made from what identifies it, so that running the same
//! command again resumes it. They are stored as paused, so that `weir serve` leaves them be.

mod job;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::HumanCount;
use weir_chain::evm::FilterSpec;
use weir_runtime::{Handle, Loaded, Manifest, Record, Wiring};
use weir_sinks::{SinkConfig, SinkOptions};
use weir_sources::{Detail, SourceConfig, SourceOptions};
use weir_stream::secret::without_credentials;
use weir_stream::{Digest, Space};

use self::job::Job;
use super::Global;
use super::progress::Progress;
use crate::command::{Kind, SettingsOptions};
use crate::graph::{Entry, Node, SinkRecord, SourceRecord, logs_filter, readers, swap};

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
