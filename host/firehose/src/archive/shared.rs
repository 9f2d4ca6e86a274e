//! A stream in an archive that others write too: taking over blocks that are there, and linking those of workers.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Result, ensure};
use tokio::task::block_in_place;
use weir_stream::{Digest, Mark, Parts, Status, Stream, Txn};

use super::bundle::{BUNDLE_BLOCKS, base_of};
use super::excerpt::Excerpt;
use super::files::{Folder, Location};
use super::link::Link;
use super::range::Receipt;
use super::reader::{Contents, Shelf};
use super::survey::{Stretch, survey};
use crate::forked;

/// Its async methods need a runtime with several threads.
#[derive(Clone)]
pub struct Shared {
    pub(super) stream: Stream,
    pub(super) shelf: Arc<Shelf>,
}

/// Where the ranges that are linked so far end.
pub struct Frontier {
    /// The first height that the next range must cover.
    pub next_block: u64,
    /// What is linked, and not yet part of the stream.
    stretch: Stretch,
}

impl Shared {
    pub fn location(&self) -> Location {
        let home = &self.shelf.catalogue.read().home;
        Location { place: home.place.clone(), folder: home.folder.clone() }
    }

    pub fn folder(&self) -> Result<Folder> {
        self.shelf.folder(true)
    }

    /// Leaves the writing of bundles to others, for as long as they do it.
    pub fn defer(&self) {
        self.shelf.defers.store(true, Ordering::Relaxed);
    }

    /// The stream's first block, if it has one. It blocks.
    pub fn first_block(&self) -> Result<Option<Mark>> {
        Ok(self.stream.message(0, Parts::View)?.map(|message| message.mark))
    }

    /// Finds the folder of a stream that starts with this block. The other methods need it, until a bundle is merged.
    pub async fn settle_in(&self, first: &Mark) -> Result<()> {
        let _alone = self.shelf.changing.lock().await;
        let status = self.stream.status();
        if status.first_stored == 0 {
            block_in_place(|| self.shelf.settle_in(&self.stream, status.first_digest.next(first, &[])))?;
        }
        Ok(())
    }

    /// The bundles below block `end`, from the last that the stream has there or else from block `first`.
    pub async fn survey(&self, first: u64, end: u64) -> Result<Option<Stretch>> {
        let evicted = self.stream.status().first_stored.checked_sub(1);
        let known = evicted.and_then(|last| Some(self.shelf.catalogue.read().bundles.holding(last)?.block));
        let folder = self.folder()?;
        survey(known.unwrap_or(base_of(first)), end, |base| Link::find(&folder, base)).await
    }

    /// Extends the stream to the end of `stretch`, whose last block the caller has found on its chain.
    /// Says whether that was any further. The stream must have no writer. `beside` adds to the commit.
    pub async fn adopt(&self, stretch: &Stretch, beside: impl FnOnce(&Status, &mut Txn) -> Result<()>) -> Result<bool> {
        let (status, Link { run: last, last: mark }) = (self.stream.status(), &stretch.last);
        if last.end <= status.length {
            return Ok(false);
        }
        let continues = self.digest_at(stretch, status.length).await? == Some(status.digest);
        ensure!(
            continues || self.digest_at(stretch, status.finality.position).await? == Some(status.finality.digest),
            Astray(self.folder()?.shown().into())
        );
        let _alone = self.shelf.changing.lock().await;
        block_in_place(|| {
            let (mut writer, mut txn) = (self.stream.writer()?, self.stream.store().begin());
            if !continues {
                forked::cut(&mut writer, status.finality.position, &status.finality.mark, &mut txn)?;
            }
            {
                let mut catalogue = self.shelf.catalogue.write();
                catalogue.indexes.truncate(writer.status().first_stored, &mut txn);
                stretch.runs.iter().for_each(|run| catalogue.bundles.push(run.clone(), &mut txn));
                catalogue.save_home(&mut txn);
            }
            writer.extend_by_archived(last.end, Digest::from_slice(&last.digest).unwrap_or_default(), mark);
            beside(writer.status(), &mut txn)?;
            writer.stage(&mut txn)?;
            txn.commit()?;
            Ok(true)
        })
    }

