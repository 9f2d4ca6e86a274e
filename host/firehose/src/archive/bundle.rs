//! Packing the blocks of one bundle with its side file, and putting the two in the archive.

use anyhow::Result;
use bytes::Bytes;
use weir_stream::{Mark, Message};

use super::files::{Folder, bundle_name, side_name};
use super::frames::Packer;
use super::side::{self, Side, Table};
use crate::block::hash_of;
use crate::{Block, dbin};

/// Each bundle covers this many heights.
pub const BUNDLE_BLOCKS: u64 = 100;
const RECORD_FRAME_BYTES: usize = 512 << 10;
const VIEW_FRAME_BYTES: usize = 128 << 10;

/// The first height of the bundle that covers `block`.
pub fn base_of(block: u64) -> u64 {
    block / BUNDLE_BLOCKS * BUNDLE_BLOCKS
}

pub struct Bundler {
    pub base: u64,
    payload_type: String,
    /// The number of the last block so far, unless the stream starts here.
    parent: Option<u64>,
    records: Packer,
    views: Packer,
    marks: Vec<Mark>,
}

pub struct Bundle {
    pub base: u64,
    pub marks: Vec<Mark>,
    content: Bytes,
    side: Bytes,
}

impl Bundler {
    pub fn new(payload_type: &str, base: u64, parent: Option<u64>) -> Result<Self> {
        let (mut records, views) = (Packer::new(RECORD_FRAME_BYTES)?, Packer::new(VIEW_FRAME_BYTES)?);
        records.push(|out| out.extend(dbin::header(payload_type)))?;
        Ok(Self { base, payload_type: payload_type.into(), parent, records, views, marks: Vec::new() })
    }

    pub fn push(&mut self, message: &Message) -> Result<()> {
        let mut block = Block::of_message(&self.payload_type, message)?;
        block.place.parent_num = self.parent.unwrap_or(block.place.parent_num);
        // What was final when the block was new is not stored. This is true, and the same on every node.
        block.place.lib_num = self.parent.unwrap_or(block.place.num);
        self.parent = Some(block.place.num);
        self.records.push(|out| dbin::put_record(out, &block))?;
        self.views.push(|out| out.extend_from_slice(&message.view))?;
        let hash = message.mark.block.as_ref().map(|block| block.hash.to_vec()).unwrap_or_default();
        self.marks.push(Mark::of_block(block.place.num, hash, message.mark.time));
        Ok(())
    }

    /// The bundle after this one.
    pub fn next(&self) -> Result<Self> {
        Self::new(&self.payload_type, self.base + BUNDLE_BLOCKS, self.parent)
    }

    pub fn finish(self) -> Result<Bundle> {
        let ((content, records), (frames, views)) = (self.records.finish()?, self.views.finish()?);
        let table = Table { marks: self.marks, views, records };
        Ok(Bundle { base: self.base, content, side: side::encode(&table, &frames), marks: table.marks })
    }
}

impl Bundle {
    /// Files that are there must hold the same blocks, in any framing.
    pub async fn put(&self, folder: &Folder, may_replace: bool) -> Result<()> {
        let (base, name) = (self.base, bundle_name(self.base));
        let same_blocks = |theirs: &Bytes| {
            let hashes = dbin::Reader::new(&name, theirs)?.map(|block| Ok(hash_of(&block?.place.id)));
            let ours = self.marks.iter().filter_map(|mark| mark.block.as_ref()).map(|block| &block.hash);
            anyhow::Ok(hashes.collect::<Result<Vec<_>>>()?.iter().eq(ours))
        };
        let agrees = |theirs: &Bytes| same_blocks(theirs).unwrap_or(false);
        folder.file(&name).put_agreeing(base, &self.content, may_replace, agrees).await?;
        if self.marks.is_empty() {
            return Ok(());
        }
        // The blocks are about to leave the store, so all of the file must be sound.
        let agrees = |theirs: &Bytes| {
            side::parse(theirs).is_some_and(|Side { table, views_offset }| {
                table.marks == self.marks
                    && table.views.unpack(&theirs[views_offset as usize..], 0..table.marks.len()).is_ok()
            })
        };
        folder.file(&side_name(base)).put_agreeing(base, &self.side, may_replace, agrees).await.map(drop)
    }
}
