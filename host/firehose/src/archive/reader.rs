//! Reads a stream's messages back from the archive.
//!
//! A look-up fetches one frame. A reader that goes on from where it was gets larger loads, fetched
//! and decompressed ahead of it. A reader with a filter jumps to what the indexes say may match.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use roaring::RoaringBitmap;
use weir_chain::keys::Query;
use weir_stream::{Archive, Digest, Filter, Mark, Message, Parts, Stream};

use super::cache::{Piece, RECENT_ENTRIES, Recent};
use super::catalogue::{Catalogue, Run, default_place};
use super::files::{File, Folder, Pending, bundle_name, side_name};
use super::frames::Layout;
use super::index;
use super::link::{self, Link};
use super::side::{self, Side};
use crate::block::hash_of;
use crate::dbin;

const LOAD_BYTES: u64 = 2 << 20;
const LOADS_AHEAD: usize = 3;
/// More readers than this would push each other's loads out of the cache.
const READERS_AHEAD: usize = RECENT_ENTRIES / LOADS_AHEAD;
/// A jump shorter than this is not worth losing the loads that are under way.
const SHORTEST_JUMP: u64 = 8;
/// A search returns after this long, so that its reader can report progress.
const SEARCH_TIME: Duration = Duration::from_millis(200);

/// A bundle's table, and the digest of each of its messages.
pub struct Contents {
    side: Side,
    pub digests: Vec<Digest>,
}

impl Contents {
    /// After a rewind into the bundle it `is_cut`, and its files may already be those of the new branch.
    pub async fn read(folder: &Folder, run: &Run, is_cut: bool) -> Result<Self> {
        let file = folder.file(&side_name(run.block));
        let linked = async { Ok(if run.is_presumed { Link::read(folder, run.block).await?.run } else { run.clone() }) };
        let (side, linked) = tokio::try_join!(side::read(&file), linked)?;
        let digests: Vec<Digest> = link::digests(&linked.before, &side.table.marks).collect();
        let is_ours = linked.end == run.end && digests.last().is_some_and(|last| last.0 == linked.digest[..]);
        ensure!(
            linked.first == run.first && (is_ours || is_cut),
            "{} holds other blocks than this stream put there\nhelp: `weir source rewind` to before block {}",
            file.name,
            run.block
        );
        Ok(Self { side, digests })
    }
}

/// Some messages of one bundle.
#[derive(Clone)]
struct Load {
    run: Run,
    contents: Arc<Contents>,
    rows: Range<usize>,
    parts: Parts,
}

/// A run's digest and its first sequence, so that no cached entry outlives a rewind.
type RunKey = (Bytes, u64);

fn key_of(run: &Run) -> RunKey {
    (run.digest.clone(), run.first)
}

/// One stream's archive.
pub struct Shelf {
    pub catalogue: RwLock<Catalogue>,
    /// Held by whoever adds to the catalogue.
    pub changing: tokio::sync::Mutex<()>,
    /// Another node wrote the last bundle, and is likely to write the next.
    pub defers: AtomicBool,
    default_place: String,
    folder: Mutex<Option<Folder>>,
    payload_type: String,
    /// What lies past this in the files is void, or has not left the store.
    limit: Box<dyn Fn() -> u64 + Send + Sync>,
    /// It is an excerpt's, whose limit says nothing of rewinds.
    is_detached: bool,
    contents: Recent<RunKey, Arc<Contents>>,
    searches: Recent<(RunKey, Query), Arc<RoaringBitmap>>,
    ahead: Recent<(RunKey, usize, Parts), Pending<Vec<Message>>>,
    /// Where reads have ended.
    ends: Recent<(u64, Parts), (), READERS_AHEAD>,
}

impl Shelf {
    fn new(catalogue: Catalogue, payload_type: &str, limit: impl Fn() -> u64 + Send + Sync + 'static) -> Self {
        Self {
            catalogue: RwLock::new(catalogue),
            changing: tokio::sync::Mutex::default(),
            defers: AtomicBool::default(),
            default_place: String::new(),
            folder: Mutex::default(),
            payload_type: payload_type.into(),
            limit: Box::new(limit),
            is_detached: false,
            contents: Recent::default(),
            searches: Recent::default(),
            ahead: Recent::default(),
            ends: Recent::default(),
        }
    }

