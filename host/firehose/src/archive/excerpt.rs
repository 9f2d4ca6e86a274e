//! A part of a stream's catalogue, with which a worker reads those messages from the archive.

use std::ops::Range;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use weir_stream::{Archive, Status};

use super::bundle::BUNDLE_BLOCKS;
use super::catalogue::{Catalogue, Run};
use super::files::Location;
use super::reader::Shelf;

#[derive(Clone, Serialize, Deserialize)]
pub struct Excerpt {
    pub location: Location,
    pub sequences: Range<u64>,
    /// The heights of the bundles that hold them.
    pub blocks: Range<u64>,
    /// The same only for the same messages.
    pub key: String,
    payload_type: String,
    bundles: Vec<Run>,
    indexes: Vec<Run>,
}

impl Excerpt {
    pub(super) fn new(catalogue: &Catalogue, status: &Status, from: u64, heights: u64) -> Option<Self> {
        let (runs, limit) = (catalogue.bundles.from(from), status.first_stored);
        let first = runs.first().filter(|run| run.first <= from)?.block;
        let blocks = first..(first / heights + 1) * heights;
        let (own, later) = runs.split_at(runs.partition_point(|run| run.block < blocks.end));
        let last = own.last().filter(|last| last.end <= limit)?;
        if last.block + BUNDLE_BLOCKS < blocks.end && later.is_empty() {
            return None;
        }
        let indexes: Vec<Run> =
            catalogue.indexes.from(from).iter().take_while(|index| index.first < last.end).cloned().collect();
        // An index is checked against the bundle that it ends in.
        let beyond = indexes.last().filter(|index| index.end > last.end);
        let beyond = beyond.and_then(|index| catalogue.bundles.holding(index.end - 1));
        Some(Self {
            location: Location { place: catalogue.home.place.clone(), folder: catalogue.home.folder.clone() },
            sequences: from..last.end,
            key: format!("{from:010}-{:010}.{}", last.end - 1, const_hex::encode(&last.digest)),
            payload_type: status.schema.payload_type.clone(),
            bundles: own.iter().chain(beyond).cloned().collect(),
            blocks,
            indexes,
        })
    }

    pub fn open(&self) -> Result<impl Archive + use<>> {
        let catalogue = Catalogue::of(self.bundles.clone(), self.indexes.clone());
        Ok(Shelf::detached(self.location.open()?, catalogue, &self.payload_type, self.sequences.end))
    }
}
