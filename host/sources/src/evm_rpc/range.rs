//! Fetches the logs of one range of final blocks, with evidence that none is missing.
//!
//! A node that is behind answers for the blocks it has and says nothing of the rest, so a reply is complete only
//! through its last log. A *witness*, the range's last header, proves the rest if the same node answered the whole
//! batch. A gateway may send each call its own way, so the rest is also asked for until enough replies add nothing.

use std::collections::HashSet;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, bail, ensure};
use tokio::time::sleep;
use weir_abi::evm::Builder;
use weir_chain::follow::Body;
use weir_stream::Mark;

use super::doubt::AGREEING_IN_TRUST;
use super::endpoint::{Answer, Call};
use super::health::backoff;
use super::hex::{Either, Quantity};
use super::json::{Header, Log, micros};
use super::logs::{LogsLoader, body, looks_capped};
use super::refusal::Cause;
use super::walker::{MAX_SKIPPED_HEIGHTS, lacking};

/// How often a missing witness is waited for, and how often before the next height is tried.
const WITNESS_TRIES: u32 = 6;
const TRIES_PER_HEIGHT: u32 = 2;
const QUERIES_PER_REQUEST: usize = 8;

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
    /// More than a tenth of it rests on no node having been seen to lag.
    pub is_trusted: bool,
}

/// What is left to prove of one query.
struct Tail<'a> {
    query: &'a str,
    /// The first block after its last log.
    first: u64,
    /// How many replies have had no log from there on.
    agreeing: u32,
}

enum Listed {
    Logs(Vec<Log>),
    /// The node says that it lacks the blocks.
    Behind,
    TooMuch,
}

struct Fetch<'a> {
    loader: &'a LogsLoader,
    span: Span,
    /// The height to ask for as witness. It is past the range if its last height was skipped.
    witness_at: u64,
    witness: Option<Header>,
    logs: Vec<Log>,
    bytes: usize,
    is_trusted: bool,
}

