//! `logs` detail near the head, where each block's logs are fetched by its hash.
//!
//! An empty answer to a filter proves nothing there: the node that gave it may not have the block.
//! So the question is for all of the block's logs. Any log shows that the node has it, and with none, receipts decide.

use std::collections::{HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use weir_abi::evm::{self as flat, Builder, NO_ROW};
use weir_chain::evm::{FilterSpec, Matcher};
use weir_chain::follow::Body;
use zerocopy::FromZeros;

use super::client::Client;
use super::doubt::Doubt;
use super::endpoint::Call;
use super::head::Head;
use super::hex::{Hash, Quantity};
use super::json::{self, Header, Log, Outline};
use super::queries::queries;
use super::ranges;
use super::receipts::Receipts;
use super::refusal::Cause;
use super::walker::{Loaded, Loader, Walker, insist};

/// How many new blocks are remembered for the source's other streams.
const SHARED_BLOCKS: usize = 4;

type Block = (Header, Vec<Log>);

/// Whether a provider may have cut this many logs short at its cap, and said nothing.
pub fn looks_capped(count: usize) -> bool {
    [1_000, 2_000, 5_000, 10_000, 20_000, 50_000, 100_000].contains(&count)
}

/// Gives whole blocks of logs to all of a source's streams.
pub struct BlockLogs {
    pub client: Arc<Client>,
    receipts: Receipts,
    /// The endpoint has not refused `eth_getLogs` as a method.
    has_method: AtomicBool,
    recent: Mutex<VecDeque<(Hash, Arc<OnceCell<Block>>)>>,
}

impl BlockLogs {
    pub fn new(client: Arc<Client>) -> Self {
        Self { receipts: Receipts::new(client.clone()), client, has_method: true.into(), recent: Mutex::default() }
    }

    /// The blocks at these heights, without those that the endpoint lacks.
    pub async fn outlines(&self, numbers: impl Iterator<Item = u64> + Clone) -> Result<Vec<Option<Outline>>> {
        let calls: Vec<Call> = numbers.clone().map(|number| Call::block_at(number, false)).collect();
        let outlines = self.client.get_all::<Outline>(&calls).await?.into_iter().zip(numbers);
        Ok(outlines.map(|(outline, number)| outline.filter(|it| it.number.0 == number)).collect())
    }

    pub async fn of(&self, outlines: Vec<Outline>) -> Result<Vec<Block>> {
        let mut logs: Vec<Option<Vec<Log>>> =
            outlines.iter().map(|it| (it.transactions.is_empty() && !it.has_bloom()).then(Vec::new)).collect();
        // A log of a transaction that the block does not list is believed the second time: it is the system's.
        for is_last_try in [false, true] {
            let is_open = |&index: &usize| logs[index].is_none() && self.has_method.load(Ordering::Relaxed);
            let open: Vec<usize> = (0..logs.len()).filter(is_open).collect();
            let call =
                |&at: &usize| Call::new("eth_getLogs", format_args!(r#"{{"blockHash":"{}"}}"#, outlines[at].hash));
            let answers = self.client.all::<Vec<Log>>(&open.iter().map(call).collect::<Vec<_>>()).await?;
            let mut is_worth_retrying = false;
            for (index, answer) in open.into_iter().zip(answers) {
                let outline = &outlines[index];
                self.has_method
                    .fetch_and(!answer.as_ref().is_err_and(|it| it.cause == Cause::NoMethod), Ordering::Relaxed);
                let Ok(Some(found)) = answer else { continue };
                let is_own = |log: &Log| {
                    let is_listed = log.transaction_index.0 < outline.transactions.len() as u64;
                    log.block_hash == outline.hash && log.removed != Some(true) && (is_listed || is_last_try)
                };
                if !found.is_empty() && !looks_capped(found.len()) && found.iter().all(is_own) {
                    logs[index] = Some(found);
                } else {
                    is_worth_retrying |= !found.is_empty() || outline.has_bloom();
                }
            }
            if !is_worth_retrying {
                break;
            }
        }
        let complete = outlines.iter().zip(logs).map(|(outline, logs)| async move {
            let logs = match logs {
                Some(logs) => logs,
                None => {
                    let receipts = self.receipts.of(outline.hash, &outline.transactions).await?;
                    receipts.into_iter().flat_map(|receipt| receipt.logs).flatten().collect()
                }
            };
            Ok((outline.header(), logs))
        });
        futures::future::try_join_all(complete).await
    }

    pub async fn fetch(&self, hash: Hash) -> Result<Block> {
        let attempt = || async {
            let outline = self.client.get::<Outline>(Call::block_of(hash, false)).await?;
            Ok(self.of(outline.into_iter().filter(|it| it.hash == hash).collect()).await?.pop())
        };
        insist(&self.client, attempt).await?.with_context(|| format!("the endpoint does not have block {hash}"))
    }

    fn cell(&self, hash: Hash) -> Arc<OnceCell<Block>> {
        let mut recent = self.recent.lock();
        if let Some((_, cell)) = recent.iter().find(|(known, _)| *known == hash) {
            return cell.clone();
        }
        let cell = Arc::<OnceCell<_>>::default();
        recent.truncate(SHARED_BLOCKS - 1);
        recent.push_front((hash, cell.clone()));
        cell
    }
}

/// Fills the stream of one filter.
pub struct LogsLoader {
    pub blocks: Arc<BlockLogs>,
    pub queries: Vec<String>,
    pub sizer: Mutex<ranges::Sizer>,
    pub doubt: Doubt,
    /// A single block has been refused, and that has been logged.
    pub has_warned: AtomicBool,
    matcher: Matcher,
}

impl LogsLoader {
    pub fn new(blocks: Arc<BlockLogs>, spec: &FilterSpec) -> Self {
        let queries = queries(spec);
        let sizer = ranges::Sizer::new(queries.iter().any(String::is_empty)).into();
        Self { blocks, queries, sizer, doubt: Doubt::default(), has_warned: false.into(), matcher: Matcher::new(spec) }
    }

    pub fn is_unfiltered(&self) -> bool {
        self.queries.iter().any(String::is_empty)
    }

    pub fn matches(&self, log: &Log) -> bool {
        self.matcher.log_row(&row(log))
    }

    pub fn load(&self, (header, logs): &Block) -> Loaded {
        let matching: Vec<Log> = logs.iter().filter(|log| self.matches(log)).cloned().collect();
        let body = (!matching.is_empty()).then(|| body(&mut Builder::default(), &matching, header.timestamp));
        (header.link(), body)
    }
}

#[inline]
fn row(log: &Log) -> flat::Log {
    flat::Log {
        address: log.address.0,
        topic_count: log.topics.count,
        topics: log.topics.values,
        data: FromZeros::new_zeroed(),
        index: (log.log_index.0 as u32).into(),
        transaction_index: (log.transaction_index.0 as u32).into(),
        transaction_hash: log.transaction_hash.unwrap_or_default().0,
        transaction_row: NO_ROW.into(),
    }
}

/// Stores the logs of one block, of which there is at least one. The bytes do not depend on how they were fetched.
pub fn body(builder: &mut Builder, logs: &[Log], timestamp: Quantity) -> Body {
    let arranged = (!logs.is_sorted_by(|one, next| one.log_index < next.log_index)).then(|| arrange(logs));
    for log in arranged.as_deref().unwrap_or(logs) {
        let data = builder.store(&log.data.0);
        builder.push(&flat::Log { data, ..row(log) });
    }
    let (number, hash) = (logs[0].block_number.0.into(), logs[0].block_hash.0);
    let header = flat::Header { number, hash, timestamp: timestamp.0.into(), ..FromZeros::new_zeroed() };
    Body { payload: Bytes::new(), view: builder.finish(header).into() }
}

/// Orders logs, drops those that two queries both found, and gives each of the rest an index of its own.
fn arrange(logs: &[Log]) -> Vec<Log> {
    let mut seen = HashSet::new();
    let distinct = logs.iter().filter(|it| {
        seen.insert((it.log_index, it.transaction_index, it.transaction_hash, it.address, it.topics, &it.data))
    });
    let mut logs: Vec<Log> = distinct.cloned().collect();
    logs.sort_by_key(|log| log.log_index);
    if !logs.is_sorted_by(|one, next| one.log_index < next.log_index) {
        logs.sort_by_key(|log| log.transaction_index);
        json::renumber(&mut logs);
    }
    logs
}

impl Loader for LogsLoader {
    async fn by_number(&self, numbers: Range<u64>) -> Result<Vec<Loaded>> {
        let outlines = self.blocks.outlines(numbers).await?.into_iter().flatten().collect();
        Ok(self.blocks.of(outlines).await?.iter().map(|block| self.load(block)).collect())
    }

    async fn by_hash(&self, hash: Hash) -> Result<Loaded> {
        Ok(self.load(self.blocks.cell(hash).get_or_try_init(|| self.blocks.fetch(hash)).await?))
    }

    async fn catch_up(walker: &Walker<Self>, head: Head) -> Result<()> {
        ranges::catch_up(walker, head).await
    }
}
