//! `bundles:` reads Firehose's merged and one-block files, several at a time.
//!
//! A file is read whole before any of its blocks is pushed, since its checksum comes last.
//! One that holds too much to keep is then read a second time.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use weir_chain::follow::Placed;
use weir_chain::objects;

use super::{Outlet, Probe, Ready};
use crate::dbin;

const BUNDLE_BLOCKS: u64 = 100;
/// Files are read ahead up to about this size as stored, which is a fifth of what they hold.
const AHEAD_BYTES: u64 = 32 << 20;
const MAX_FILES_AHEAD: u64 = 16;
/// A file's blocks stay in memory if they take no more than this, or than so many times its size as stored.
const KEPT_BYTES: usize = 16 << 20;
const KEPT_RATIO: usize = 12;
/// Real bundles reach a few hundred MiB, so more than this is a damaged or hostile file.
const MAX_FILE_BYTES: u64 = 2 << 30;
const MAX_CONTENT_BYTES: u64 = 8 << 30;

#[derive(Clone)]
struct File {
    meta: ObjectMeta,
    name: String,
    /// The heights that its name says it covers.
    first: u64,
    last: u64,
    is_merged: bool,
}

impl File {
    fn new(place: &str, meta: ObjectMeta) -> Option<Self> {
        let name = meta.location.filename()?;
        let stem = name.strip_suffix(".zst").unwrap_or(name).strip_suffix(".dbin")?;
        let (digits, is_merged) = stem.split_once('-').map_or((stem, true), |(digits, _)| (digits, false));
        let name = format!("{}/{}", place.trim_end_matches('/'), meta.location);
        Some(match digits.parse::<u64>().ok().filter(|_| digits.len() >= 10) {
            Some(first) if is_merged => {
                Self { meta, name, first, last: first.checked_add(BUNDLE_BLOCKS - 1)?, is_merged }
            }
            Some(first) => Self { meta, name, first, last: first, is_merged },
            None => Self { meta, name, first: 0, last: u64::MAX, is_merged: false },
        })
    }

    fn is_numbered(&self) -> bool {
        self.last != u64::MAX
    }

    async fn read(self, store: Arc<dyn ObjectStore>) -> Result<BoxStream<'static, Result<Ready>>> {
        let name = self.name.clone();
        ensure!(self.meta.size <= MAX_FILE_BYTES, "{name} has more than the limit of {MAX_FILE_BYTES} bytes");
        let content = async { store.get(&self.meta.location).await?.bytes().await };
        let content = content.await.map_err(|error| anyhow!("cannot read {name}: {error}"))?;
        spawn_blocking(move || self.check(content)).await?.context(name)
    }

    fn check(self, content: Bytes) -> Result<BoxStream<'static, Result<Ready>>> {
        let (mut kept, mut bytes) = (Some(Vec::new()), 0);
        self.decode(&content, |block| {
            bytes += size_of::<Ready>() + block.body.payload.len() + block.body.view.len();
            kept.take_if(|_| bytes > KEPT_BYTES.max(KEPT_RATIO * content.len()));
            kept.iter_mut().zip([block]).for_each(|(kept, block)| kept.push(block));
            true
        })?;
        if let Some(kept) = kept {
            return Ok(stream::iter(kept).map(Ok).boxed());
        }
        let again = async move {
            let (sender, blocks) = mpsc::channel(1);
            spawn_blocking(move || {
                let outcome = self.decode(&content, |block| sender.blocking_send(Ok(block)).is_ok());
                outcome.map_err(|error| sender.blocking_send(Err(error)).is_ok())
            });
            ReceiverStream::new(blocks)
        };
        Ok(stream::once(again).flatten().boxed())
    }

    /// Goes on for as long as `take` says.
    fn decode(&self, content: &[u8], mut take: impl FnMut(Ready) -> bool) -> Result<()> {
        let mut reader = dbin::Reader::new(&self.name, content)?;
        loop {
            let position = reader.position();
            ensure!(position <= MAX_CONTENT_BYTES, "it holds more than the limit of {MAX_CONTENT_BYTES} bytes");
            let Some(mut block) = reader.next().transpose()? else { return Ok(()) };
            if self.is_merged {
                block.place.lib_num = block.place.num;
            }
            // Old bundles start with the last block of the one before.
            let is_own = block.place.num >= self.first || !self.is_merged;
            if is_own && !take(Ready::new(block).with_context(|| format!("at byte {position}"))?) {
                return Ok(());
            }
        }
    }
}

