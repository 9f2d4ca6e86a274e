//! `logs` detail in final history: ranges that grow and shrink by themselves, fetched ahead and stored in order.

use std::collections::VecDeque;

use anyhow::Result;
use tokio_util::task::AbortOnDropHandle;

use super::doubt::{self, AGREEING_IN_TRUST};
use super::head::Head;
use super::logs::LogsLoader;
use super::range::{self, Span, Stretch};
use super::walker::Walker;

/// Ranges end at least this far below the head, since the nodes behind one URL are rarely level.
const HEAD_MARGIN: u64 = 64;
/// A reply of this size keeps both memory and the number of calls low.
const TARGET_BYTES: u64 = 2 << 20;
/// Replies under way add up to about this much.
const AHEAD_BYTES: u64 = 4 * TARGET_BYTES;
/// A range that rests on trust is stored only after this many more, or this many bytes of them.
const HELD_RANGES: usize = 32;
const HELD_BYTES: usize = 32 << 20;
const FIRST_BLOCKS: u64 = 16;
const MOST_GROWTH: u64 = 8;
const MOST_BLOCKS: u64 = 1 << 24;
/// With no filter, each block without logs costs a header, so ranges stay short.
const MOST_UNFILTERED_BLOCKS: u64 = 1000;
/// A refusal is forgotten after this many successes, at first. A cap on results stops applying where logs thin out.
const FIRST_PATIENCE: u32 = 8;
const MOST_PATIENCE: u32 = 64;

/// Finds how many blocks to ask for. It ignores what refusals suggest, which is sometimes the very range refused.
pub struct Sizer {
    /// What the density of logs calls for.
    wanted: u64,
    most: u64,
    /// The widest range that has worked, below the narrowest that was refused.
    accepted: u64,
    refused: Option<u64>,
    successes: u32,
    patience: u32,
    last_bytes: u64,
}

impl Sizer {
    pub fn new(is_unfiltered: bool) -> Self {
        Self {
            wanted: FIRST_BLOCKS,
            most: if is_unfiltered { MOST_UNFILTERED_BLOCKS } else { MOST_BLOCKS },
            accepted: 0,
            refused: None,
            successes: 0,
            patience: FIRST_PATIENCE,
            last_bytes: AHEAD_BYTES,
        }
    }

    fn blocks(&self) -> u64 {
        let allowed = match self.refused {
            None => self.most,
            Some(refused) => {
                // Providers' caps are round numbers, so only those are tried, halving the gap each time.
                let round = (0..8).flat_map(|power| [1, 2, 3, 5].map(|digit| digit * 10u64.pow(power)));
                let untried = round.filter(|blocks| (self.accepted + 1..refused).contains(blocks));
                untried.min_by_key(|blocks| blocks.abs_diff(self.accepted.midpoint(refused))).unwrap_or(self.accepted)
            }
        };
        self.wanted.min(allowed).max(1)
    }

    /// How many ranges to have under way: one, while their size is being tried out.
    fn ahead(&self, concurrency: usize) -> usize {
        let is_growing = self.blocks() > self.accepted * if self.refused.is_none() { 2 } else { 1 };
        if is_growing { 1 } else { ((AHEAD_BYTES / self.last_bytes.max(1)) as usize).max(2).min(concurrency) }
    }

    fn succeed(&mut self, blocks: u64, bytes: u64) {
        self.accepted = self.accepted.max(blocks);
        self.last_bytes = bytes;
        let fitting = blocks * TARGET_BYTES / bytes.max(1);
        self.wanted = fitting.min(self.accepted * MOST_GROWTH).clamp(1, self.most);
        self.successes += 1;
        if self.refused.is_some_and(|refused| blocks >= refused) {
            (self.refused, self.patience) = (None, FIRST_PATIENCE);
        } else if self.refused.is_some() && self.successes >= self.patience {
            self.refused = self.refused.map(|refused| refused.saturating_mul(4)).filter(|&it| it <= self.wanted);
            (self.successes, self.patience) = (0, (self.patience * 2).min(MOST_PATIENCE));
        }
    }

    fn refuse(&mut self, blocks: u64) {
        if blocks <= self.accepted {
            (self.accepted, self.patience) = (0, FIRST_PATIENCE);
        }
        self.refused = Some(self.refused.map_or(blocks, |refused| refused.min(blocks)));
        self.successes = 0;
    }
}

