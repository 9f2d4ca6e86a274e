//! What a user says of a sink: where it writes, and how.

use std::fmt;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use weir_stream::secret::{expand, redact, without_credentials};

/// Stored with each `${VAR}` unexpanded.
#[derive(Clone, PartialEq, Default, Serialize, Deserialize)]
pub struct SinkConfig {
    pub spec: String,
    #[serde(default)]
    pub options: SinkOptions,
}

#[derive(Clone, PartialEq, Default, clap::Args, Serialize, Deserialize)]
#[serde(default)]
#[command(next_help_heading = "Sink options")]
pub struct SinkOptions {
    /// Deliver only final data, and so no invalidations
    #[arg(long)]
    pub final_only: bool,
    /// Leave out the messages below this sequence [default: 0]
    #[arg(long, value_name = "SEQ")]
    pub from_sequence: Option<u64>,
    /// PostgreSQL: the schema to write in [default: the connection's own]
    #[arg(long, value_name = "SCHEMA")]
    pub db_schema: Option<String>,
    /// Databases and Parquet: write the stream's table OLD as NEW. NEW alone names its first table
    #[arg(long = "table", value_name = "[OLD=]NEW")]
    pub tables: Vec<String>,
    /// Databases, Parquet and NATS: continue the work of a sink that is gone for good, and lock that one out
    #[arg(long)]
    pub take_over: bool,
    /// Parquet: close the files once they hold this much together [default: 128]
    #[arg(long, value_name = "MIB")]
    pub file_mib: Option<u32>,
    /// Parquet: close the files once their oldest row has waited this long [default: 60]
    #[arg(long, value_name = "SECONDS")]
    pub flush_seconds: Option<u32>,
    /// Webhooks and functions: send this header. The value may hold ${VAR}
    #[arg(long = "header", value_name = "NAME: VALUE")]
    pub headers: Vec<String>,
    /// Webhooks and functions: sign as Standard Webhooks specifies, with this `whsec_…` key or ${VAR}
    #[arg(long, value_name = "SECRET")]
    pub signing_secret: Option<String>,
    /// Webhooks and functions: wait this long for a reply [default: 30]
    #[arg(long, value_name = "SECONDS")]
    pub timeout_seconds: Option<u32>,
    /// Webhooks: post records before they are final. The receiver never hears of a reorg
    #[arg(long, conflicts_with = "final_only")]
    pub before_final: bool,
}

// The spec, the headers and the key may all hold secrets.
impl fmt::Debug for SinkConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&describe(self))
    }
}

impl fmt::Debug for SinkOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SinkOptions").field("final_only", &self.final_only).finish_non_exhaustive()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Stdout,
    Null,
    Postgres,
    Mongo,
    Parquet,
    Nats,
    Webhook,
    Function,
}

impl Kind {
    /// The kind of an expanded spec, and the address in it.
    pub fn parse(spec: &str) -> Result<(Self, &str)> {
        Ok(match spec.split_once(':').unwrap_or((spec, "")) {
            ("stdout", "") => (Self::Stdout, ""),
            ("null", "") => (Self::Null, ""),
            ("postgres" | "postgresql", _) => (Self::Postgres, spec),
            ("mongodb" | "mongodb+srv", _) => (Self::Mongo, spec),
            ("parquet", address) if !address.is_empty() => (Self::Parquet, address),
            ("nats", _) => (Self::Nats, spec),
            ("webhook", address) => (Self::Webhook, address),
            ("function", address) => (Self::Function, address),
            _ => bail!(
                "that is not a kind of sink\nhelp: use stdout, null, postgres://…, mongodb://…, parquet:DIR_OR_URL, nats://…, webhook:URL or function:URL"
            ),
        })
    }

    pub fn is_external(self) -> bool {
        !matches!(self, Self::Stdout | Self::Null)
    }

    /// Whether the destination keeps rows in tables.
    pub fn has_tables(self) -> bool {
        matches!(self, Self::Postgres | Self::Mongo | Self::Parquet)
    }
}