pub fn logs_call(first: u64, last: u64, query: &str) -> Call {
    Call::new("eth_getLogs", format_args!(r#"{{"fromBlock":"{first:#x}","toBlock":"{last:#x}"{query}}}"#))
}

/// `None` if the endpoint wants a smaller range.
pub async fn fetch(loader: &LogsLoader, span: Span) -> Result<Option<Stretch>> {
    let mut fetch =
        Fetch { loader, span, witness_at: span.last, witness: None, logs: Vec::new(), bytes: 0, is_trusted: false };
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
        let Some(lists) = self.witnessed(queries).await? else { return Ok(false) };
        let mut tails = Vec::new();
        for (query, logs) in queries.iter().zip(lists) {
            let mut tail = Tail { query, first: self.span.first, agreeing: 0 };
            self.take(&mut tail, vec![logs])?;
            tails.push(tail);
        }
        self.confirm(tails).await
    }

    /// Each query's logs, from a request that had the witness too. `None` if the endpoint wants a smaller range.
    async fn witnessed(&mut self, queries: &[String]) -> Result<Option<Vec<Vec<Log>>>> {
        let (client, Span { first, last }) = (&self.loader.blocks.client, self.span);
        let mut misses = 0;
        loop {
            let calls = queries.iter().map(|query| logs_call(first, last, query));
            let calls: Vec<Call> = [Call::block_at(self.witness_at, false)].into_iter().chain(calls).collect();
            let reply = client.batch::<Either<Header, Vec<Log>>>(&calls, self.span.blocks() > 1).await?;
            let mut answers = reply.answers.into_iter();
            let witness = answers.next().context("an answer is missing")?;
            let is_skipped = witness.as_ref().is_err_and(|it| it.cause == Cause::SkippedHeight);
            let witness = witness.ok().flatten().and_then(Either::object).filter(|it| it.number.0 == self.witness_at);
            let mut lists = Vec::new();
            for answer in answers {
                match self.listed(answer.map(|list| list.and_then(Either::list))) {
                    Listed::Logs(logs) => lists.push(logs),
                    Listed::Behind => {}
                    Listed::TooMuch => return Ok(None),
                }
            }
            if witness.is_some() && lists.len() == queries.len() {
                if misses % TRIES_PER_HEIGHT > 0 {
                    self.loader.doubt.raise();
                }
                (self.witness, self.bytes) = (witness, self.bytes + reply.bytes);
                return Ok(Some(lists));
            } else if witness.is_some() && self.span.blocks() == 1 {
                return Ok(None);
            }
            self.miss(is_skipped, witness.is_none(), &mut misses, reply.endpoint).await?;
        }
    }

    /// Asks for the tails again until enough replies add nothing. Says whether the endpoint took them.
    async fn confirm(&mut self, mut tails: Vec<Tail<'_>>) -> Result<bool> {
        let (client, last) = (&self.loader.blocks.client, self.span.last);
        let mut misses = 0;
        loop {
            let needed = self.loader.doubt.agreeing();
            tails.retain(|tail| tail.first <= last);
            let is_long = |tail: &Tail<'_>| last + 1 - tail.first > self.span.blocks() / 10;
            self.is_trusted |= needed == AGREEING_IN_TRUST && tails.iter().any(is_long);
            tails.retain(|tail| tail.agreeing < needed);
            if tails.is_empty() {
                return Ok(true);
            }
            // Few at first, since each brings all the logs that an earlier reply left out.
            let copies = |tail: &Tail<'_>| tail.agreeing.min(needed - tail.agreeing) as usize;
            let calls = tails.iter().flat_map(|tail| vec![logs_call(tail.first, last, tail.query); copies(tail)]);
            let reply = client.batch::<Vec<Log>>(&calls.collect::<Vec<_>>(), self.span.blocks() > 1).await?;
            let (mut answers, mut is_answered) = (reply.answers.into_iter(), false);
            for tail in &mut tails {
                let mut lists = Vec::new();
                for answer in answers.by_ref().take(copies(tail)) {
                    match self.listed(answer) {
                        Listed::Logs(logs) => lists.push(logs),
                        Listed::Behind => {}
                        Listed::TooMuch => return Ok(false),
                    }
                }
                is_answered |= !lists.is_empty();
                self.take(tail, lists)?;
            }
            if !is_answered {
                self.miss(false, false, &mut misses, reply.endpoint).await?;
            }
        }
    }

    fn listed(&self, answer: Answer<Vec<Log>>) -> Listed {
        match answer {
            Ok(Some(logs)) if looks_capped(logs.len()) => Listed::TooMuch,
            Ok(logs) => logs.map_or(Listed::Behind, Listed::Logs),
            Err(it) if matches!(it.cause, Cause::NoBlock | Cause::SkippedHeight) => Listed::Behind,
            Err(refusal) => {
                if self.span.blocks() == 1 && !self.loader.has_warned.swap(true, Ordering::Relaxed) {
                    let block = self.span.last;
                    tracing::warn!(
                        "eth_getLogs is refused for block {block} alone, so such blocks are fetched whole: {refusal}"
                    );
                }
                Listed::TooMuch
            }
        }
    }

    /// Keeps the longest of these answers for a tail, and counts those that agree with it.
    fn take(&mut self, tail: &mut Tail<'_>, mut lists: Vec<Vec<Log>>) -> Result<()> {
        lists.iter_mut().for_each(|logs| logs.retain(|log| log.removed != Some(true)));
        lists.sort_by_key(Vec::len);
        let Some(mut logs) = lists.pop() else { return Ok(()) };
        let is_inside = |log: &Log| (tail.first..=self.span.last).contains(&log.block_number.0);
        ensure!(logs.iter().all(is_inside), "eth_getLogs answered with logs from outside its range");
        if let Some(highest) = logs.iter().map(|log| log.block_number.0).max() {
            if tail.agreeing > 0 {
                self.loader.doubt.raise();
            }
            (tail.first, tail.agreeing) = (highest + 1, 0);
        }
        tail.agreeing += 1 + lists.iter().filter(|other| other.len() == logs.len()).count() as u32;
        if self.logs.is_empty() {
            self.logs = logs
        } else {
            self.logs.append(&mut logs)
        }
        Ok(())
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
        Ok(Stretch { blocks, through: through.link().mark(), bytes: 0, is_trusted: false })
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
        if self.witness_at > self.span.last && through.number.0 == self.span.last {
            // What was taken for a skipped height was a node that is behind.
            self.loader.doubt.raise();
        }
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
        Ok(Stretch { blocks, through: through.link().mark(), bytes: self.bytes, is_trusted: self.is_trusted })
    }
}

fn same_block(one: &Log, other: &Log) -> bool {
    one.block_number == other.block_number
}
