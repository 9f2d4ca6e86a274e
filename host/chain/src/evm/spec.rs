//! A filter as its JSON says it, and what a stream must hold to serve it.

use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, str::FromStr};

use alloy_primitives::FixedBytes;
use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use weir_stream::Schema;

pub type Address = FixedBytes<20>;
pub type Topic = FixedBytes<32>;
pub type Selector = FixedBytes<4>;

const MAX_JSON_BYTES: usize = 64 << 20;
/// Values, lists and entries. Three bytes of JSON can make an entry that takes thirty times that.
const MAX_ITEMS: usize = 1_000_000;
/// Once canonical. Each log may have to be tried against all of them.
const MAX_ENTRIES: usize = 10_000;

/// How much of each block a stream holds. Each level includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    /// The logs that match the stream's own filter, and no block without one.
    Logs,
    /// Every block, with its transactions and receipts.
    Full,
    /// Calls and state changes too.
    Traces,
}

impl Detail {
    /// As in [`weir_stream::Coverage::detail`].
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Logs => "logs",
            Self::Full => "full",
            Self::Traces => "traces",
        }
    }
}

impl fmt::Display for Detail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl FromStr for Detail {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = [Self::Logs, Self::Full, Self::Traces].into_iter().find(|detail| detail.as_str() == text);
        found.with_context(|| format!("`{text}` is not a level of detail\nhelp: use logs, full or traces"))
    }
}

/// Entries are ORed. Within one, every list must match, and an empty list matches anything.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FilterSpec {
    pub logs: Vec<LogFilter>,
    pub transactions: Vec<TransactionFilter>,
    pub calls: Vec<CallFilter>,
    /// Adds each matching log's transaction.
    pub log_transactions: bool,
    /// Adds every state change of the block.
    pub changes: bool,
    /// Passes blocks with no match too.
    pub every_block: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LogFilter {
    #[serde(deserialize_with = "values")]
    pub addresses: Vec<Address>,
    /// By position. Once canonical, the last list is not empty.
    #[serde(deserialize_with = "topic_lists")]
    pub topics: Vec<Vec<Topic>>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TransactionFilter {
    #[serde(deserialize_with = "values")]
    pub from: Vec<Address>,
    #[serde(deserialize_with = "values")]
    pub to: Vec<Address>,
    #[serde(deserialize_with = "values")]
    pub selectors: Vec<Selector>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CallFilter {
    #[serde(deserialize_with = "values")]
    pub addresses: Vec<Address>,
    #[serde(deserialize_with = "values")]
    pub selectors: Vec<Selector>,
}

/// A value whose error shows what was written.
struct Hex<const N: usize>(FixedBytes<N>);

impl<'de, const N: usize> Deserialize<'de> for Hex<N> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let value = text.trim().to_ascii_lowercase().parse();
        value.map(Self).map_err(|_| D::Error::custom(format!("`{text:.80}` is not {N} bytes of hex")))
    }
}

/// `null` is an empty list, as in `eth_getLogs`.
#[derive(Deserialize)]
struct Values<const N: usize>(Option<Vec<Hex<N>>>);

impl<const N: usize> Values<N> {
    fn into_vec(self) -> Vec<FixedBytes<N>> {
        self.0.into_iter().flatten().map(|hex| hex.0).collect()
    }
}

fn values<'de, D: Deserializer<'de>, const N: usize>(deserializer: D) -> Result<Vec<FixedBytes<N>>, D::Error> {
    Values::deserialize(deserializer).map(Values::into_vec)
}

fn topic_lists<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Vec<Topic>>, D::Error> {
    Ok(Vec::<Values<32>>::deserialize(deserializer)?.into_iter().map(Values::into_vec).collect())
}

fn tidy<T: Ord>(list: &mut Vec<T>) {
    list.sort_unstable();
    list.dedup();
}

impl FilterSpec {
    /// Returns the filter in its canonical form.
    pub fn parse(json: &str) -> Result<Self> {
        const HELP: &str = r#"help: a filter looks like {"logs":[{"addresses":["0x…"],"topics":[["0x…"]]}]}"#;
        ensure!(json.len() <= MAX_JSON_BYTES, "the filter is over the limit of {} MiB", MAX_JSON_BYTES >> 20);
        Self::check_items(json.bytes().filter(|byte| *byte == b',').count() + 1)?;
        let spec: Self = serde_json::from_str(json.trim_start_matches('\u{feff}'))
            .map_err(|error| anyhow!("the filter is not valid: {:.400}\n{HELP}", error.to_string()))?;
        ensure!(spec.logs.iter().all(|entry| entry.topics.len() <= 4), "a log has at most 4 topics\n{HELP}");
        let spec = spec.canonical();
        ensure!(spec != Self::default(), "the filter selects nothing\n{HELP}");
        spec.check_entries().map(|()| spec)
    }

    /// For before a filter is decoded.
    pub fn check_items(count: usize) -> Result<()> {
        ensure!(count <= MAX_ITEMS, "the filter has more than the limit of {MAX_ITEMS} values");
        Ok(())
    }

