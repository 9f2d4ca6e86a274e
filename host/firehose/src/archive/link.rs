//! The tiny file that gives a bundle its place in the stream: its sequences and its digests.
//!
//! Links are written in order, each after its bundle and side file, and for empty bundles too.
//! So one that exists vouches for all the history up to it.

use anyhow::Result;
use bytes::Bytes;
use weir_stream::{Digest, Mark};

use super::catalogue::Run;
use super::files::{Folder, link_name};
use super::stamped::{self, Magic};

const MAGIC: Magic = b"weirlnk1";

#[derive(Clone, PartialEq, prost::Message)]
pub struct Link {
    #[prost(message, required, tag = "1")]
    pub run: Run,
    /// The last block in this bundle, or before it.
    #[prost(message, required, tag = "2")]
    pub last: Mark,
}

/// The digest after each block.
pub fn digests(before: &[u8], marks: &[Mark]) -> impl Iterator<Item = Digest> {
    marks.iter().scan(Digest::from_slice(before).unwrap_or_default(), |digest, mark| {
        *digest = digest.next(mark, &[]);
        Some(*digest)
    })
}

impl Link {
    /// Stands for the stream after `length` messages, so that the next link can follow from it.
    pub fn after(length: u64, digest: Digest, last: Mark) -> Self {
        Self { run: Run { end: length, digest: digest.to_bytes(), ..Run::default() }, last }
    }

    /// The link of the bundle at `base`, which follows this one.
    pub fn next(&self, base: u64, marks: &[Mark]) -> Self {
        let (first, before) = (self.run.end, self.run.digest.clone());
        let digest = digests(&before, marks).last().map_or_else(|| before.clone(), Digest::to_bytes);
        let run = Run { first, end: first + marks.len() as u64, block: base, digest, before, is_presumed: false };
        Self { run, last: marks.last().unwrap_or(&self.last).clone() }
    }

    pub async fn find(folder: &Folder, base: u64) -> Result<Option<Self>> {
        folder.file(&link_name(base)).find_stamped(MAGIC).await
    }

    pub async fn read(folder: &Folder, base: u64) -> Result<Self> {
        Self::find(folder, base).await?.ok_or_else(|| folder.file(&link_name(base)).missing())
    }

    /// Says whether it was the first to write this link.
    pub async fn put(&self, folder: &Folder, may_replace: bool) -> Result<bool> {
        let (base, content) = (self.run.block, Bytes::from(stamped::encode(MAGIC, self)));
        let agrees = |theirs: &Bytes| *theirs == content;
        folder.file(&link_name(base)).put_agreeing(base, &content, may_replace, agrees).await
    }
}
