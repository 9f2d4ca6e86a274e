//! `weir plugin`.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use weir_runtime::{Loaded, MAX_MODULE_BYTES};
use weir_stream::pb::ReadStateRequest;
use weir_stream::pb::streams_client::StreamsClient;

use super::Global;
use super::connection::{Connection, refusal};
use super::parts::Manage;
use super::progress::Progress;
use super::render::{self, text};
use crate::command::{Command, Kind, LoadOptions, Replay, SettingsOptions};
use crate::compile::LazyEngine;
use crate::graph::blocking;

const POLL: Duration = Duration::from_millis(100);

#[derive(Subcommand)]
pub enum Plugin {
    #[command(flatten)]
    Author(Box<weir_authoring::Command>),
    /// Start a plugin, or swap a running one for this module
    Load {
        /// A .wasm file, a project's folder, or a .ts, .js or .py script
        module: PathBuf,
        /// The name of the plugin and of its stream [default: the module's own]
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        options: LoadOptions,
        #[command(flatten)]
        change: Change,
    },
    /// Load the previous version again, with its parameters
    Rollback {
        name: String,
        /// Go back to this version instead
        #[arg(long, value_name = "VERSION")]
        to: Option<u32>,
        #[command(flatten)]
        change: Change,
    },
    /// Give up a replay. The running version stays
    Cancel { name: String },
    /// Show a plugin's versions, or a module's inputs, tables and needs
    Inspect {
        #[arg(value_name = "NAME_OR_MODULE")]
        target: String,
        #[command(flatten)]
        settings: SettingsOptions,
    },
    /// Show what a plugin has logged lately
    Logs {
        name: String,
        /// Keep printing new lines
        #[arg(long, short)]
        follow: bool,
    },
    /// Read a plugin's state
    State(State),
    #[command(flatten)]
    Manage(Manage),
}

#[derive(Args)]
pub struct Change {
    #[command(flatten)]
    replay: Replay,
    /// Return once the replay has started, instead of waiting for the switch
    #[arg(long, requires = "replay")]
    detach: bool,
}

#[derive(Args)]
pub struct State {
    name: String,
    /// Only this key, as text or 0x hex
    #[arg(value_parser = parse_bytes)]
    key: Option<Bytes>,
    /// Only keys that start with this, as text or 0x hex
    #[arg(long, conflicts_with = "key", value_parser = parse_bytes)]
    prefix: Option<Bytes>,
    /// Only keys after this one
    #[arg(long, value_name = "KEY", conflicts_with = "key", value_parser = parse_bytes)]
    after: Option<Bytes>,
    /// As of this sequence of the plugin's stream, which may go back to the last final one
    #[arg(long, value_name = "SEQ")]
    at: Option<u64>,
    /// At most this many entries, up to 10,000
    #[arg(long, default_value_t = 1000)]
    limit: u32,
}

fn parse_bytes(text: &str) -> Result<Bytes, const_hex::FromHexError> {
    match text.strip_prefix("0x") {
        Some(hex) => const_hex::decode(hex).map(Bytes::from),
        None => Ok(Bytes::copy_from_slice(text.as_bytes())),
    }
}

/// A project or a script is built first.
pub fn read_module(path: &Path) -> Result<Bytes> {
    let path = &weir_authoring::module_for(path)?;
    let mut module = Vec::new();
    let read =
        std::fs::File::open(path).and_then(|file| file.take(MAX_MODULE_BYTES as u64 + 1).read_to_end(&mut module));
    read.map_err(|error| {
        anyhow!("cannot read {}: {error}\nhelp: pass the .wasm file that the plugin's build wrote", path.display())
    })?;
    ensure!(
        module.len() <= MAX_MODULE_BYTES,
        "{} is larger than the limit of {} MiB for a module",
        path.display(),
        MAX_MODULE_BYTES >> 20
    );
    Ok(module.into())
}

