//! What the admin service can be asked to do. Each command answers with JSON.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use weir_sinks::SinkConfig;
use weir_sources::SourceConfig;

use crate::access::Rights;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Source,
    Plugin,
    Sink,
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Source => "source",
            Self::Plugin => "plugin",
            Self::Sink => "sink",
        })
    }
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Command {
    Status,
    List {
        kind: Kind,
    },
    Pause {
        kind: Kind,
        name: String,
        paused: bool,
    },
    Remove {
        kind: Kind,
        name: String,
    },
    SourceAdd {
        name: String,
        config: SourceConfig,
    },
    SourceUpdate {
        name: String,
        config: SourceConfig,
    },
    SourceRewind {
        name: String,
        keep_block: u64,
        cascade: bool,
    },
    /// The module travels beside the command.
    PluginLoad {
        name: Option<String>,
        options: LoadOptions,
        replay: Replay,
    },
    PluginRollback {
        name: String,
        version: Option<u32>,
        replay: Replay,
    },
    PluginCancelReplay {
        name: String,
    },
    PluginInspect {
        name: String,
    },
    PluginLogs {
        name: String,
        since: u64,
    },
    SinkAdd {
        name: String,
        input: String,
        config: SinkConfig,
    },
    SinkUpdate {
        name: String,
        config: SinkConfig,
    },
    SinkReset {
        name: String,
    },
    StreamList,
    StreamInfo {
        name: String,
    },
    StreamSchema {
        name: String,
    },
    /// Answers with the [`Step`]s that would lead to these parts.
    Plan {
        declared: Vec<Declared>,
    },
    TokenCreate {
        name: String,
        rights: Rights,
    },
    TokenList,
    TokenRevoke {
        name: String,
    },
    /// The folder is on the node's machine.
    Backup {
        folder: PathBuf,
    },
    Verify {
        streams: Vec<String>,
    },
}

impl Command {
    /// Whether it can be answered from a data folder that no node has open.
    pub fn needs_only_the_store(&self) -> bool {
        use Command::*;
        matches!(self, List { .. } | StreamList | StreamInfo { .. } | StreamSchema { .. })
            || matches!(self, TokenCreate { .. } | TokenList | TokenRevoke { .. } | Backup { .. } | Verify { .. })
    }

    /// Whether it may add a stream or a reader, send a reader back, or copy bundles.
    pub fn may_need_old_messages(&self) -> bool {
        use Command::*;
        matches!(self, SourceAdd { .. } | SourceRewind { .. } | PluginLoad { .. } | PluginRollback { .. })
            || matches!(self, SinkAdd { .. } | SinkUpdate { .. } | SinkReset { .. } | Backup { .. })
    }
}

/// A part as `weir.toml` wants it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Declared {
    pub name: String,
    pub part: Part,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Source(SourceConfig),
    Plugin { digest: String, options: LoadOptions },
    Sink { input: String, config: SinkConfig },
}

impl Part {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Source(_) => Kind::Source,
            Self::Plugin { .. } => Kind::Plugin,
            Self::Sink { .. } => Kind::Sink,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Step {
    pub kind: Kind,
    pub name: String,
    pub verdict: Verdict,
    /// The keys that differ.
    pub changes: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Add,
    Change,
    Same,
    /// The node has it, and the file does not.
    Undeclared,
}

/// On a plugin that exists, each option that is left out keeps its value.
#[derive(Debug, Clone, Default, clap::Args, Serialize, Deserialize)]
#[serde(default)]
pub struct LoadOptions {
    /// A stream to read, in the order of the plugin's inputs or as INPUT=STREAM. Where only one fits, it may be left out
    #[arg(long = "input", value_name = "STREAM")]
    pub inputs: Vec<String>,
    /// The first block to read
    #[arg(long, value_name = "BLOCK")]
    pub from: Option<u64>,
    /// Have `weir worker`s run it over the archive, through the queue at this nats:// URL. '' takes the queue away
    #[arg(long, value_name = "URL")]
    pub queue: Option<String>,
    #[command(flatten)]
    pub settings: SettingsOptions,
}

impl LoadOptions {
    /// `base`, with these options laid over it.
    pub fn over(&self, base: weir_runtime::Settings) -> weir_runtime::Settings {
        let mut settings = self.settings.over(base);
        settings.queue = self.queue.clone().or(settings.queue).filter(|queue| !queue.is_empty());
        settings
    }
}

#[derive(Debug, Clone, Default, clap::Args, Serialize, Deserialize)]
#[serde(default)]
pub struct SettingsOptions {
    /// A parameter for the plugin. `K=` takes one away that an earlier version had
    #[arg(long = "param", value_name = "K=V", value_parser = parse_param)]
    pub params: Vec<(String, String)>,
    /// Let the plugin call contracts through its source's endpoint
    #[arg(long, value_name = "eth-call")]
    pub allow: Vec<Grant>,
    /// The most memory that a step may use [default: 256]
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(u32).range(1..=4096))]
    pub memory_limit: Option<u32>,
    /// The most time that a step may take [default: 10000]
    #[arg(long, value_name = "MS", value_parser = clap::value_parser!(u64).range(1..=3_600_000))]
    pub time_limit: Option<u64>,
    /// What is left out takes its default, and not its earlier value.
    #[arg(skip)]
    pub replace: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Grant {
    EthCall,
}

#[derive(Debug, Clone, Copy, Default, clap::Args, Serialize, Deserialize)]
#[serde(default)]
pub struct Replay {
    /// Rebuild from the start beside the running version, then switch. Anything may change
    #[arg(long)]
    pub replay: bool,
    /// Accept that the plugins which read this one rebuild, and that its sinks may halt
    #[arg(long, requires = "replay")]
    pub cascade: bool,
}

fn parse_param(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("write it as NAME=VALUE")?;
    Ok((key.into(), value.into()))
}

impl SettingsOptions {
    /// `base`, with these options laid over it.
    pub fn over(&self, mut base: weir_runtime::Settings) -> weir_runtime::Settings {
        if self.replace {
            base = Default::default();
        }
        base.params.extend(self.params.iter().cloned().collect::<BTreeMap<_, _>>());
        base.params.retain(|_, value| !value.is_empty());
        base.allow_eth_call |= self.allow.contains(&Grant::EthCall);
        base.limits.memory_mib = self.memory_limit.unwrap_or(base.limits.memory_mib);
        base.limits.step_ms = self.time_limit.unwrap_or(base.limits.step_ms);
        base
    }
}
