//! Which version runs now, which is on probation, and which ran each range of steps.

use weir_stream::Mark;

/// A version ran the steps from `first_step` up to the next range's.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Range {
    #[prost(uint32, tag = "1")]
    pub version: u32,
    #[prost(uint64, tag = "2")]
    pub first_step: u64,
    /// The first output message that it could write.
    #[prost(uint64, tag = "3")]
    pub first_sequence: u64,
    /// Progress when it took over.
    #[prost(message, required, tag = "4")]
    pub after: Mark,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Lineup {
    /// Never empty. The last is the current version's.
    #[prost(message, repeated, tag = "1")]
    pub ranges: Vec<Range>,
    /// Runs the next step, and takes over if that passes.
    #[prost(uint32, optional, tag = "2")]
    pub candidate: Option<u32>,
}

impl Lineup {
    pub fn new(version: u32) -> Self {
        Self { ranges: vec![Range { version, ..Range::default() }], candidate: None }
    }

    pub fn current(&self) -> u32 {
        self.ranges.last().map_or(0, |range| range.version)
    }

    /// After a rollback the current version runs the new steps, so its range starts at the cut.
    pub fn cut(&mut self, steps: u64, sequence: u64, kept: &Mark) {
        for range in self.ranges.iter_mut().filter(|range| range.first_step >= steps) {
            (range.first_step, range.first_sequence) = (steps, sequence);
            range.after.lower(kept);
        }
    }
}
