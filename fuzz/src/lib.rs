//! What must hold for any input to weir's parsers. `make fuzz` searches for an exception, and the tests try a few.
//!
//! A target behind a checksum seals its input first, since no search would get past it.

mod blocks;
mod cursors;
#[cfg(test)]
mod findings;
mod records;
mod side;
mod specs;
#[cfg(test)]
mod tries;

pub struct Target {
    pub name: &'static str,
    /// Panics if the parser misbehaves. It gives `None` for input that was refused.
    pub check: fn(&[u8]) -> Option<()>,
    /// Valid inputs.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 11] = [
    Target { name: "fire", check: blocks::fire, seeds: blocks::fire_seeds },
    Target { name: "dbin", check: blocks::dbin, seeds: blocks::dbin_seeds },
    Target { name: "block", check: blocks::block, seeds: blocks::block_seeds },
    Target { name: "rows", check: blocks::rows, seeds: blocks::rows_seeds },
    Target { name: "side", check: side::side, seeds: side::seeds },
    Target { name: "records", check: records::records, seeds: records::seeds },
    Target { name: "cursor", check: cursors::own, seeds: cursors::own_seeds },
    Target { name: "firehose-cursor", check: cursors::firehose, seeds: cursors::firehose_seeds },
    Target { name: "spec", check: specs::spec, seeds: specs::spec_seeds },
    Target { name: "sink-spec", check: specs::sink, seeds: specs::sink_seeds },
    Target { name: "filter", check: specs::filter, seeds: specs::filter_seeds },
];

fn texts(texts: &[&str]) -> Vec<Vec<u8>> {
    texts.iter().map(|text| text.as_bytes().into()).collect()
}