    pub fn check_entries(&self) -> Result<()> {
        let count = self.logs.len() + self.transactions.len() + self.calls.len();
        ensure!(
            count <= MAX_ENTRIES,
            "the filter has {count} entries, and the limit is {MAX_ENTRIES}\nhelp: put several values in one entry's lists"
        );
        Ok(())
    }

    /// Sorts every list, drops repeats, and joins log entries that differ only in their addresses.
    pub fn canonical(mut self) -> Self {
        let mut by_topics: BTreeMap<Vec<Vec<Topic>>, Option<Vec<Address>>> = BTreeMap::new();
        for LogFilter { addresses, mut topics } in self.logs {
            topics.iter_mut().for_each(tidy);
            topics.truncate(topics.iter().rposition(|list| !list.is_empty()).map_or(0, |last| last + 1));
            match by_topics.entry(topics).or_insert(Some(Vec::new())) {
                Some(known) if !addresses.is_empty() => known.extend(addresses),
                any => *any = None,
            }
        }
        let entry =
            |(topics, addresses): (_, Option<_>)| LogFilter { addresses: addresses.unwrap_or_default(), topics };
        self.logs = by_topics.into_iter().map(entry).collect();
        self.logs.iter_mut().for_each(|entry| tidy(&mut entry.addresses));
        for entry in &mut self.transactions {
            tidy(&mut entry.from);
            tidy(&mut entry.to);
            tidy(&mut entry.selectors);
        }
        for entry in &mut self.calls {
            tidy(&mut entry.addresses);
            tidy(&mut entry.selectors);
        }
        tidy(&mut self.transactions);
        tidy(&mut self.calls);
        self.log_transactions &= !self.logs.is_empty();
        self
    }

    /// The same text for any two filters with the same canonical form.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a filter is plain data")
    }

    /// The least that a stream must hold.
    pub fn detail(&self) -> Detail {
        self.need().0
    }

    /// Whether `eth_getLogs` can supply all of it.
    pub fn needs_only_logs(&self) -> bool {
        self.detail() == Detail::Logs
    }

    fn need(&self) -> (Detail, &'static str) {
        match self {
            _ if !self.calls.is_empty() => (Detail::Traces, "calls"),
            Self { changes: true, .. } => (Detail::Traces, "state changes"),
            _ if !self.transactions.is_empty() || self.log_transactions => (Detail::Full, "transactions"),
            Self { every_block: true, .. } => (Detail::Full, "every block"),
            _ => (Detail::Logs, "logs"),
        }
    }

    /// Whether every log that `other` matches, this one matches too. Both are canonical.
    pub fn covers_logs(&self, other: &Self) -> bool {
        let all: Vec<&LogFilter> = self.logs.iter().collect();
        other.logs.iter().all(|wanted| {
            let groups = split(&wanted.addresses, &all, |entry| &entry.addresses);
            groups.iter().all(|group| covers_topics(group, wanted, 0))
        })
    }

    /// Fails with the reason if `stream` lacks something that this filter asks for.
    pub fn check_coverage(&self, stream: &Schema) -> Result<()> {
        let found = &stream.payload_type;
        ensure!(found == super::PAYLOAD_TYPE, "the filter is for Ethereum blocks, and the stream holds `{found}`");
        let coverage = stream.coverage.as_ref().context("the stream does not say what it covers")?;
        let (held, (needed, what)) = (coverage.detail.parse::<Detail>()?, self.need());
        if needed > held {
            let help = match needed {
                Detail::Traces => {
                    "read from an instrumented node, a Firehose endpoint or its bundles; RPC has no traces"
                }
                _ => "add a source with --detail full",
            };
            bail!(
                "the filter asks for {what}, which needs `{needed}` detail, and the stream has `{held}`\nhelp: {help}"
            );
        }
        ensure!(
            held > Detail::Logs || Self::parse(&coverage.filter)?.covers_logs(self),
            "the filter asks for logs that the stream was not fetched with\n\
             help: narrow it to the filter that `weir stream info` shows, or add a source with --detail full"
        );
        Ok(())
    }
}

impl LogFilter {
    fn topic(&self, position: usize) -> &[Topic] {
        self.topics.get(position).map_or(&[], Vec::as_slice)
    }
}

/// For each wanted value, the entries that take it. Values with the same entries share a group.
fn split<'a, T: Ord>(
    wanted: &[T],
    entries: &[&'a LogFilter],
    list: impl Fn(&LogFilter) -> &[T],
) -> Vec<Vec<&'a LogFilter>> {
    let taking = |value: Option<&T>| {
        let takes = |list: &[T]| list.is_empty() || value.is_some_and(|value| list.binary_search(value).is_ok());
        (0..entries.len()).filter(|index| takes(list(entries[*index]))).collect::<Vec<_>>()
    };
    let groups: BTreeSet<_> =
        if wanted.is_empty() { [taking(None)].into() } else { wanted.iter().map(Some).map(taking).collect() };
    groups.into_iter().map(|group| group.into_iter().map(|index| entries[index]).collect()).collect()
}

fn covers_topics(entries: &[&LogFilter], wanted: &LogFilter, position: usize) -> bool {
    if position == 4 || entries.is_empty() {
        return !entries.is_empty();
    }
    let groups = split(wanted.topic(position), entries, |entry| entry.topic(position));
    groups.iter().all(|group| covers_topics(group, wanted, position + 1))
}
