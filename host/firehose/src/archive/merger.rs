//! Moves final blocks from the store into bundles, and indexes them. Each step is safe to repeat.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use object_store::PutMode;
use weir_chain::keys::Key;
use weir_stream::{Message, Options, Parts, Start, Status, Stream};

use super::catalogue::{Catalogue, Run};
use super::files::{File, Pending, bundle_name, side_name};
use super::frames::Packer;
use super::index;
use super::reader::Shelf;
use super::side::{self, Row, Table};
use crate::block::hash_of;
use crate::{Block, dbin, forked};

const BUNDLE_BLOCKS: u64 = 100;
const RECORD_FRAME_BYTES: usize = 512 << 10;
const VIEW_FRAME_BYTES: usize = 128 << 10;

/// An index is written at this many blocks or keys, which bounds its memory.
const MAX_INDEX_BLOCKS: u64 = 10_000;
const MAX_INDEX_KEYS: usize = 2_000_000;
/// At the head of the chain it is written sooner, so that few blocks are left without one.
const MIN_INDEX_BLOCKS: u64 = 1_000;
const QUIET_TIME: Duration = Duration::from_secs(2);

/// The keys of bundled messages that are not in an index yet.
#[derive(Default)]
struct Unindexed {
    run: Run,
    pairs: Vec<(Key, u32)>,
}

pub struct Merger {
    stream: Stream,
    shelf: Arc<Shelf>,
    merges: bool,
    unindexed: Unindexed,
    /// The status at which there was last nothing to do.
    settled: Option<Arc<Status>>,
    last_bundle: Instant,
}

fn number(message: &Message) -> u64 {
    message.mark.number().unwrap_or(0)
}

