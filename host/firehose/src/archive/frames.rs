//! Items compressed as a run of zstd frames. Any decoder reads the run as one stream,
//! while a [`Layout`] lets weir fetch and decompress only the items that it needs.

use std::ops::Range;

use anyhow::{Result, ensure};
use bytes::Bytes;
use zstd::bulk::{Compressor, Decompressor};

/// Higher levels save a few percent of space for twice the time.
const LEVEL: i32 = 1;

/// All are running totals.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Layout {
    #[prost(uint64, repeated, tag = "1")]
    item_ends: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    frame_items: Vec<u64>,
    #[prost(uint64, repeated, tag = "3")]
    frame_ends: Vec<u64>,
}

fn start(ends: &[u64], index: usize) -> u64 {
    index.checked_sub(1).map_or(0, |before| ends[before])
}

/// The frames that hold some items.
#[derive(Clone)]
pub struct Extent {
    pub bytes: Range<u64>,
    /// All the items in those frames.
    pub items: Range<usize>,
}

impl Layout {
    pub fn holds(&self, count: usize) -> bool {
        // With room to add to any of them.
        let is_sound = |ends: &&Vec<u64>| ends.is_sorted() && ends.last() <= Some(&(u64::MAX / 2));
        (self.item_ends.len(), self.frame_items.last()) == (count, Some(&(count as u64)))
            && self.frame_items.len() == self.frame_ends.len()
            && [&self.item_ends, &self.frame_items, &self.frame_ends].iter().all(is_sound)
    }

    /// The fewest whole frames that hold `item`, and `budget` bytes from it on.
    pub fn extent(&self, item: usize, budget: u64) -> Extent {
        let limit = start(&self.item_ends, item) + budget;
        let last = self.item_ends.partition_point(|end| *end < limit).clamp(item, self.item_ends.len() - 1);
        self.covering(item..last + 1)
    }

    pub fn covering(&self, items: Range<usize>) -> Extent {
        let frame_of = |item: usize| self.frame_items.partition_point(|end| *end <= item as u64);
        let (first, last) = (frame_of(items.start), frame_of(items.end - 1));
        Extent {
            bytes: start(&self.frame_ends, first)..self.frame_ends[last],
            items: start(&self.frame_items, first) as usize..self.frame_items[last] as usize,
        }
    }

    /// Decompresses the frames that cover `items`, checks their sums, and returns those items.
    pub fn unpack(&self, frames: &[u8], items: Range<usize>) -> Result<Vec<Bytes>> {
        let all = self.covering(items.clone()).items;
        let offset = |item| (start(&self.item_ends, item) - start(&self.item_ends, all.start)) as usize;
        let mut raw = Vec::new();
        raw.try_reserve_exact(offset(all.end))?;
        Decompressor::new()?.decompress_to_buffer(frames, &mut raw)?;
        let raw = Bytes::from(raw);
        ensure!(raw.len() == offset(all.end), "a frame is too short");
        Ok(items.map(|item| raw.slice(offset(item)..offset(item + 1))).collect())
    }
}

pub struct Packer {
    compressor: Compressor<'static>,
    frame_bytes: usize,
    raw: Vec<u8>,
    out: Vec<u8>,
    layout: Layout,
}

impl Packer {
    /// A frame ends with the item that brings it to `frame_bytes`.
    pub fn new(frame_bytes: usize) -> Result<Self> {
        let mut compressor = Compressor::new(LEVEL)?;
        compressor.include_checksum(true)?;
        Ok(Self { compressor, frame_bytes, raw: Vec::new(), out: Vec::new(), layout: Layout::default() })
    }

    /// Adds the item that `write` appends.
    pub fn push(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
        let (before, ends) = (self.raw.len(), &mut self.layout.item_ends);
        write(&mut self.raw);
        ends.push(start(ends, ends.len()) + (self.raw.len() - before) as u64);
        if self.raw.len() >= self.frame_bytes { self.end_frame() } else { Ok(()) }
    }

    pub fn end_frame(&mut self) -> Result<()> {
        let items = self.layout.item_ends.len() as u64;
        if self.layout.frame_items.last() != Some(&items) {
            self.out.append(&mut self.compressor.compress(&self.raw)?);
            self.raw.clear();
            self.layout.frame_items.push(items);
            self.layout.frame_ends.push(self.out.len() as u64);
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<(Bytes, Layout)> {
        self.end_frame()?;
        Ok((self.out.into(), self.layout))
    }
}
