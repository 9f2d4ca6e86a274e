//! Reads a stream's messages back from the archive.
//!
//! A look-up fetches one frame. A reader that goes on from where it was gets larger loads, fetched
//! and decompressed ahead of it. A reader with a filter jumps to what the indexes say may match.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use roaring::RoaringBitmap;
use tokio::sync::watch;
use weir_chain::keys::Query;
use weir_stream::{Archive, Digest, Filter, Message, Parts, Status, Stream};

use super::catalogue::{Catalogue, Run, default_place};
use super::files::{File, Folder, Pending, bundle_name, side_name};
use super::index;
use super::side::{self, Side};
use crate::block::hash_of;
use crate::dbin;

const LOAD_BYTES: u64 = 2 << 20;
const LOADS_AHEAD: usize = 3;
/// Each cache holds this many entries, whatever the number of readers.
const CACHE_ENTRIES: usize = 24;
/// More readers than this would push each other's loads out of the cache.
const READERS_AHEAD: usize = CACHE_ENTRIES / LOADS_AHEAD;
/// A jump shorter than this is not worth losing the loads that are under way.
const SHORTEST_JUMP: u64 = 8;
/// A search returns after this long, so that its reader can report progress.
const SEARCH_TIME: Duration = Duration::from_millis(200);

/// The newest few entries.
struct Recent<K, V, const ENTRIES: usize = CACHE_ENTRIES>(Mutex<VecDeque<(K, V)>>);

impl<K, V, const ENTRIES: usize> Default for Recent<K, V, ENTRIES> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: PartialEq, V, const ENTRIES: usize> Recent<K, V, ENTRIES> {
    fn take(&self, key: &K) -> Option<V> {
        let mut entries = self.0.lock();
        let index = entries.iter().position(|entry| entry.0 == *key)?;
        entries.remove(index).map(|entry| entry.1)
    }

    fn put(&self, key: K, value: V) {
        let mut entries = self.0.lock();
        entries.push_front((key, value));
        entries.truncate(ENTRIES);
    }

    fn get_or(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<V>
    where
        V: Clone,
    {
        let value = self.take(&key).map_or_else(make, Ok)?;
        self.put(key, value.clone());
        Ok(value)
    }
}

/// Some messages of one bundle.
#[derive(Clone)]
struct Load {
    run: Run,
    side: Arc<Side>,
    rows: Range<usize>,
    parts: Parts,
}

/// One stream's archive.
pub struct Shelf {
    pub catalogue: RwLock<Catalogue>,
    default_place: String,
    folder: Mutex<Option<Folder>>,
    status: watch::Receiver<Arc<Status>>,
    // Entries are keyed by a run's digest, so none outlives a rewind.
    sides: Recent<Bytes, Arc<Side>>,
    searches: Recent<(Bytes, Query), Arc<RoaringBitmap>>,
    ahead: Recent<(Bytes, usize, Parts), Pending<Vec<Message>>>,
    /// Where reads have ended.
    ends: Recent<(u64, Parts), (), READERS_AHEAD>,
}

impl Shelf {
    pub fn open(stream: &Stream, place: Option<&str>) -> Result<Self> {
        let store = stream.store();
        let mut catalogue = Catalogue::load(store, stream.name())?;
        let moved = place.filter(|place| *place != catalogue.home.place);
        let before = moved.map(|place| std::mem::replace(&mut catalogue.home.place, place.into()));
        let shelf = Self {
            catalogue: RwLock::new(catalogue),
            default_place: default_place(store).display().to_string(),
            folder: Mutex::default(),
            status: stream.watch(),
            sides: Recent::default(),
            searches: Recent::default(),
            ahead: Recent::default(),
            ends: Recent::default(),
        };
        let last = shelf.catalogue.read().bundles.all.last().cloned();
        if let (Some(before), Some(last)) = (before, last) {
            let before = weir_chain::objects::describe(if before.is_empty() { &shelf.default_place } else { &before });
            shelf.side(&last).map_err(|error| {
                let cause = error.to_string();
                let cause = cause.lines().next().unwrap_or_default();
                anyhow::anyhow!("its blocks are in {before}, and {cause}\nhelp: copy them over, or leave out --archive")
            })?;
            let mut txn = store.begin();
            shelf.catalogue.read().save_home(&mut txn);
            txn.commit()?;
        }
        Ok(shelf)
    }

