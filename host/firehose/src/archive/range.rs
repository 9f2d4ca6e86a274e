//! A range of blocks that a worker puts in the archive, with no store and no knowledge of what came before.

use std::ops::Range;

use anyhow::{Result, ensure};
use bytes::Bytes;
use weir_chain::follow::{Body, Header};
use weir_stream::{Digest, Mark, Message};

use super::bundle::{BUNDLE_BLOCKS, Bundler, base_of};
use super::files::{File, Folder, Pending};
use super::index::Unindexed;
use super::stamped::{self, Magic};

const MAGIC: Magic = b"weirrng1";

/// Says that a range's bundles, side files and indexes are there, and gives what the node needs to link them.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Receipt {
    /// The hash of the block before the range.
    #[prost(bytes = "bytes", tag = "1")]
    pub parent: Bytes,
    #[prost(message, repeated, tag = "2")]
    pub marks: Vec<Mark>,
}

impl Receipt {
    pub fn file(folder: &Folder, blocks: &Range<u64>) -> File {
        folder.file(&format!("results/blocks/{:010}-{:010}", blocks.start, blocks.end - 1))
    }

    pub async fn find(folder: &Folder, blocks: &Range<u64>) -> Result<Option<Self>> {
        Self::file(folder, blocks).find_stamped(MAGIC).await
    }
}

/// Its methods block.
pub struct RangeWriter {
    folder: Folder,
    payload_type: String,
    blocks: Range<u64>,
    bundler: Bundler,
    /// One bundle is uploaded while the next is packed.
    upload: Option<Pending<()>>,
    unindexed: Unindexed,
    receipt: Receipt,
}

impl RangeWriter {
    /// `blocks` ends where a bundle does. `parent` is the block before them, whose number is `None` if the stream lacks it.
    pub fn new(folder: Folder, payload_type: &str, blocks: Range<u64>, parent: (Option<u64>, Bytes)) -> Result<Self> {
        ensure!(!blocks.is_empty() && base_of(blocks.end) == blocks.end, "the range does not end with a bundle");
        Ok(Self {
            bundler: Bundler::new(payload_type, base_of(blocks.start), parent.0)?,
            receipt: Receipt { parent: parent.1, marks: Vec::new() },
            payload_type: payload_type.into(),
            unindexed: Unindexed::default(),
            upload: None,
            folder,
            blocks,
        })
    }

    /// Takes the child of the last block, which proves that the bundles below it are complete.
    pub fn push(&mut self, header: &Header, Body { payload, view }: Body) -> Result<()> {
        self.close_below(header.number)?;
        let sequence = self.receipt.marks.len() as u64;
        let message = Message { sequence, mark: header.mark(), digest: Digest::default(), payload, view };
        self.bundler.push(&message)?;
        self.unindexed.add(&self.payload_type, &message)?;
        self.receipt.marks.push(message.mark);
        Ok(())
    }

    /// For when the last block's child is known to lie past the range.
    pub fn finish(mut self) -> Result<()> {
        self.close_below(self.blocks.end)?;
        self.unindexed.write(&self.folder)?;
        self.upload.take().map(Pending::wait).transpose()?;
        let (file, receipt) = (Receipt::file(&self.folder, &self.blocks), stamped::encode(MAGIC, &self.receipt));
        Pending::start(async move { file.create(receipt.into()).await }).wait().map(drop)
    }

    fn close_below(&mut self, block: u64) -> Result<()> {
        while self.bundler.base + BUNDLE_BLOCKS <= block {
            let next = self.bundler.next()?;
            let (bundle, folder) = (std::mem::replace(&mut self.bundler, next).finish()?, self.folder.clone());
            self.upload.take().map(Pending::wait).transpose()?;
            self.upload = Some(Pending::start(async move { bundle.put(&folder, false).await }));
            if self.unindexed.is_full() {
                self.unindexed.write(&self.folder)?;
            }
        }
        Ok(())
    }
}