    /// The archive's digest of the messages below `position`.
    async fn digest_at(&self, stretch: &Stretch, position: u64) -> Result<Option<Digest>> {
        let run = stretch.runs.get(stretch.runs.partition_point(|run| run.end < position));
        match run.and_then(|run| Some((run, position.checked_sub(run.first)?.checked_sub(1)))) {
            None => Ok(None),
            Some((run, None)) => Ok(Digest::from_slice(&run.before)),
            Some((run, Some(row))) => {
                Ok(Contents::read(&self.folder()?, run, false).await?.digests.get(row as usize).copied())
            }
        }
    }

    /// Where workers would start, for a stream that starts at block `first`. It blocks.
    /// It is `None` after a rewind, as workers replace no file.
    pub fn frontier(&self, first: u64) -> Result<Option<Frontier>> {
        let status = self.stream.status();
        let last = status.first_stored.checked_sub(1).map(|last| self.stream.message(last, Parts::View));
        let (next_block, last) = match last.transpose()?.flatten() {
            Some(last) => {
                let next_block = base_of(last.mark.number().unwrap_or(0)) + BUNDLE_BLOCKS;
                (next_block, Link::after(status.first_stored, last.digest, last.mark))
            }
            None => (first, Link::after(0, status.first_digest, Mark::default())),
        };
        let catalogue = self.shelf.catalogue.read();
        let is_cut = catalogue.bundles.holding(status.first_stored).is_some_and(|run| run.first < status.first_stored);
        let is_fresh = !is_cut && catalogue.home.written_below <= next_block.max(self.merged_below(&status));
        Ok(is_fresh.then(|| Frontier { next_block, stretch: Stretch { runs: Vec::new(), last } }))
    }

    /// Bundles that are merged, and whose blocks have not left the store yet, end here.
    fn merged_below(&self, status: &Status) -> u64 {
        status.finality.mark.number().map_or(0, |number| base_of(number + 1))
    }

    /// Links the range at the frontier, and makes it part of the stream. The stream must have no writer.
    pub async fn join(&self, frontier: &mut Frontier, blocks: &Range<u64>, receipt: &Receipt) -> Result<()> {
        let (folder, stretch) = (self.folder()?, &mut frontier.stretch);
        let parent = stretch.last.last.block.as_ref();
        ensure!(parent.is_none_or(|parent| parent.hash == receipt.parent), Astray(Receipt::file(&folder, blocks).name));
        let mut marks = &receipt.marks[..];
        for base in (base_of(blocks.start)..blocks.end).step_by(BUNDLE_BLOCKS as usize) {
            let own;
            (own, marks) = marks.split_at(marks.partition_point(|mark| mark.number() < Some(base + BUNDLE_BLOCKS)));
            // An earlier try may have come this far.
            if base + BUNDLE_BLOCKS > frontier.next_block {
                let link = stretch.last.next(base, own);
                link.put(&folder, false).await?;
                stretch.push(link);
                frontier.next_block = base + BUNDLE_BLOCKS;
            }
        }
        let note_as_own = |_: &Status, txn: &mut Txn| {
            let mut catalogue = self.shelf.catalogue.write();
            catalogue.home.written_below = catalogue.home.written_below.max(blocks.end);
            catalogue.save_home(txn);
            Ok(())
        };
        if self.adopt(stretch, note_as_own).await? {
            stretch.runs.clear();
        }
        Ok(())
    }

    /// The archived messages from `from` on, to the next multiple of `heights` blocks, if the archive has them all.
    pub fn excerpt(&self, from: u64, heights: u64) -> Option<Excerpt> {
        let status = self.stream.status();
        Excerpt::new(&self.shelf.catalogue.read(), &status, from, heights)
    }
}

/// Files that are sound, but of another branch than the stream's final blocks. Trying again will not help.
#[derive(Debug)]
pub struct Astray(pub String);

impl std::error::Error for Astray {}

impl std::fmt::Display for Astray {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} holds other blocks than this stream\nhelp: find out which is right, then remove those files or `weir source rewind`",
            self.0
        )
    }
}