    /// Reads the messages below `end`, with no store.
    pub fn detached(folder: Folder, catalogue: Catalogue, payload_type: &str, end: u64) -> Self {
        Self { folder: Some(folder).into(), is_detached: true, ..Self::new(catalogue, payload_type, move || end) }
    }

    pub fn open(stream: &Stream, place: Option<&str>) -> Result<Self> {
        let (store, status) = (stream.store(), stream.watch());
        let mut catalogue = Catalogue::load(store, stream.name())?;
        let moved = place.filter(|place| *place != catalogue.home.place);
        let before = moved.map(|place| std::mem::replace(&mut catalogue.home.place, place.into()));
        let shelf = Self {
            default_place: default_place(store).display().to_string(),
            ..Self::new(catalogue, &stream.status().schema.payload_type, move || status.borrow().first_stored)
        };
        let last = shelf.catalogue.read().bundles.all.last().cloned();
        if let (Some(before), Some(last)) = (before, last) {
            let before = weir_chain::objects::describe(if before.is_empty() { &shelf.default_place } else { &before });
            shelf.contents(&last).map_err(|error| {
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

    /// Names the folder of a stream that has nothing in the archive after its first message's digest. It blocks.
    ///
    /// In a shared archive, a folder with that digest is this stream's, whatever others call the stream.
    pub fn settle_in(&self, stream: &Stream, first: Digest) -> Result<()> {
        let (store, name) = (stream.store(), stream.name());
        let suffix = format!("-{}", const_hex::encode(&first.0[..6]));
        let (home, mut folder) = (self.catalogue.read().home.clone(), format!("{name}{suffix}"));
        if home.folder.ends_with(&suffix) {
            return Ok(());
        }
        if !home.place.is_empty() {
            let own = Folder::open(&home.place, &folder, true)?;
            let all = Pending::start(async move { own.siblings().await }).wait()?;
            if !all.contains(&folder) {
                folder = all.into_iter().filter(|other| other.ends_with(&suffix)).min().unwrap_or(folder);
            }
        }
        Catalogue::erase(store, name)?;
        let mut catalogue = Catalogue::load(store, name)?;
        (catalogue.home.place, catalogue.home.folder) = (home.place, folder);
        *self.catalogue.write() = catalogue;
        *self.folder.lock() = None;
        Ok(())
    }

    fn limit(&self) -> u64 {
        (self.limit)()
    }

    fn is_cut(&self, run: &Run) -> bool {
        !self.is_detached && run.end > self.limit()
    }

    fn contents(&self, run: &Run) -> Result<Arc<Contents>> {
        self.contents.get_or(key_of(run), || {
            let (folder, is_cut, run) = (self.folder(false)?, self.is_cut(run), run.clone());
            Pending::start(async move { Contents::read(&folder, &run, is_cut).await }).wait().map(Arc::new)
        })
    }

    /// The bundle that holds a message, and its row there.
    fn locate(&self, sequence: u64) -> Result<(Run, Arc<Contents>, usize)> {
        let run = self.catalogue.read().bundles.holding(sequence).cloned();
        let run = run.with_context(|| format!("the store has no record of a bundle with message {sequence}"))?;
        let (contents, row) = (self.contents(&run)?, (sequence - run.first) as usize);
        ensure!(row < contents.digests.len(), "bundle {} has no message {sequence}", run.block);
        Ok((run, contents, row))
    }

    fn plan(&self, from: u64, parts: Parts, budget: u64) -> Result<Load> {
        let (run, contents, row) = self.locate(from)?;
        let end = match parts {
            Parts::View => contents.side.table.views.extent(row, budget).items.end,
            Parts::All => contents.side.table.records.extent(row + 1, budget).items.end - 1,
        };
        Ok(Load { run, contents, rows: row..end, parts })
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
            let found = Pending::start(async move { index::search(&file, &query).await });
            let found = self.check_index(run).and_then(|()| found.wait());
            // An index only saves time, so without one every block is read.
            Ok(Arc::new(found.unwrap_or_else(|error| {
                tracing::warn!("reading blocks without their index: {error:#}");
                (0..(run.end - run.first) as u32).collect()
            })))
        };
        self.searches.get_or((key_of(run), query.clone()), search).ok()
    }

    /// An index that was found by its name may be of a branch that a rewind has left.
    fn check_index(&self, run: &Run) -> Result<()> {
        if run.is_presumed {
            let (_, contents, row) = self.locate(run.end - 1)?;
            let is_ours = index::digest(&contents.side.table.marks[row]) == run.digest;
            ensure!(is_ours, "{} is of other blocks", index::name(run));
        }
        Ok(())
    }
}

impl Archive for Shelf {
    fn read(&self, mut from: u64, parts: Parts, filter: Option<&dyn Filter>) -> Result<Vec<Message>> {
        let limit = self.limit().max(from + 1);
        let mut goes_on = self.ends.take(&(from, parts)).is_some();
        let chain = weir_chain::keyed(&self.payload_type);
        if let Some(query) = chain.zip(filter).and_then(|(chain, filter)| chain.query(filter)) {
            let candidate = self.next_candidate(from, query, limit);
            if candidate - from >= SHORTEST_JUMP {
                (from, goes_on) = (candidate, false);
            }
        }
        let load = self.plan(from, parts, if goes_on { LOAD_BYTES } else { 0 })?;
        let (key, pending) = (key_of(&load.run), self.start(&load)?);
        if goes_on {
            // What fails here fails again, and is reported, when the reader gets there.
            let _ = self.read_ahead(load, limit);
        }
        let mut messages = pending.wait().or_else(|_| {
            // After a rewind, another node may have replaced the files since their table was read.
            self.contents.take(&key);
            let load = self.plan(from, parts, 0)?;
            Pending::start(load.fetch(self.folder(false)?)).wait()
        })?;
        messages.truncate((limit - from) as usize);
        self.ends.put((from + messages.len() as u64, parts), ());
        Ok(messages)
    }
}

impl Load {
    fn key(&self) -> (RunKey, usize, Parts) {
        (key_of(&self.run), self.rows.start, self.parts)
    }

    fn end(&self) -> u64 {
        self.run.first + self.rows.end as u64
    }

    async fn fetch(self, folder: Folder) -> Result<Vec<Message>> {
        let Contents { side: Side { table, views_offset }, digests } = &*self.contents;
        let (side, bundle) = (folder.file(&side_name(self.run.block)), folder.file(&bundle_name(self.run.block)));
        let payloads = async {
            match self.parts {
                Parts::View => Ok(vec![Bytes::new(); self.rows.len()]),
                Parts::All => self.payloads(&bundle).await,
            }
        };
        let (views, payloads) =
            tokio::join!(self.unpack(&side, *views_offset, &table.views, self.rows.clone()), payloads);
        let views = views?.with_context(|| side.damaged())?;
        let message = |(row, (view, payload)): (usize, _)| Message {
            sequence: self.run.first + row as u64,
            mark: table.marks[row].clone(),
            digest: digests[row],
            payload,
            view,
        };
        Ok(self.rows.clone().zip(views.into_iter().zip(payloads?)).map(message).collect())
    }

    /// Items from the frames that start at `offset` in the file, or `None` if those are not as `layout` says.
    async fn unpack(
        &self,
        file: &File,
        offset: u64,
        layout: &Layout,
        items: Range<usize>,
    ) -> Result<Option<Vec<Bytes>>> {
        let bytes = layout.covering(items.clone()).bytes;
        let bytes = offset + bytes.start..offset + bytes.end;
        let piece = Piece { file: file.name.clone(), version: self.run.digest.clone(), bytes };
        let frames = match piece.take() {
            Some(frames) => frames,
            None => file.range(piece.bytes.clone()).await?,
        };
        let items = layout.unpack(&frames, items).ok();
        if items.is_some() && file.is_remote() {
            piece.keep(frames);
        }
        Ok(items)
    }

    async fn payloads(&self, bundle: &File) -> Result<Vec<Bytes>> {
        let (layout, items) = (&self.contents.side.table.records, self.rows.start + 1..self.rows.end + 1);
        if let Ok(Some(records)) = self.unpack(bundle, 0, layout, items).await
            && let blocks = records.into_iter().map(|record| dbin::parse_record(record.slice(record.len().min(4)..)))
            && let Ok(payloads) = self.checked(blocks)
        {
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
        let payload = |mark: &Mark| {
            let block = blocks.next().context("a block is missing")??;
            ensure!(mark.block.as_ref().is_some_and(|it| it.hash == hash_of(&block.place.id)), "a block differs");
            Ok(block.payload.value)
        };
        self.contents.side.table.marks[self.rows.clone()].iter().map(payload).collect()
    }
}