struct Task {
    span: Span,
    /// `None` until it is started. Its result is `None` if the endpoint wants a smaller range.
    fetch: Option<AbortOnDropHandle<Result<Option<Stretch>>>>,
}

/// Ranges that are not stored yet. A node that lags, and has misled one, all but always shows itself in those that follow.
#[derive(Default)]
struct Held(VecDeque<(Span, Stretch)>);

impl Held {
    /// Stores all but the last `most` or so. Returns those that have to be fetched again.
    async fn release(&mut self, walker: &Walker<LogsLoader>, most: usize) -> Result<Option<Span>> {
        while let Some(((oldest, stretch), (newest, _))) = self.0.front().zip(self.0.back()) {
            if stretch.is_trusted && walker.loader.doubt.agreeing() > AGREEING_IN_TRUST {
                let again = Span { first: oldest.first, last: newest.last };
                self.0.clear();
                return Ok(Some(again));
            }
            let bytes = || self.0.iter().map(|(_, stretch)| stretch.bytes).sum::<usize>();
            let is_due = !stretch.is_trusted || self.0.len() > most || bytes() > HELD_BYTES;
            let Some((_, Stretch { blocks, through, .. })) = self.0.pop_front_if(|_| is_due) else { break };
            walker.follower.push_final(blocks, &through).await?;
            walker.checked().await?;
        }
        Ok(None)
    }

    /// No range follows, so the nodes are asked for their heights instead.
    async fn release_all(&mut self, walker: &Walker<LogsLoader>) -> Result<Option<Span>> {
        if let Some((_, stretch)) = self.0.back() {
            doubt::check_heights(&walker.loader, stretch.through.number().unwrap_or_default()).await?;
        }
        self.release(walker, 0).await
    }
}

/// Brings the stream as far as ranges can be trusted.
pub async fn catch_up(walker: &Walker<LogsLoader>, head: Head) -> Result<()> {
    let Walker { follower, loader, .. } = walker;
    let deep = head.final_number.min(head.header.number.0.checked_sub(HEAD_MARGIN));
    let Some(last) = deep.map(|deep| deep.min(follower.to().unwrap_or(deep))) else { return Ok(()) };
    if last < follower.next_block() {
        return Ok(());
    }
    if let Some(tip) = follower.tip() {
        walker.adopt(walker.header_from(tip.number).await?.hash).await?;
    }
    walker.checked().await?;

    // With no filter, each block that gives no logs is checked by itself.
    if !loader.is_unfiltered() {
        doubt::check_index(loader, last).await?;
    }
    let first = follower.next_block();
    let mut tasks: VecDeque<Task> =
        (first <= last).then_some(Task { span: Span { first, last }, fetch: None }).into_iter().collect();
    let mut held = Held::default();
    loop {
        let ahead = loader.sizer.lock().ahead(walker.client.limits.concurrency);
        for index in 0..ahead {
            let Some(task) = tasks.get_mut(index).filter(|task| task.fetch.is_none()) else { continue };
            let Span { first, last } = task.span;
            task.span.last = last.min(first + loader.sizer.lock().blocks() - 1);
            let (span, loader) = (task.span, loader.clone());
            task.fetch = Some(AbortOnDropHandle::new(tokio::spawn(async move { range::fetch(&loader, span).await })));
            if span.last < last {
                tasks.insert(index + 1, Task { span: Span { first: span.last + 1, last }, fetch: None });
            }
        }
        let Some(Task { mut span, fetch: Some(fetch) }) = tasks.pop_front() else {
            let Some(span) = held.release_all(walker).await? else { return Ok(()) };
            tasks.push_front(Task { span, fetch: None });
            continue;
        };
        match fetch.await? {
            Err(error) => return held.release_all(walker).await.and(Err(error)),
            Ok(Some(stretch)) => {
                loader.sizer.lock().succeed(span.blocks(), stretch.bytes as u64);
                held.0.push_back((span, stretch));
                if let Some(span) = held.release(walker, HELD_RANGES).await? {
                    tasks.push_front(Task { span, fetch: None });
                }
                loader.doubt.count_range();
            }
            Ok(None) => {
                loader.sizer.lock().refuse(span.blocks());
                if let Some(rest) = tasks.pop_front_if(|task| task.fetch.is_none()) {
                    span.last = rest.span.last;
                }
                tasks.push_front(Task { span, fetch: None });
            }
        }
    }
}
