//! Fetches the logs of one range of final blocks, with evidence that none is missing.
//!
//! A node that is behind answers for the blocks it has and says nothing of the rest. So a reply is complete only
//! through its last log, unless a *witness*, the range's last header, came in the same batch and so from the
//! same node. Without one, the rest of the range is asked for again until several replies add nothing.

use std::collections::HashSet;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, bail, ensure};
use serde::de::IgnoredAny;
use tokio::time::sleep;
use weir_abi::evm::Builder;
use weir_chain::follow::Body;
use weir_stream::Mark;

use super::endpoint::Call;
use super::health::backoff;
use super::hex::{Either, Quantity};
use super::json::{Header, Log, Outline, micros};
use super::logs::{LogsLoader, body, looks_capped};
use super::refusal::Cause;
use super::walker::{MAX_SKIPPED_HEIGHTS, lacking};

/// How many replies must agree on a stretch with no logs: when the witness came apart from them,
/// and once nodes at different heights have been seen behind the URL.
const AGREEING_APART: u32 = 2;
const AGREEING_UNEVEN: u32 = 6;
/// How often a missing witness is waited for, and how often before the next height is tried.
const WITNESS_TRIES: u32 = 6;
const TRIES_PER_HEIGHT: u32 = 2;
const QUERIES_PER_REQUEST: usize = 8;
/// How far back a block with logs is looked for, and how often `eth_getLogs` is asked for one of them.
const SAMPLE_BLOCKS: u64 = 8;
const SAMPLES: usize = 4;

#[derive(Clone, Copy)]
pub struct Span {
    pub first: u64,
    pub last: u64,
}

impl Span {
    pub fn blocks(self) -> u64 {
        self.last - self.first + 1
    }
}

pub struct Stretch {
    /// Those that have a matching log.
    pub blocks: Vec<(Mark, Body)>,
    /// The last block at or below the end of the range.
    pub through: Mark,
    /// The size of the replies.
    pub bytes: usize,
}

struct Fetch<'a> {
    loader: &'a LogsLoader,
    span: Span,
    /// The height to ask for as witness. It is past the range if its last height was skipped.
    witness_at: u64,
    witness: Option<Header>,
    logs: Vec<Log>,
    bytes: usize,
}