impl Plugin {
    pub async fn execute(self, global: &Global) -> Result<()> {
        match self {
            Self::Author(command) => {
                let node = async { Ok(global.connect(true).await?.client()) };
                weir_authoring::execute(*command, node).await
            }
            Self::Load { module: path, name, options, change } => {
                let module = read_module(&path)?;
                let command = Command::PluginLoad { name, options, replay: change.replay };
                change.apply(global, &command, module, &format!("cannot load {}", path.display())).await
            }
            Self::Rollback { name, to, change } => {
                let context = format!("cannot roll back plugin `{name}`");
                change
                    .apply(
                        global,
                        &Command::PluginRollback { name, version: to, replay: change.replay },
                        Bytes::new(),
                        &context,
                    )
                    .await
            }
            Self::Cancel { name } => {
                global
                    .report(Command::PluginCancelReplay { name }, |plugin| {
                        format!("plugin `{}` is not replaying", text(&plugin["name"]))
                    })
                    .await
            }
            Self::Inspect { target, .. } if weir_stream::check_name(&target).is_ok() => {
                global.report(Command::PluginInspect { name: target }, render::plugin).await
            }
            Self::Inspect { target, settings } => {
                let (module, settings) = (read_module(target.as_ref())?, settings.over(Default::default()));
                let loaded = blocking(move || Loaded::new(&LazyEngine::new(None), module, settings)).await;
                global.print(
                    &loaded.with_context(|| format!("cannot inspect {target}"))?.program.manifest().describe(),
                    render::manifest,
                )
            }
            Self::Logs { name, follow } => logs(global, name, follow).await,
            Self::State(state) => state.execute(global).await,
            Self::Manage(manage) => manage.execute(Kind::Plugin, global).await,
        }
    }
}

impl Change {
    async fn apply(&self, global: &Global, command: &Command, module: Bytes, context: &str) -> Result<()> {
        let node = global.connect(false).await?;
        let mut report = node.execute(command, module).await.with_context(|| context.to_owned())?;
        if report["action"] == "replaying" && !self.detach {
            let switch = wait_for_switch(&node, text(&report["name"]), &report["version"])
                .await
                .with_context(|| context.to_owned())?;
            report["action"] = "replayed".into();
            report["invalidated_from"] = switch["invalidated_from"].clone();
        }
        global.print(&report, render::load)
    }
}

/// The replay belongs to the node, and goes on if this is interrupted.
pub async fn wait_for_switch(node: &Connection, name: String, version: &Value) -> Result<Value> {
    let mut progress = Progress::new("replaying", true);
    loop {
        let plugins = node.execute(&Command::List { kind: Kind::Plugin }, Bytes::new()).await?;
        let plugin = plugins
            .as_array()
            .and_then(|plugins| plugins.iter().find(|plugin| plugin["name"] == name))
            .context("the plugin was removed")?;
        let replay = &plugin["replay"];
        if replay["version"] != *version {
            if plugin["last_replay"]["version"] == *version {
                return Ok(plugin["last_replay"].clone());
            }
            let details = node.execute(&Command::PluginInspect { name }, Bytes::new()).await?;
            let known = details["versions"]
                .as_array()
                .and_then(|versions| versions.iter().find(|known| known["version"] == *version));
            bail!(
                "{}\nversion {} is still running",
                text(&known.unwrap_or(&Value::Null)["rejected"]),
                plugin["version"]
            );
        }
        ensure!(
            plugin["state"] != "paused",
            "the plugin is paused, and so is its replay\nhelp: `weir plugin resume {name}` lets it go on"
        );
        match plugin["block"].as_u64() {
            Some(last) => progress.show(
                "blocks",
                replay["first_block"].as_u64().unwrap_or(0),
                replay["block"].as_u64(),
                Some(last),
                replay["error"].as_str(),
            ),
            None => {
                progress.show("messages", 0, replay["head"].as_u64(), plugin["head"].as_u64(), replay["error"].as_str())
            }
        }
        tokio::time::sleep(POLL).await;
    }
}

async fn logs(global: &Global, name: String, follow: bool) -> Result<()> {
    let (node, mut since) = (global.connect(false).await?, 0);
    loop {
        let lines = node.execute(&Command::PluginLogs { name: name.clone(), since }, Bytes::new()).await?;
        for line in lines.as_array().into_iter().flatten() {
            since = line["number"].as_u64().unwrap_or(since) + 1;
            global.print(line, render::log_line)?;
        }
        if !follow {
            return Ok(());
        }
        tokio::time::sleep(POLL).await;
    }
}

impl State {
    async fn execute(self, global: &Global) -> Result<()> {
        let request = ReadStateRequest {
            plugin: self.name,
            key: self.key.unwrap_or_default(),
            prefix: self.prefix.unwrap_or_default(),
            after: self.after.unwrap_or_default(),
            limit: self.limit,
            sequence: self.at,
        };
        let node = global.connect(false).await?;
        let mut client = StreamsClient::new(node.channel.clone()).max_decoding_message_size(usize::MAX);
        let page = client.read_state(node.request(request)).await.map_err(refusal)?.into_inner();
        let entries = page.entries.iter().map(|entry| json!({"key": const_hex::encode_prefixed(&entry.key), "value": const_hex::encode_prefixed(&entry.value)}));
        global.print(&json!({"sequence": page.sequence, "epoch": page.epoch, "entries": entries.collect::<Vec<_>>(), "more": page.more}), render::state)
    }
}
