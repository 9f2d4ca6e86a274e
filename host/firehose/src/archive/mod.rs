//! The archive: final blocks as Firehose's bundles, with side files and indexes, in a folder or in S3.
//!
//! ```text
//! STREAM-DIGEST/merged-blocks/0000000100.dbin.zst    the blocks, as Firehose's tools read them
//! STREAM-DIGEST/side/0000000100.side                 their hashes and views
//! STREAM-DIGEST/links/0000000100.link                their sequences and digests
//! STREAM-DIGEST/index/0000000100.1000.DIGEST.idx     which blocks hold each key
//! STREAM-DIGEST/results/…                            what workers hand back
//! ```
//!
//! - Blocks leave the store only after their files, and then the store's record of those files, are durable.
//! - Files are put if absent, so any number of nodes can share an archive.

mod bundle;
mod cache;
mod catalogue;
mod excerpt;
mod files;
pub mod frames;
mod index;
mod leftovers;
mod link;
mod merger;
mod range;
mod reader;
mod shared;
pub mod side;
pub mod stamped;
mod survey;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::task::{JoinSet, spawn_blocking};
use weir_stream::{Activity, Phase, Report, Store, Stream, StreamId};

use crate::block::has_whole_blocks;
use crate::forked;
pub use bundle::base_of;
use catalogue::Catalogue;
pub use excerpt::Excerpt;
pub use files::{File, Folder, Location};
use merger::Merger;
pub use range::{RangeWriter, Receipt};
use reader::Shelf;
pub use shared::{Astray, Frontier, Shared};
pub use survey::Stretch;

/// The default archive's name within the data folder.
pub const DEFAULT_FOLDER: &str = "archive";

const TICK: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);

struct Entry {
    id: StreamId,
    shelf: Arc<Shelf>,
    activity: Activity,
}

/// The archives of all the streams of one store.
pub struct Archives {
    store: Store,
    place: Option<String>,
    streams: Mutex<BTreeMap<String, Entry>>,
}

impl Archives {
    /// Makes archived blocks readable. Call it as soon as the store is open, before any reader starts. It blocks.
    ///
    /// With no `place`, a stream stays where it was archived before, and a new one goes in the data folder.
    pub fn attach(store: &Store, place: Option<&str>) -> Result<Arc<Self>> {
        let place = place.map(files::anchored).transpose()?;
        let archives = Self { store: store.clone(), place, streams: Mutex::default() };
        // A crash may have come between a stream's removal and the clearing up.
        for name in Catalogue::names(store)?.iter().filter(|name| store.stream(name).is_err()) {
            archives.forget(name)?;
        }
        archives.refresh()?;
        Ok(Arc::new(archives))
    }

    /// Merges and indexes the final blocks of every stream, later ones included, until it is dropped.
    /// With `merge` off it only clears away old forked blocks, and what removed streams left.
    pub async fn run(self: Arc<Self>, merge: bool) {
        let (mut tasks, mut started) = (JoinSet::new(), Vec::new());
        loop {
            let archives = self.clone();
            if let Ok(Err(error)) = spawn_blocking(move || archives.refresh()).await {
                tracing::warn!("{error:#}");
                tokio::time::sleep(MAX_RETRY_DELAY).await;
            }
            for (name, Entry { id, shelf, activity }) in self.streams.lock().iter() {
                if let Some(stream) = self.stream(name, *id).filter(|_| !started.contains(id)) {
                    started.push(*id);
                    tasks.spawn(keep(Merger::new(stream, shelf.clone(), merge, merger::PATIENCE), activity.clone()));
                }
            }
            while tasks.try_join_next().is_some() {}
            tokio::time::sleep(TICK).await;
        }
    }

    /// Merges and indexes all that can be now. It blocks, and must not be called beside [`Archives::run`].
    pub fn catch_up(&self) -> Result<()> {
        self.refresh()?;
        for (name, entry) in self.streams.lock().iter() {
            let mut merger = Merger::new(self.store.stream(name)?, entry.shelf.clone(), true, Duration::ZERO);
            while merger.step()? {}
        }
        Ok(())
    }

    /// The archive of a stream of whole blocks, if it lies outside the data folder, where others can reach it. It blocks.
    pub fn shared(&self, name: &str) -> Result<Option<Shared>> {
        self.refresh()?;
        let shelf = self.streams.lock().get(name).map(|entry| entry.shelf.clone());
        let (stream, shelf) = (self.store.stream(name)?, shelf.filter(|shelf| shelf.catalogue.read().is_shared()));
        Ok(shelf.filter(|_| stream.status().first == 0).map(|shelf| Shared { stream, shelf }))
    }

    /// The `--archive` that the node was given.
    pub fn place(&self) -> Option<&str> {
        self.place.as_deref()
    }

    /// Each stream's merger: `block` is the last one archived, and `error` says why it is retrying.
    pub fn reports(&self) -> Vec<(String, Report)> {
        self.streams.lock().iter().map(|(name, entry)| (name.clone(), entry.activity.report())).collect()
    }

    fn stream(&self, name: &str, id: StreamId) -> Option<Stream> {
        self.store.stream(name).ok().filter(|stream| stream.status().id == id)
    }

    fn forget(&self, name: &str) -> Result<()> {
        Catalogue::erase(&self.store, name)?;
        forked::delete_below(&self.store, name, u64::MAX)
    }

    /// Takes up new streams, and clears up after removed ones.
    fn refresh(&self) -> Result<()> {
        let mut streams = self.streams.lock();
        for (name, _) in streams.extract_if(.., |name, entry| self.stream(name, entry.id).is_none()) {
            self.forget(&name)?;
        }
        for stream in self.store.streams() {
            let (name, status) = (stream.name(), stream.status());
            if has_whole_blocks(&status.schema) && !streams.contains_key(name) {
                let shelf = Shelf::open(&stream, self.place.as_deref());
                let shelf = Arc::new(shelf.with_context(|| format!("cannot open the archive of `{name}`"))?);
                stream.set_archive(shelf.clone());
                streams.insert(name.into(), Entry { id: status.id, shelf, activity: Activity::default() });
            }
        }
        Ok(())
    }
}

/// Runs one stream's merger until the stream is removed. A failure costs nothing, as the blocks stay in the store.
async fn keep(mut merger: Merger, activity: Activity) {
    let mut delay = TICK;
    while !merger.is_removed() {
        let Ok((stepped, back)) = spawn_blocking(move || (merger.step(), merger)).await else { return };
        merger = back;
        activity.update(|report| report.block = merger.last_block());
        match stepped {
            Ok(has_more) => {
                activity.enter(Phase::Running);
                delay = TICK;
                if has_more {
                    continue;
                }
            }
            Err(_) if merger.is_removed() => return,
            Err(error) => {
                tracing::warn!("cannot archive `{}`, so its blocks stay in the store: {error:#}", merger.name());
                activity.fail(Phase::Retrying, &error);
                delay = MAX_RETRY_DELAY.min(delay * 2);
            }
        }
        tokio::time::sleep(delay).await;
    }
}
