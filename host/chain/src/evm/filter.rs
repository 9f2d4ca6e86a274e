//! A filter on a subscription, and the index keys that let it skip blocks.

use alloy_primitives::FixedBytes;
use anyhow::{Context, Result};
use bytes::Bytes;
use prost::Message as _;
use weir_abi::evm::{Log, View};
use weir_stream::{Filter, Message, Parts, Schema};

use super::matcher::Matcher;
use super::{FilterSpec, prune, rows, wire};
use crate::keys::{Key, Query, key};

pub const BAD_VIEW: &str = "the block's stored logs are damaged, or of another version";

// The roles in which a value is indexed. Indexes on disk depend on these numbers.
const LOG_ADDRESS: u8 = 1;
const SENDER: u8 = 2;
const RECIPIENT: u8 = 3;
const TRANSACTION_SELECTOR: u8 = 4;
const CALL_ADDRESS: u8 = 5;
const CALL_SELECTOR: u8 = 6;
const TOPICS: [u8; 4] = [7, 8, 9, 10];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Output {
    /// For a plugin: flat rows in the view.
    Rows,
    /// For a client: a pruned payload, and `Matches` in the view.
    Payload,
}

pub struct Selection {
    matcher: Matcher,
    output: Output,
    pub query: Option<Query>,
}

impl Selection {
    pub fn new(spec: &FilterSpec, stream: &Schema, output: Output) -> Result<Self> {
        spec.check_coverage(stream)?;
        Ok(Self { matcher: Matcher::new(spec), output, query: query(spec) })
    }

    /// Narrows a stored view to its matching logs, and shares it if all of them match.
    fn narrow(&self, stored: &Bytes) -> Option<Option<Bytes>> {
        let view = View::new(stored)?;
        let logs = view.rows::<Log>()?;
        let Some(first) = logs.iter().position(|log| self.matcher.log_row(log)) else {
            return if self.matcher.every_block { view.with_logs(&[]).map(|out| Some(out.into())) } else { Some(None) };
        };
        let mut kept = Vec::with_capacity(logs.len() - first);
        kept.extend(logs[first..].iter().filter(|log| self.matcher.log_row(log)));
        Some(Some(if kept.len() == logs.len() { stored.clone() } else { view.with_logs(&kept)?.into() }))
    }
}

fn logs(view: &[u8]) -> Result<&[Log]> {
    View::new(view).and_then(|view| view.rows()).context(BAD_VIEW)
}

impl Filter for Selection {
    fn parts(&self) -> Parts {
        match self.output == Output::Rows && self.matcher.selects_by_logs() && !self.matcher.log_transactions {
            true => Parts::View,
            false => Parts::All,
        }
    }

    fn apply(&self, message: &mut Message) -> Result<bool> {
        let matcher = &self.matcher;
        let view = if self.parts() == Parts::View {
            self.narrow(&message.view).context(BAD_VIEW)?
        } else if matcher.selects_by_logs()
            && !matcher.every_block
            && !logs(&message.view)?.iter().any(|log| matcher.log_row(log))
        {
            None
        } else if self.output == Output::Rows {
            rows::matching(&std::mem::take(&mut message.payload), matcher)?
        } else {
            if message.payload.is_empty() {
                message.payload = prune::payload_of_view(&message.view)?;
            }
            let matches;
            (message.payload, matches) = prune::prune(&message.payload, matcher)?;
            let passes = matcher.every_block || matcher.changes || !matches.transactions.is_empty();
            passes.then(|| matches.encode_to_vec().into())
        };
        Ok(view.map(|view| message.view = view).is_some())
    }
}

fn query(spec: &FilterSpec) -> Option<Query> {
    fn keys<const N: usize>(role: u8, values: &[FixedBytes<N>]) -> Vec<Key> {
        values.iter().map(|value| key(role, &value.0)).collect()
    }
    let logs = spec.logs.iter().map(|entry| {
        let topics = TOPICS.iter().zip(&entry.topics).map(|(role, list)| keys(*role, list));
        topics.chain([keys(LOG_ADDRESS, &entry.addresses)]).collect()
    });
    let transactions = spec.transactions.iter().map(|entry| {
        vec![keys(SENDER, &entry.from), keys(RECIPIENT, &entry.to), keys(TRANSACTION_SELECTOR, &entry.selectors)]
    });
    let calls = spec
        .calls
        .iter()
        .map(|entry| vec![keys(CALL_ADDRESS, &entry.addresses), keys(CALL_SELECTOR, &entry.selectors)]);
    let mut query: Query = logs.chain(transactions).chain(calls).collect();
    query.iter_mut().for_each(|lists| lists.retain(|list| !list.is_empty()));
    (!spec.every_block && !spec.changes && query.iter().all(|lists| !lists.is_empty())).then_some(query)
}

pub fn block_keys(message: &Message, keys: &mut Vec<Key>) -> Result<()> {
    for log in logs(&message.view)? {
        keys.push(key(LOG_ADDRESS, &log.address));
        let topics = TOPICS.iter().zip(&log.topics).take(log.topic_count.into());
        keys.extend(topics.map(|(role, topic)| key(*role, topic)));
    }
    let selector = |role, input: &[u8]| input.get(..4).map(|selector| key(role, selector));
    for transaction in wire::transactions(&message.payload) {
        let transaction = transaction?;
        keys.extend([key(SENDER, transaction.from), key(RECIPIENT, transaction.to)]);
        keys.extend(selector(TRANSACTION_SELECTOR, transaction.input));
        for call in transaction.calls() {
            let call = call?;
            keys.push(key(CALL_ADDRESS, call.address));
            keys.extend(selector(CALL_SELECTOR, call.input));
        }
    }
    Ok(())
}
