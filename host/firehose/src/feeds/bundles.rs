//! `bundles:` reads Firehose's merged and one-block files, several at a time.
//!
//! A file is read whole before any of its blocks is pushed, since its checksum comes last.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::{StreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;
use weir_chain::follow::Placed;
use weir_chain::objects;

use super::{Outlet, Probe, Ready};
use crate::dbin;

const BUNDLE_BLOCKS: u64 = 100;
/// Files are read ahead up to about this size as stored, which is a fifth of what they hold.
const AHEAD_BYTES: u64 = 32 << 20;
const MAX_FILES_AHEAD: u64 = 16;
/// Real bundles reach a few hundred MiB, so more than this is a damaged or hostile file.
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

    async fn read(self, store: Arc<dyn ObjectStore>) -> Result<Vec<Ready>> {
        let name = self.name.clone();
        let content = async { store.get(&self.meta.location).await?.bytes().await };
        let content = content.await.map_err(|error| anyhow!("cannot read {name}: {error}"))?;
        spawn_blocking(move || self.decode(&content)).await?.context(name)
    }

    fn decode(&self, content: &[u8]) -> Result<Vec<Ready>> {
        let (mut reader, mut blocks) = (dbin::Reader::new(&self.name, content)?, Vec::new());
        loop {
            let position = reader.position();
            ensure!(position <= MAX_CONTENT_BYTES, "it holds more than the limit of {MAX_CONTENT_BYTES} bytes");
            let Some(mut block) = reader.next().transpose()? else { return Ok(blocks) };
            if self.is_merged {
                block.place.lib_num = block.place.num;
            }
            // Old bundles start with the last block of the one before.
            if block.place.num >= self.first || !self.is_merged {
                blocks.push(Ready::new(block).with_context(|| format!("at byte {position}"))?);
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
            if let Some(block) = file.clone().read(store.clone()).await?.first() {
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
            for block in blocks?? {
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
