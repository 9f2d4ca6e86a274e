//! Moves final blocks from the store into bundles, and indexes them. Each step is safe to repeat.
//!
//! In a shared archive, a node that finds a bundle written takes it as it is, and leaves the next one to the
//! same writer for a while. So one node uploads, and another takes over when it stops, with no election.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use weir_stream::{Mark, Message, Options, Parts, Start, Status, Stream};

use super::bundle::{BUNDLE_BLOCKS, Bundler, base_of};
use super::catalogue::Run;
use super::files::Pending;
use super::index::{self, Unindexed};
use super::link::Link;
use super::reader::Shelf;
use crate::forked;

/// At the head of the chain an index is written before it is full, so that few blocks are left without one.
const MIN_INDEX_BLOCKS: u64 = 1_000;
const QUIET_TIME: Duration = Duration::from_secs(2);
/// How long a bundle is left to the node that wrote the last one.
pub const PATIENCE: Duration = Duration::from_secs(15);
/// How often a node that writes no bundles looks for others' indexes.
const LISTING_INTERVAL: Duration = Duration::from_secs(30);

pub struct Merger {
    stream: Stream,
    shelf: Arc<Shelf>,
    merges: bool,
    patience: Duration,
    unindexed: Unindexed,
    /// The status at which there was last nothing to do.
    settled: Option<Arc<Status>>,
    last_bundle: Instant,
    last_listing: Option<Instant>,
    /// Since when the next bundle has been left to another node, and when to look for it again.
    waiting: Option<(Instant, Instant)>,
}

fn number(message: &Message) -> u64 {
    message.mark.number().unwrap_or(0)
}

impl Merger {
    pub fn new(stream: Stream, shelf: Arc<Shelf>, merges: bool, patience: Duration) -> Self {
        let (unindexed, last_bundle) = (Unindexed::default(), Instant::now());
        Self {
            stream,
            shelf,
            merges,
            patience,
            unindexed,
            settled: None,
            last_bundle,
            last_listing: None,
            waiting: None,
        }
    }

    pub fn name(&self) -> &str {
        self.stream.name()
    }

    pub fn is_removed(&self) -> bool {
        !self.stream.store().stream(self.name()).is_ok_and(|now| now.status().id == self.stream.status().id)
    }

    pub fn last_block(&self) -> Option<u64> {
        let evicted = self.stream.status().first_stored.checked_sub(1)?;
        let catalogue = self.shelf.catalogue.read();
        catalogue.bundles.holding(evicted).map(|run| run.block + BUNDLE_BLOCKS - 1)
    }

    /// Writes at most one bundle. Says whether there may be more to do.
    pub fn step(&mut self) -> Result<bool> {
        let shelf = self.shelf.clone();
        let _alone = shelf.changing.blocking_lock();
        let status = self.stream.status();
        if self.settled.as_ref().is_some_and(|settled| Arc::ptr_eq(settled, &status)) {
            if self.last_bundle.elapsed() > QUIET_TIME && self.unindexed.blocks() >= MIN_INDEX_BLOCKS {
                self.write_index()?;
            }
            return Ok(false);
        }
        // A stream that is pruned would soon drop what was merged.
        if self.merges && status.first == 0 {
            let next = self.archived(&status)?;
            if next > status.first_stored {
                self.stream.evict(status.epoch, next)?;
            }
            if self.index_earlier(&status, next)? || self.merge(&status, next).inspect_err(|_| self.forget_keys())? {
                return Ok(true);
            }
            if next > self.stream.status().first_stored || self.waiting.is_some() {
                return Ok(false);
            }
        }
        let mut txn = self.stream.store().begin();
        self.shelf.catalogue.write().prune(self.stream.store(), status.first, &mut txn)?;
        txn.commit()?;
        forked::expire(&self.stream)?;
        self.settled = Some(status);
        Ok(false)
    }

    /// How many messages the bundles hold, up to the first bundle that a rewind has reached.
    fn archived(&self, status: &Status) -> Result<u64> {
        // A stream that was removed in mid-merge may have left a record that continues nothing.
        let mut end = status.first_stored;
        let continues = |run: &&Run| run.first <= end && std::mem::replace(&mut end, run.end) < run.end;
        let runs: Vec<Run> = self
            .shelf
            .catalogue
            .read()
            .bundles
            .from(status.first_stored)
            .iter()
            .take_while(continues)
            .cloned()
            .collect();
        let stands = |run: &Run| -> Result<bool> {
            let last = self.stream.message(run.end - 1, Parts::View)?.filter(|_| run.end <= status.finality.position);
            Ok(last.is_some_and(|last| last.digest.0 == run.digest[..]))
        };
        if runs.last().map_or(Ok(true), stands)? {
            return Ok(end);
        }
        for run in &runs {
            if !stands(run)? {
                return Ok(run.first);
            }
        }
        Ok(end)
    }