    /// It is opened, and for a writer created, on first use.
    pub fn folder(&self, create: bool) -> Result<Folder> {
        let mut folder = self.folder.lock();
        if let Some(folder) = &*folder {
            return Ok(folder.clone());
        }
        let home = self.catalogue.read().home.clone();
        let place = if home.place.is_empty() { &self.default_place } else { &home.place };
        Ok(folder.insert(Folder::open(place, &home.folder, create)?).clone())
    }

    /// Starts afresh, for a stream that has nothing in the archive.
    pub fn replace_catalogue(&self, catalogue: Catalogue) {
        *self.catalogue.write() = catalogue;
        *self.folder.lock() = None;
    }

    /// What lies past this in the files is void, or has not left the store.
    fn limit(&self) -> u64 {
        self.status.borrow().first_stored
    }

    fn side(&self, run: &Run) -> Result<Arc<Side>> {
        self.sides.get_or(run.digest.clone(), || {
            let file = self.folder(false)?.file(&side_name(run.block));
            let name = file.name.clone();
            let side = Pending::start(async move { side::read(&file).await }).wait()?;
            let table = &side.table;
            // After a rewind into this bundle, the file may already be that of the new branch.
            let is_ours = run.end > self.limit() || table.rows.last().is_some_and(|row| row.digest == run.digest);
            ensure!(
                is_ours && table.first_sequence == run.first,
                "{name} holds other blocks than this stream put there\nhelp: `weir source rewind` to before block {}",
                run.block
            );
            Ok(Arc::new(side))
        })
    }

    fn plan(&self, from: u64, parts: Parts, budget: u64) -> Result<Load> {
        let run = self.catalogue.read().bundles.holding(from).cloned();
        let run = run.with_context(|| format!("the store has no record of a bundle with message {from}"))?;
        let (side, row) = (self.side(&run)?, (from - run.first) as usize);
        ensure!(row < side.table.rows.len(), "bundle {} has no message {from}", run.block);
        let end = match parts {
            Parts::View => side.table.views.extent(row, budget).items.end,
            Parts::All => side.table.records.extent(row + 1, budget).items.end - 1,
        };
        Ok(Load { run, side, rows: row..end, parts })
    }

    fn start(&self, load: &Load) -> Result<Pending<Vec<Message>>> {
        let started = self.ahead.take(&load.key());
        started.map_or_else(|| Ok(Pending::start(load.clone().fetch(self.folder(false)?))), Ok)
    }

    fn read_ahead(&self, mut load: Load, limit: u64) -> Result<()> {
        for _ in 0..LOADS_AHEAD {
            if load.end() >= limit {
                break;
            }
            load = self.plan(load.end(), load.parts, LOAD_BYTES)?;
            self.ahead.put(load.key(), self.start(&load)?);
        }
        Ok(())
    }

    /// The first message from `from` on that the indexes do not rule out, or else how far they were searched.
    fn next_candidate(&self, mut from: u64, query: &Query, limit: u64) -> u64 {
        let started = Instant::now();
        while from < limit && started.elapsed() < SEARCH_TIME {
            let Some(run) = self.catalogue.read().indexes.holding(from).cloned() else { break };
            let Some(found) = self.search(&run, query) else { break };
            match found.range((from - run.first) as u32..).next() {
                Some(offset) => return (run.first + u64::from(offset)).min(limit - 1),
                None => from = run.end,
            }
        }
        from.min(limit - 1)
    }