impl Merger {
    pub fn new(stream: Stream, shelf: Arc<Shelf>, merges: bool) -> Self {
        Self { stream, shelf, merges, unindexed: Unindexed::default(), settled: None, last_bundle: Instant::now() }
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
        let status = self.stream.status();
        if self.settled.as_ref().is_some_and(|settled| Arc::ptr_eq(settled, &status)) {
            if self.last_bundle.elapsed() > QUIET_TIME {
                self.write_index(MIN_INDEX_BLOCKS)?;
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
            if next > self.stream.status().first_stored {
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

    /// Writes the bundle of message `next`, if all of its range is final.
    fn merge(&mut self, status: &Status, next: u64) -> Result<bool> {
        let opening = self.stream.message(next, Parts::View)?.filter(|_| next < status.finality.position);
        // A block with no view has no known parent, which a bundle needs.
        let Some(opening) = opening.filter(|message| !message.view.is_empty()) else { return Ok(false) };
        let base = number(&opening) / BUNDLE_BLOCKS * BUNDLE_BLOCKS;
        if status.finality.mark.number() < Some(base + BUNDLE_BLOCKS - 1) {
            return Ok(false);
        }
        if next == 0 {
            self.settle_in(&opening)?;
        }
        let before = next.checked_sub(1).and_then(|last| self.shelf.catalogue.read().bundles.holding(last).cloned());
        // A new branch may have a block at a height that the old one skipped.
        let first = before.as_ref().filter(|before| before.block == base).map_or(next, |before| before.first);
        let end = self.end_of(next, base + BUNDLE_BLOCKS, status)?;
        let payload_type = &status.schema.payload_type;
        for empty in (before.map_or(base, |before| before.block + BUNDLE_BLOCKS)..base).step_by(BUNDLE_BLOCKS as usize)
        {
            self.put_bundle(empty, &zstd::bulk::compress(&dbin::header(payload_type), 0)?.into(), &[])?;
        }

        let mut run = Run { first, end, block: base, digest: Bytes::new() };
        let (mut records, mut views) = (Packer::new(RECORD_FRAME_BYTES)?, Packer::new(VIEW_FRAME_BYTES)?);
        records.push(|out| out.extend(dbin::header(payload_type)))?;
        let mut previous =
            first.checked_sub(1).map(|last| self.stream.message(last, Parts::View)).transpose()?.flatten();
        let mut rows = Vec::new();
        Self::read(&self.stream, status, &run, |message| {
            let mut block = Block::of_message(payload_type, &message)?;
            block.place.parent_num = previous.as_ref().map_or(block.place.parent_num, number);
            // What was final when the block was new is not stored. This is true, and the same on every node.
            block.place.lib_num = previous.as_ref().map_or(block.place.num, number);
            records.push(|out| dbin::put_record(out, &block))?;
            views.push(|out| out.extend_from_slice(&message.view))?;
            self.unindexed.add(payload_type, &message)?;
            let hash = message.mark.block.as_ref().map(|block| block.hash.to_vec()).unwrap_or_default();
            let mark = weir_stream::Mark::of_block(number(&message), hash, message.mark.time);
            rows.push(Row { mark, digest: message.digest.to_bytes() });
            previous = Some(message);
            Ok(())
        })?;
        run.digest = rows.last().context("a bundle has no block")?.digest.clone();
        let ((bundle, records), (frames, views)) = (records.finish()?, views.finish()?);
        let table = Table { first_sequence: first, rows, views, records };
        self.put_bundle(base, &bundle, &table.rows)?;
        self.put_side(base, &table, &frames)?;

        let mut txn = self.stream.store().begin();
        {
            let mut catalogue = self.shelf.catalogue.write();
            catalogue.indexes.truncate(first, &mut txn);
            catalogue.bundles.push(run, &mut txn);
            catalogue.home.written_below = catalogue.home.written_below.max(base + BUNDLE_BLOCKS);
            catalogue.save_home(&mut txn);
        }
        txn.commit()?;
        self.last_bundle = Instant::now();
        self.write_index(MAX_INDEX_BLOCKS)?;
        Ok(true)
    }

    /// The first final message from `next` on that is at or above `block`.
    fn end_of(&self, next: u64, block: u64, status: &Status) -> Result<u64> {
        let mut end = status.finality.position.min(next + BUNDLE_BLOCKS);
        while end > next + 1 && self.stream.message(end - 1, Parts::View)?.is_none_or(|last| number(&last) >= block) {
            end -= 1;
        }
        Ok(end)
    }

    /// Names the stream's folder after its first message.
    fn settle_in(&self, opening: &Message) -> Result<()> {
        let (store, name) = (self.stream.store(), self.name());
        let folder = format!("{name}-{}", const_hex::encode(&opening.digest.0[..6]));
        let home = self.shelf.catalogue.read().home.clone();
        if home.folder != folder {
            Catalogue::erase(store, name)?;
            let mut catalogue = Catalogue::load(store, name)?;
            (catalogue.home.place, catalogue.home.folder) = (home.place, folder);
            self.shelf.replace_catalogue(catalogue);
        }
        Ok(())
    }

    fn put_bundle(&self, base: u64, content: &Bytes, rows: &[Row]) -> Result<()> {
        self.put(base, &bundle_name(base), content, |file| {
            let (name, theirs) = (file.name.clone(), Pending::start(async move { file.whole().await }).wait()?);
            let same_blocks = || {
                let hashes = dbin::Reader::new(&name, &theirs)?.map(|block| Ok(hash_of(&block?.place.id)));
                let ours = rows.iter().filter_map(|row| row.mark.block.as_ref()).map(|block| &block.hash);
                anyhow::Ok(hashes.collect::<Result<Vec<_>>>()?.iter().eq(ours))
            };
            Ok(theirs == content || same_blocks().unwrap_or(false))
        })
    }

    fn put_side(&self, base: u64, table: &Table, frames: &[u8]) -> Result<()> {
        self.put(base, &side_name(base), &side::encode(table, frames), |file| {
            // The blocks are about to leave the store, so all of the file must be sound.
            let check = async move {
                let content = file.whole().await?;
                let Ok(side::Side { table, views_offset }) = side::read(&file).await else { return Ok(None) };
                let frames = content.get(views_offset as usize..).unwrap_or_default();
                Ok(table.views.unpack(frames, 0..table.rows.len()).ok().map(|_| table.rows))
            };
            Ok(Pending::start(check).wait()?.is_some_and(|rows| rows == table.rows))
        })
    }

    /// Puts a file if it is absent. One that is there must agree, unless this stream wrote it before a rewind.
    fn put(&self, base: u64, name: &str, content: &Bytes, agrees: impl FnOnce(File) -> Result<bool>) -> Result<()> {
        let file = self.shelf.folder(true)?.file(name);
        if file.put(content, PutMode::Create)? || agrees(file.clone())? {
            return Ok(());
        }
        let home = self.shelf.catalogue.read().home.clone();
        ensure!(
            home.place.is_empty() || base < home.written_below,
            "{} is damaged, or holds other blocks than this stream\n\
             help: find out which is right, then remove that file or `weir source rewind` to before block {base}",
            file.name
        );
        file.put(content, PutMode::Overwrite).map(drop)
    }

    fn forget_keys(&mut self) {
        self.unindexed = Unindexed::default();
    }

    /// Gathers the keys of one bundle below `next` that a restart or a rewind left without an index.
    fn index_earlier(&mut self, status: &Status, next: u64) -> Result<bool> {
        let payload_type = &status.schema.payload_type;
        if weir_chain::keyed(payload_type).is_none() {
            return Ok(false);
        }
        let indexed = {
            let indexes = &self.shelf.catalogue.read().indexes;
            indexes.from(next).first().map_or(indexes.end(), |void| void.first)
        };
        if self.unindexed.run.first != indexed || self.unindexed.run.end > next {
            self.unindexed =
                Unindexed { run: Run { first: indexed, end: indexed, ..Run::default() }, pairs: Vec::new() };
        }
        let from = self.unindexed.run.end;
        let run = self.shelf.catalogue.read().bundles.holding(from).filter(|_| from < next).cloned();
        let Some(run) = run else { return Ok(false) };
        let read =
            Self::read(&self.stream, status, &Run { first: from, ..run }, |it| self.unindexed.add(payload_type, &it));
        read.inspect_err(|_| self.forget_keys())?;
        self.write_index(MAX_INDEX_BLOCKS)?;
        Ok(true)
    }

    /// Writes an index if at least `blocks` wait for one.
    fn write_index(&mut self, blocks: u64) -> Result<()> {
        let Unindexed { run, pairs } = &mut self.unindexed;
        if run.end - run.first < blocks && pairs.len() < MAX_INDEX_KEYS {
            return Ok(());
        }
        // Its name has its digest, so a file that is there has the same content.
        self.shelf.folder(true)?.file(&index::name(run)).put(&index::encode(pairs)?, PutMode::Create)?;
        let mut txn = self.stream.store().begin();
        self.shelf.catalogue.write().indexes.push(run.clone(), &mut txn);
        (run.first, *pairs) = (run.end, Vec::new());
        Ok(txn.commit()?)
    }
}

impl Unindexed {
    /// Takes the message if it is the next one.
    fn add(&mut self, payload_type: &str, message: &Message) -> Result<()> {
        let Self { run, pairs } = self;
        let Some(chain) = weir_chain::keyed(payload_type).filter(|_| message.sequence == run.end) else {
            return Ok(());
        };
        let mut keys = Vec::new();
        chain.keys(message, &mut keys)?;
        keys.sort_unstable();
        keys.dedup();
        pairs.extend(keys.into_iter().map(|key| (key, (run.end - run.first) as u32)));
        if run.first == run.end {
            run.block = number(message);
        }
        (run.end, run.digest) = (run.end + 1, message.digest.to_bytes());
        Ok(())
    }
}