    /// Calls `each` with the messages of `first..end`, and fails if a rewind takes any of them meanwhile.
    fn read(stream: &Stream, status: &Status, run: &Run, mut each: impl FnMut(Message) -> Result<()>) -> Result<()> {
        let start = Start::Position { epoch: status.epoch, position: run.first };
        let options =
            Options { start, stop_sequence: Some(run.end - 1), final_only: true, follow: false, ..Options::default() };
        let (mut subscription, mut next) = (stream.subscribe(options)?, run.first);
        while !subscription.is_done() {
            let batch = subscription.poll()?;
            ensure!(batch.cut.is_none_or(|cut| cut.sequence >= run.end), "the stream was rewound");
            for event in batch.events {
                if let weir_stream::EventKind::Data { message, .. } = event.kind {
                    ensure!(message.sequence == next, "the stream was rewound");
                    next += 1;
                    each(message)?;
                }
            }
        }
        ensure!(next == run.end, "the stream was rewound");
        Ok(())
    }

    /// Writes the bundle of message `next`, or takes another node's, if all of its range is final.
    fn merge(&mut self, status: &Status, next: u64) -> Result<bool> {
        let waiting = self.waiting.take();
        let opening = self.stream.message(next, Parts::View)?.filter(|_| next < status.finality.position);
        // A block with no view has no known parent, which a bundle needs.
        let Some(opening) = opening.filter(|message| !message.view.is_empty()) else { return Ok(false) };
        let base = base_of(number(&opening));
        if status.finality.mark.number() < Some(base + BUNDLE_BLOCKS - 1) {
            return Ok(false);
        }
        if waiting.is_some_and(|(_, due)| Instant::now() < due) {
            self.waiting = waiting;
            return Ok(false);
        }
        if next == 0 {
            self.shelf.settle_in(&self.stream, opening.digest)?;
        }
        let before = next.checked_sub(1).and_then(|last| self.shelf.catalogue.read().bundles.holding(last).cloned());
        // A new branch may have a block at a height that the old one skipped.
        let first = before.as_ref().filter(|before| before.block == base).map_or(next, |before| before.first);
        let run = Run { first, end: self.end_of(next, base + BUNDLE_BLOCKS, status)?, block: base, ..Run::default() };

        if self.shelf.catalogue.read().is_shared() {
            let (folder, last) = (self.shelf.folder(true)?, self.stream.message(run.end - 1, Parts::View)?);
            let since = waiting.map_or_else(Instant::now, |(since, _)| since);
            match Pending::start(async move { Link::find(&folder, base).await }).wait()? {
                Some(Link { run: theirs, .. }) if last.is_some_and(|last| last.digest.0 == theirs.digest[..]) => {
                    return self.record(theirs, false).map(|()| true);
                }
                None if self.defers() && since.elapsed() < self.patience => {
                    self.waiting = Some((since, Instant::now() + since.elapsed()));
                    return Ok(false);
                }
                _ => {}
            }
        }
        self.write(status, before.map_or(base, |before| base.min(before.block + BUNDLE_BLOCKS)), &run)?;
        Ok(true)
    }

    /// Writes the bundle of `run`, after the empty ones from `first_base` on.
    fn write(&mut self, status: &Status, first_base: u64, run: &Run) -> Result<()> {
        let payload_type = &status.schema.payload_type;
        let previous = run.first.checked_sub(1).map(|last| self.stream.message(last, Parts::View));
        let mut link = match previous.transpose()?.flatten() {
            Some(previous) => Link::after(run.first, previous.digest, previous.mark),
            None => Link::after(0, status.first_digest, Mark::default()),
        };
        let mut is_own = false;
        for base in (first_base..=run.block).step_by(BUNDLE_BLOCKS as usize) {
            let mut bundler = Bundler::new(payload_type, base, link.last.number())?;
            if base == run.block {
                Self::read(&self.stream, status, run, |message| {
                    bundler.push(&message)?;
                    self.unindexed.add(payload_type, &message)
                })?;
            }
            let bundle = bundler.finish()?;
            link = link.next(base, &bundle.marks);
            let (folder, link) = (self.shelf.folder(true)?, link.clone());
            // After a rewind, a stream may replace what it wrote before.
            let may_replace = {
                let catalogue = self.shelf.catalogue.read();
                !catalogue.is_shared() || base < catalogue.home.written_below
            };
            let put = async move {
                bundle.put(&folder, may_replace).await?;
                link.put(&folder, may_replace).await
            };
            is_own = Pending::start(put).wait()?;
        }
        let is_shared = self.shelf.catalogue.read().is_shared();
        self.record(link.run, is_own || !is_shared)?;
        self.last_bundle = Instant::now();
        if self.unindexed.is_full() { self.write_index() } else { Ok(()) }
    }