    fn search(&self, run: &Run, query: &Query) -> Option<Arc<RoaringBitmap>> {
        let search = || {
            let (file, query) = (self.folder(false)?.file(&index::name(run)), query.clone());
            let found = Pending::start(async move { index::search(&file, &query).await }).wait();
            // An index only saves time, so without one every block is read.
            Ok(Arc::new(found.unwrap_or_else(|error| {
                tracing::warn!("reading blocks without their index: {error:#}");
                (0..(run.end - run.first) as u32).collect()
            })))
        };
        self.searches.get_or((run.digest.clone(), query.clone()), search).ok()
    }
}

impl Archive for Shelf {
    fn read(&self, mut from: u64, parts: Parts, filter: Option<&dyn Filter>) -> Result<Vec<Message>> {
        let limit = self.limit().max(from + 1);
        let mut goes_on = self.ends.take(&(from, parts)).is_some();
        let chain = weir_chain::keyed(&self.status.borrow().schema.payload_type);
        if let Some(query) = chain.zip(filter).and_then(|(chain, filter)| chain.query(filter)) {
            let candidate = self.next_candidate(from, query, limit);
            if candidate - from >= SHORTEST_JUMP {
                (from, goes_on) = (candidate, false);
            }
        }
        let load = self.plan(from, parts, if goes_on { LOAD_BYTES } else { 0 })?;
        let pending = self.start(&load)?;
        if goes_on {
            // What fails here fails again, and is reported, when the reader gets there.
            let _ = self.read_ahead(load, limit);
        }
        let mut messages = pending.wait()?;
        messages.truncate((limit - from) as usize);
        self.ends.put((from + messages.len() as u64, parts), ());
        Ok(messages)
    }
}

impl Load {
    fn key(&self) -> (Bytes, usize, Parts) {
        (self.run.digest.clone(), self.rows.start, self.parts)
    }

    fn end(&self) -> u64 {
        self.run.first + self.rows.end as u64
    }

    async fn fetch(self, folder: Folder) -> Result<Vec<Message>> {
        let (file, Side { table, views_offset }) = (folder.file(&side_name(self.run.block)), &*self.side);
        let bytes = table.views.covering(self.rows.clone()).bytes;
        let frames = file.range(views_offset + bytes.start..views_offset + bytes.end).await?;
        let views = table.views.unpack(&frames, self.rows.clone()).ok().with_context(|| file.damaged())?;
        let payloads = match self.parts {
            Parts::View => vec![Bytes::new(); views.len()],
            Parts::All => self.payloads(&folder.file(&bundle_name(self.run.block))).await?,
        };
        let message = |(row, (view, payload)): (usize, _)| Message {
            sequence: self.run.first + row as u64,
            mark: table.rows[row].mark.clone(),
            digest: Digest::from_slice(&table.rows[row].digest).unwrap_or_default(),
            payload,
            view,
        };
        Ok(self.rows.clone().zip(views.into_iter().zip(payloads)).map(message).collect())
    }

    async fn payloads(&self, bundle: &File) -> Result<Vec<Bytes>> {
        let (layout, items) = (&self.side.table.records, self.rows.start + 1..self.rows.end + 1);
        let by_frames = async {
            let records = layout.unpack(&bundle.range(layout.covering(items.clone()).bytes).await?, items)?;
            self.checked(records.into_iter().map(|record| dbin::parse_record(record.slice(record.len().min(4)..))))
        };
        if let Ok(payloads) = by_frames.await {
            return Ok(payloads);
        }
        // The bundle may be another writer's, with the same blocks in other frames.
        let content = bundle.whole().await?;
        let blocks = dbin::Reader::new(&bundle.name, &content);
        // It is read to its end, where a frame has its checksum.
        let blocks = blocks.and_then(Iterator::collect::<Result<Vec<_>>>);
        let payloads = blocks.and_then(|blocks| self.checked(blocks.into_iter().skip(self.rows.start).map(Ok)));
        payloads.ok().with_context(|| bundle.damaged())
    }

    fn checked(&self, mut blocks: impl Iterator<Item = Result<crate::Block>>) -> Result<Vec<Bytes>> {
        let payload = |row: &side::Row| {
            let block = blocks.next().context("a block is missing")??;
            ensure!(row.mark.block.as_ref().is_some_and(|it| it.hash == hash_of(&block.place.id)), "a block differs");
            Ok(block.payload.value)
        };
        self.side.table.rows[self.rows.clone()].iter().map(payload).collect()
    }
}