impl SinkOptions {
    /// Refuses an option that `kind` would ignore.
    pub(crate) fn check(&self, kind: Kind) -> Result<()> {
        let is_http = matches!(kind, Kind::Webhook | Kind::Function);
        for (flag, is_given, applies) in [
            ("--db-schema", self.db_schema.is_some(), kind == Kind::Postgres),
            ("--table", !self.tables.is_empty(), kind.has_tables()),
            ("--take-over", self.take_over, kind.has_tables() || kind == Kind::Nats),
            ("--file-mib", self.file_mib.is_some(), kind == Kind::Parquet),
            ("--flush-seconds", self.flush_seconds.is_some(), kind == Kind::Parquet),
            ("--header", !self.headers.is_empty(), is_http),
            ("--signing-secret", self.signing_secret.is_some(), is_http),
            ("--timeout-seconds", self.timeout_seconds.is_some(), is_http),
            ("--before-final", self.before_final, kind == Kind::Webhook),
        ] {
            ensure!(applies || !is_given, "{flag} does not apply to this kind of sink\nhelp: leave it out");
        }
        ensure!(self.timeout_seconds != Some(0), "--timeout-seconds is 0\nhelp: allow at least a second");
        ensure!(matches!(self.file_mib, None | Some(1..=4096)), "--file-mib is out of range\nhelp: use 1 to 4096");
        Ok(())
    }

    pub(crate) fn is_final_only(&self, kind: Kind) -> bool {
        self.final_only || kind == Kind::Parquet || (kind == Kind::Webhook && !self.before_final)
    }
}

impl SinkConfig {
    /// Where it writes, whatever the way in. A receiver's query may pick a channel, and any other holds only settings.
    pub fn destination(&self) -> String {
        let is_receiver = matches!(Kind::parse(&self.spec), Ok((Kind::Webhook | Kind::Function, _)));
        without_credentials(&self.spec, |_| !is_receiver)
    }

    /// Makes a relative folder absolute, since the node may run in another folder than its client.
    pub fn anchored(mut self) -> Result<Self> {
        if let Ok((Kind::Parquet, folder)) = Kind::parse(&self.spec)
            && !folder.contains("://")
            && !folder.starts_with("${")
        {
            self.spec = format!("parquet:{}", std::path::absolute(folder)?.display());
        }
        Ok(self)
    }
}

/// The spec with no key or password in it.
pub fn describe(config: &SinkConfig) -> String {
    let spec = &config.spec;
    let is_variable = |text: &str| text.starts_with("${") && text.find('}') == Some(text.len() - 1);
    match Kind::parse(spec) {
        Ok((Kind::Stdout | Kind::Null, _)) => spec.clone(),
        Ok((Kind::Parquet, address)) if !address.contains("://") || !address.contains(['@', '?']) => spec.clone(),
        Ok((_, address)) if is_variable(address) => spec.clone(),
        Ok((kind, address)) => match (redact(address), kind) {
            (hidden, Kind::Postgres | Kind::Mongo | Kind::Nats) if hidden == "…" => {
                format!("{}://…", spec.split(':').next().unwrap_or_default())
            }
            (shown, _) => format!("{}{shown}", &spec[..spec.len() - address.len()]),
        },
        // A plain word or a variable is no secret, and shows the user their typing mistake.
        Err(_) if is_variable(spec) || spec.bytes().all(|byte| byte.is_ascii_alphabetic()) => spec.clone(),
        Err(_) => redact(spec),
    }
}

/// Whether the sink leaves something outside this process, which a replay would make stale.
pub fn is_external(config: &SinkConfig) -> bool {
    Kind::parse(&config.spec).map_or(true, |(kind, _)| kind.is_external())
}

/// Whether the sink takes only final data, by its kind or by choice.
pub fn is_final_only(config: &SinkConfig) -> bool {
    let spec = expand(&config.spec).unwrap_or_else(|_| config.spec.clone());
    Kind::parse(spec.trim()).map_or(config.options.final_only, |(kind, _)| config.options.is_final_only(kind))
}
