//! A source's settings, as flags and as they are stored.

use std::{fmt, str::FromStr};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Specs and headers hold `${VAR}` unexpanded, but may hold keys too: show [`describe`](crate::describe) instead.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SourceConfig {
    pub specs: Vec<String>,
    #[serde(default)]
    pub options: SourceOptions,
}

impl SourceConfig {
    /// Makes relative paths absolute, since the node may run in another folder than the command.
    pub fn anchored(mut self) -> Result<Self> {
        for spec in &mut self.specs {
            if let Some((kind @ ("bundles" | "fire-log"), path)) = spec.split_once(':')
                && !(matches!(path, "" | "-") || path.contains("://") || path.starts_with("${"))
            {
                *spec = format!("{kind}:{}", std::path::absolute(path)?.display());
            }
        }
        Ok(self)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default)]
pub struct SourceOptions {
    /// The first block: a number, `latest`, or an offset from the head such as -1000
    #[arg(long, value_name = "BLOCK", allow_negative_numbers = true)]
    pub from: Option<StartBlock>,
    /// The last block
    #[arg(long, value_name = "BLOCK", value_parser = block_number)]
    pub to: Option<u64>,
    /// How much of each block to fetch
    #[arg(long, value_enum)]
    pub detail: Option<Detail>,
    /// Have `weir worker`s fetch history into the archive, through the queue at this nats:// URL
    #[arg(long, value_name = "URL")]
    pub queue: Option<String>,
    /// How far behind the head a block is final, on a chain with no `finalized` tag [default: 256]
    #[arg(long, value_name = "BLOCKS", help_heading = "RPC")]
    pub finality_depth: Option<u64>,
    /// Take a block as final this far behind the head, whatever the `finalized` tag says
    #[arg(long, value_name = "BLOCKS", help_heading = "RPC", conflicts_with = "finality_depth")]
    pub confirmations: Option<u64>,
    /// A header for each request: `Name: value`, or `Name@HOST: value` for one host
    #[arg(long, value_name = "HEADER", help_heading = "RPC")]
    pub rpc_header: Vec<String>,
    /// The most calls a second to each endpoint [default: no limit]
    #[arg(long, value_name = "CALLS", help_heading = "RPC")]
    pub rpc_rate: Option<f64>,
    /// The most requests under way to each endpoint [default: 16]
    #[arg(long, value_name = "REQUESTS", help_heading = "RPC")]
    pub rpc_concurrency: Option<usize>,
    /// The most calls in one request [default: 50]
    #[arg(long, value_name = "CALLS", help_heading = "RPC")]
    pub rpc_batch: Option<usize>,
    /// How long an endpoint may be silent [default: 30000]
    #[arg(long, value_name = "MS", help_heading = "RPC")]
    pub rpc_timeout_ms: Option<u64>,
    /// How often to ask for the head [default: 1000]
    #[arg(long, value_name = "MS", help_heading = "RPC")]
    pub rpc_poll_ms: Option<u64>,
}

impl SourceOptions {
    pub(crate) fn check(&self) -> Result<()> {
        const DAY_MS: u64 = 86_400_000;
        let count = |value: Option<usize>| value.map(|value| value as u64);
        for (flag, value, most) in [
            ("--rpc-concurrency", count(self.rpc_concurrency), 1024),
            ("--rpc-batch", count(self.rpc_batch), 10_000),
            ("--rpc-timeout-ms", self.rpc_timeout_ms, DAY_MS),
            ("--rpc-poll-ms", self.rpc_poll_ms, DAY_MS),
        ] {
            let fits = value.is_none_or(|value| (1..=most).contains(&value));
            ensure!(fits, "{flag} is out of range\nhelp: use a number from 1 to {most}");
        }
        let fits = self.rpc_rate.is_none_or(|rate| (0.001..=1e9).contains(&rate));
        ensure!(fits, "--rpc-rate is out of range\nhelp: use 0.001 or more calls a second");
        Ok(())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Detail {
    /// Every block, with its transactions and receipts
    Full,
    /// Only the logs that plugins ask for
    Logs,
}

/// [`prepare`](crate::prepare) turns this into a number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StartBlock {
    Number(u64),
    /// Zero is `latest`.
    BehindHead(u64),
}

impl From<u64> for StartBlock {
    fn from(number: u64) -> Self {
        Self::Number(number)
    }
}

/// Takes numbers as explorers and nodes print them. They fit 63 bits, so that adding to one is safe.
fn block_number(text: &str) -> Result<u64> {
    let digits = text.trim().replace(['_', ','], "");
    let number = digits.strip_prefix("0x").map_or_else(|| digits.parse(), |hex| i64::from_str_radix(hex, 16));
    number.ok().and_then(|number| number.try_into().ok()).with_context(|| format!("`{text}` is not a block number"))
}

impl FromStr for StartBlock {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let start = match lower.strip_prefix("latest-").or_else(|| lower.strip_prefix('-')) {
            Some(offset) => block_number(offset).map(Self::BehindHead),
            None if lower == "latest" => Ok(Self::BehindHead(0)),
            None => block_number(&lower).map(Self::Number),
        };
        start.ok().with_context(|| format!("`{text}` is not a number, `latest`, or an offset such as -1000"))
    }
}

impl fmt::Display for StartBlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::BehindHead(0) => f.write_str("latest"),
            Self::BehindHead(offset) => write!(f, "-{offset}"),
        }
    }
}

impl Serialize for StartBlock {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Number(number) => serializer.serialize_u64(*number),
            Self::BehindHead(_) => serializer.collect_str(self),
        }
    }
}

impl<'de> Deserialize<'de> for StartBlock {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => text,
            other => other.to_string(),
        };
        text.parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::StartBlock::{self, BehindHead, Number};

    #[test]
    fn a_start_is_read_as_people_write_it() {
        for (text, start) in [
            ("18000000", Number(18_000_000)),
            ("18,000,000", Number(18_000_000)),
            ("0x10", Number(16)),
            ("Latest", BehindHead(0)),
            ("-1_000", BehindHead(1000)),
            ("latest-5", BehindHead(5)),
        ] {
            assert_eq!(text.parse::<StartBlock>().unwrap(), start);
            assert_eq!(serde_json::from_value::<StartBlock>(serde_json::to_value(start).unwrap()).unwrap(), start);
        }
        for text in ["", "1.5", "--3", "soon", "18446744073709551615"] {
            assert!(text.parse::<StartBlock>().is_err(), "{text}");
        }
    }
}