/// Checks that whatever answers `eth_getLogs` has the logs of the blocks near `last`. A witness cannot show that
/// if a gateway sends each call of a batch its own way, or if a node indexes logs later than it takes blocks.
pub async fn check_index(loader: &LogsLoader, last: u64) -> Result<()> {
    let blocks = &loader.blocks;
    let mut found = None;
    for heights in [last..last + 1, last.saturating_sub(SAMPLE_BLOCKS)..last] {
        if found.is_none() {
            found = blocks.outlines(heights).await?.into_iter().flatten().rfind(Outline::has_bloom);
        }
    }
    let Some((header, logs)) = blocks.of(found.into_iter().collect()).await?.pop() else { return Ok(()) };
    let Some(log) = logs.first() else { return Ok(()) };
    let number = header.number.0;
    let sample = logs_call(number, number, &format!(r#","address":["{}"]"#, log.address));
    let answers = blocks.client.all::<Vec<IgnoredAny>>(&vec![sample; SAMPLES]).await?;
    let empty = answers.iter().filter(|answer| matches!(answer, Ok(Some(logs)) if logs.is_empty())).count();
    loader.is_uneven.fetch_or(empty > 0, Ordering::Relaxed);
    ensure!(
        empty < SAMPLES,
        "eth_getLogs finds nothing in block {number}, which has logs\nhelp: wait for the node to index them, or add another endpoint"
    );
    Ok(())
}

fn logs_call(first: u64, last: u64, query: &str) -> Call {
    Call::new("eth_getLogs", format_args!(r#"{{"fromBlock":"{first:#x}","toBlock":"{last:#x}"{query}}}"#))
}

/// `None` if the endpoint wants a smaller range.
pub async fn fetch(loader: &LogsLoader, span: Span) -> Result<Option<Stretch>> {
    let mut fetch = Fetch { loader, span, witness_at: span.last, witness: None, logs: Vec::new(), bytes: 0 };
    for queries in loader.queries.chunks(QUERIES_PER_REQUEST) {
        if !fetch.gather(queries).await? {
            return if span.blocks() > 1 { Ok(None) } else { fetch.whole_block().await.map(Some) };
        }
    }
    fetch.finish().await.map(Some)
}

impl Fetch<'_> {
    /// Says whether the endpoint took the range.
    async fn gather(&mut self, queries: &[String]) -> Result<bool> {
        let (client, last) = (&self.loader.blocks.client, self.span.last);
        // Each query, the first block that it is unproven for, and how many replies have said no more.
        let mut open: Vec<(&String, u64, u32)> = queries.iter().map(|query| (query, self.span.first, 0)).collect();
        let mut misses = 0;
        while !open.is_empty() {
            let calls = open.iter().map(|(query, first, _)| logs_call(*first, last, query));
            let calls: Vec<Call> = [Call::block_at(self.witness_at, false)].into_iter().chain(calls).collect();
            let reply = client.batch::<Either<Header, Vec<Log>>>(&calls, self.span.blocks() > 1).await?;
            let mut answers = reply.answers.into_iter();
            let witness = answers.next().context("an answer is missing")?;
            let is_skipped = witness.as_ref().is_err_and(|it| it.cause == Cause::SkippedHeight);
            let witness = witness.ok().flatten().and_then(Either::object).filter(|it| it.number.0 == self.witness_at);
            let mut lists = Vec::new();
            for answer in answers {
                lists.push(match answer {
                    Err(it) if matches!(it.cause, Cause::NoBlock | Cause::SkippedHeight) => None,
                    Err(refusal) => {
                        if self.span.blocks() == 1 && !self.loader.has_warned.swap(true, Ordering::Relaxed) {
                            tracing::warn!("eth_getLogs is refused for block {last} alone, so such blocks are fetched whole: {refusal}");
                        }
                        return Ok(false);
                    }
                    Ok(list) => list.and_then(Either::list),
                });
            }
            let (Some(witness), Some(lists)) = (witness, lists.into_iter().collect::<Option<Vec<_>>>()) else {
                if witness.is_some() && self.span.blocks() == 1 {
                    return Ok(false);
                }
                self.miss(is_skipped, witness.is_none(), &mut misses, reply.endpoint).await?;
                continue;
            };
            if lists.iter().any(|list| looks_capped(list.len())) {
                return Ok(false);
            }
            if misses % TRIES_PER_HEIGHT > 0 {
                self.loader.is_uneven.store(true, Ordering::Relaxed);
            }
            (self.witness, self.bytes) = (Some(witness), self.bytes + reply.bytes);
            for ((_, first, agreeing), mut logs) in open.iter_mut().zip(lists) {
                logs.retain(|log| log.removed != Some(true));
                let is_inside = |log: &Log| (*first..=last).contains(&log.block_number.0);
                ensure!(logs.iter().all(is_inside), "eth_getLogs answered with logs from outside its range");
                if let Some(highest) = logs.iter().map(|log| log.block_number.0).max() {
                    self.loader.is_uneven.fetch_or(*agreeing > 0, Ordering::Relaxed);
                    (*first, *agreeing) = (highest + 1, 0);
                }
                *agreeing += 1;
                if self.logs.is_empty() { self.logs = logs } else { self.logs.append(&mut logs) }
            }
            let needed = match (self.loader.is_uneven.load(Ordering::Relaxed), reply.together) {
                (true, _) => AGREEING_UNEVEN,
                (false, true) => 1,
                (false, false) => AGREEING_APART,
            };
            open.retain(|(_, first, agreeing)| *first <= last && *agreeing < needed);
        }
        Ok(true)
    }

    /// The node is behind, or the chain has no block at the witness's height.
    async fn miss(&mut self, is_skipped: bool, lacks_witness: bool, misses: &mut u32, endpoint: usize) -> Result<()> {
        if !is_skipped {
            self.loader.blocks.client.shun(endpoint);
            sleep(backoff(*misses / TRIES_PER_HEIGHT)).await;
            *misses += 1;
        }
        if is_skipped || (lacks_witness && misses.is_multiple_of(TRIES_PER_HEIGHT)) {
            self.witness_at += 1;
        }
        let is_hopeless =
            *misses > WITNESS_TRIES * TRIES_PER_HEIGHT || self.witness_at > self.span.last + MAX_SKIPPED_HEIGHTS;
        if is_hopeless { Err(lacking(self.span.last)) } else { Ok(()) }
    }

    /// For a single block that `eth_getLogs` will not filter.
    async fn whole_block(mut self) -> Result<Stretch> {
        self.logs.clear();
        self.witness = None;
        for height in self.span.last..=self.span.last + MAX_SKIPPED_HEIGHTS {
            self.witness = self.loader.blocks.client.get(Call::block_at(height, false)).await?;
            if self.witness.is_some() {
                break;
            }
        }
        let through = self.last_header().await?;
        let mut blocks = Vec::new();
        if through.number.0 == self.span.last {
            let (header, body) = self.loader.load(&self.loader.blocks.fetch(through.hash).await?);
            blocks.extend(body.map(|body| (header.mark(), body)));
        }
        Ok(Stretch { blocks, through: through.link().mark(), bytes: 0 })
    }

    /// The last block at or below the end of the range, reached from the witness by parent links.
    async fn last_header(&self) -> Result<Header> {
        let mut header = self.witness.ok_or_else(|| lacking(self.span.last))?;
        while header.number.0 > self.span.last {
            let parent = self.loader.blocks.client.get::<Header>(Call::block_of(header.parent_hash, false)).await?;
            header = parent.filter(|it| it.number < header.number).ok_or_else(|| lacking(header.number.0 - 1))?;
        }
        Ok(header)
    }

    /// With no filter, a block that gave no logs can be checked: its bloom must be empty too.
    async fn fill_gaps(&mut self, through: u64) -> Result<()> {
        let blocks = &self.loader.blocks;
        let seen: HashSet<u64> = self.logs.chunk_by(same_block).map(|logs| logs[0].block_number.0).collect();
        let gaps: Vec<u64> = (self.span.first..=through).filter(|number| !seen.contains(number)).collect();
        let doubtful = blocks.outlines(gaps.into_iter()).await?.into_iter().flatten().filter(|it| it.has_bloom());
        for (header, logs) in blocks.of(doubtful.collect()).await? {
            self.logs.extend(logs.into_iter().map(|log| Log { block_timestamp: header.timestamp, ..log }));
        }
        Ok(())
    }

    async fn finish(mut self) -> Result<Stretch> {
        let through = self.last_header().await?;
        if self.loader.is_unfiltered() {
            self.fill_gaps(through.number.0).await?;
        }
        let mut logs = self.logs;
        logs.retain(|log| self.loader.matches(log));
        if !logs.is_sorted_by_key(|log| log.block_number) {
            logs.sort_by_key(|log| log.block_number);
        }

        let is_timed = |log: &Log| log.block_timestamp != Quantity(0) && log.block_number != through.number;
        let untimed = logs.chunk_by(same_block).map(|logs| &logs[0]).filter(|log| !is_timed(log));
        let calls = untimed.filter(|log| log.block_number != through.number);
        let calls: Vec<Call> = calls.map(|log| Call::block_at(log.block_number.0, false)).collect();
        let mut headers = self.loader.blocks.client.get_all::<Header>(&calls).await?.into_iter();

        let (mut builder, mut blocks) = (Builder::default(), Vec::new());
        for logs in logs.chunk_by(same_block) {
            let Log { block_number: number, block_hash: mut hash, block_timestamp: mut timestamp, .. } = logs[0];
            if !is_timed(&logs[0]) {
                let header = if number == through.number { Some(through) } else { headers.next().flatten() };
                Header { hash, timestamp, .. } = header.ok_or_else(|| lacking(number.0))?;
            }
            if number > through.number || logs.iter().any(|log| log.block_hash != hash) {
                bail!("eth_getLogs answered with logs of another block {} than the chain's", number.0);
            }
            let mark = Mark::of_block(number.0, hash.0.to_vec(), micros(timestamp.0));
            blocks.push((mark, body(&mut builder, logs, timestamp)));
        }
        Ok(Stretch { blocks, through: through.link().mark(), bytes: self.bytes })
    }
}

fn same_block(one: &Log, other: &Log) -> bool {
    one.block_number == other.block_number
}