pub(super) struct Bundles {
    place: String,
}

impl Bundles {
    pub fn new(place: &str) -> Self {
        Self { place: place.into() }
    }

    /// The files in the order of their blocks. The place is a folder of them, the folder above that, or one file.
    async fn list(&self) -> Result<(Arc<dyn ObjectStore>, Vec<File>)> {
        let expanded = weir_stream::secret::expand(&self.place)?;
        let path = std::path::Path::new(&expanded);
        let only = path.file_name().filter(|_| path.is_file());
        let folder = only.and(path.parent()).map(|parent| std::path::Path::new(".").join(parent));
        let place = folder.map_or(self.place.clone(), |folder| folder.components().as_path().display().to_string());
        let (store, shown) = (objects::open_existing(&place)?, objects::describe(&place));
        let mut files = Vec::new();
        for folder in [None, Some(Path::from("merged-blocks")), Some(Path::from("one-blocks"))] {
            let listed = store.list_with_delimiter(folder.as_ref()).await;
            let listed = listed.map_err(|error| anyhow!("cannot list {shown}: {error}"))?.objects.into_iter();
            let wanted = listed.filter(|meta| only.is_none_or(|only| only == meta.location.as_ref()));
            files.extend(wanted.filter_map(|meta| File::new(&shown, meta)));
        }
        if files.len() > 1 {
            for file in files.extract_if(.., |file| !file.is_numbered()) {
                tracing::warn!("leaving out {}, whose name does not start with a block's number", file.name);
            }
        }
        ensure!(
            !files.is_empty(),
            "{} has no Firehose files\nhelp: give a folder of files such as 0000000100.dbin.zst",
            objects::describe(&self.place)
        );
        files.sort_by(|a, b| (a.first, !a.is_merged, &a.name).cmp(&(b.first, !b.is_merged, &b.name)));
        Ok((store, files))
    }

    pub async fn probe(&self, from: Option<u64>) -> Result<Probe> {
        let (store, files) = self.list().await?;
        let start = files.iter().position(|file| Some(file.last) >= from).unwrap_or(files.len() - 1);
        for file in &files[start..] {
            if let Some(block) = file.clone().read(store.clone()).await?.try_next().await? {
                return Ok(block.probe());
            }
        }
        bail!("the files in {} hold no block", objects::describe(&self.place))
    }

    pub async fn run(self, outlet: &Outlet) -> Result<()> {
        let (store, mut files) = self.list().await?;
        let follower = &outlet.follower;
        // Later one-block files may be what makes block `to` final.
        files.retain(|file| !file.is_merged || follower.to().is_none_or(|to| file.first <= to + BUNDLE_BLOCKS));
        let largest = files.iter().map(|file| file.meta.size).max().unwrap_or(0);
        let ahead = (AHEAD_BYTES / largest.max(1)).clamp(2, MAX_FILES_AHEAD);
        let open = follower.clone();
        let wanted = files.into_iter().filter(move |file| file.last >= open.first_open_block());
        let read = move |file: File| {
            let reading = AbortOnDropHandle::new(tokio::spawn(file.clone().read(store.clone())));
            async move { (file, reading.await) }
        };
        let mut reads = stream::iter(wanted.map(read)).buffered(ahead as usize).boxed();
        let mut covered = 0;
        while let Some((file, blocks)) = reads.next().await {
            if follower.to().is_some_and(|to| follower.first_open_block() > to) {
                break;
            }
            let needed = follower.next_block().max(covered) / BUNDLE_BLOCKS * BUNDLE_BLOCKS;
            if file.is_merged && file.first > needed && !outlet.has_reached_end() {
                let missing = file.name.replace(&format!("{:010}.dbin", file.first), &format!("{needed:010}.dbin"));
                bail!("{missing} is missing\nhelp: put it there, or start at block {} with --from", file.first);
            }
            let mut blocks = blocks??;
            while let Some(block) = blocks.try_next().await? {
                let number = block.header.number;
                let placed = outlet.push(block).await.with_context(|| file.name.clone())?;
                ensure!(
                    !(file.is_merged && matches!(placed, Placed::Waiting(_))),
                    "{}: block {number} does not follow the blocks before it, of which the next would be {}\n\
                     help: add what is missing, or start at block {number} with --from",
                    file.name,
                    follower.next_block()
                );
            }
            if file.is_merged {
                covered = file.last.saturating_add(1);
            }
        }
        outlet.finish(&objects::describe(&self.place))
    }
}