    fn record(&mut self, run: Run, is_own: bool) -> Result<()> {
        self.shelf.defers.store(!is_own, Ordering::Relaxed);
        let mut txn = self.stream.store().begin();
        {
            let mut catalogue = self.shelf.catalogue.write();
            if is_own {
                catalogue.home.written_below = catalogue.home.written_below.max(run.block + BUNDLE_BLOCKS);
            }
            catalogue.indexes.truncate(run.first, &mut txn);
            catalogue.bundles.push(run, &mut txn);
            catalogue.save_home(&mut txn);
        }
        Ok(txn.commit()?)
    }

    fn defers(&self) -> bool {
        self.shelf.defers.load(Ordering::Relaxed)
    }

    /// The first final message from `next` on that is at or above `block`.
    fn end_of(&self, next: u64, block: u64, status: &Status) -> Result<u64> {
        let mut end = status.finality.position.min(next + BUNDLE_BLOCKS);
        while end > next + 1 && self.stream.message(end - 1, Parts::View)?.is_none_or(|last| number(&last) >= block) {
            end -= 1;
        }
        Ok(end)
    }

    fn forget_keys(&mut self) {
        self.unindexed = Unindexed::default();
    }

    /// Where the indexes end that lie below `next`.
    fn indexed(&self, next: u64) -> u64 {
        let indexes = &self.shelf.catalogue.read().indexes;
        indexes.from(next).first().map_or(indexes.end(), |void| void.first)
    }

    /// Gathers the keys of one bundle below `next` that a restart, a rewind or another node left without an index.
    fn index_earlier(&mut self, status: &Status, next: u64) -> Result<bool> {
        let payload_type = &status.schema.payload_type;
        if weir_chain::keyed(payload_type).is_none() {
            return Ok(false);
        }
        let indexed = self.indexed(next);
        if self.defers() {
            self.forget_keys();
            if next - indexed >= MIN_INDEX_BLOCKS && self.last_listing.is_none_or(|at| at.elapsed() > LISTING_INTERVAL)
            {
                self.adopt_indexes(indexed, next)?;
                self.last_listing = Some(Instant::now());
            }
            return Ok(false);
        }
        if self.unindexed.run.first != indexed || self.unindexed.run.end > next {
            self.unindexed = Unindexed::starting_at(indexed);
        }
        let from = self.unindexed.run.end;
        let run = self.shelf.catalogue.read().bundles.holding(from).filter(|_| from < next).cloned();
        let Some(run) = run else { return Ok(false) };
        // Reading blocks back costs far more than looking for their index.
        let may_be_indexed = from == indexed || next - from >= MIN_INDEX_BLOCKS;
        if may_be_indexed && self.shelf.catalogue.read().is_shared() && self.adopt_indexes(indexed, next)? {
            return Ok(true);
        }
        let read =
            Self::read(&self.stream, status, &Run { first: from, ..run }, |it| self.unindexed.add(payload_type, &it));
        read.inspect_err(|_| self.forget_keys())?;
        if self.unindexed.is_full() {
            self.write_index()?;
        }
        Ok(true)
    }

    /// Takes the indexes that others have written of the messages `first..end`. Says whether there was any.
    fn adopt_indexes(&mut self, first: u64, end: u64) -> Result<bool> {
        let base = self.shelf.catalogue.read().bundles.holding(first).map_or(0, |run| run.block);
        let folder = self.shelf.folder(true)?;
        let names = Pending::start(async move { folder.list(index::FOLDER, &format!("{base:010}")).await }).wait()?;
        let (mut txn, mut next) = (self.stream.store().begin(), first);
        {
            let mut catalogue = self.shelf.catalogue.write();
            // An index starts with a bundle.
            let placed = |run: Run| {
                let bundles = &catalogue.bundles.all;
                let bundle = bundles.binary_search_by_key(&base_of(run.block), |bundle| bundle.block).ok()?;
                Some(Run { first: bundles[bundle].first, end: bundles[bundle].first + run.end, ..run })
            };
            let mut found: Vec<Run> =
                names.iter().filter_map(|name| index::parse_name(name)).filter_map(placed).collect();
            found.sort_by_key(|run| (run.first, Reverse(run.end)));
            for run in found.into_iter().filter(|run| run.end <= end) {
                if run.first >= next {
                    next = run.end;
                    catalogue.indexes.push(run, &mut txn);
                }
            }
        }
        txn.commit()?;
        Ok(next > first)
    }

    fn write_index(&mut self) -> Result<()> {
        let mut txn = self.stream.store().begin();
        if let Some(run) = self.unindexed.write(&self.shelf.folder(true)?)? {
            self.shelf.catalogue.write().indexes.push(run, &mut txn);
        }
        Ok(txn.commit()?)
    }
}
