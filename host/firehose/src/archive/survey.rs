//! Finding what an archive holds, from few of its links and with no listing.
//!
//! Links have no holes, so a binary search finds the last. Where two are as many messages apart as
//! heights, every bundle between them is full, and its sequences follow by arithmetic.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};

use super::bundle::{BUNDLE_BLOCKS, base_of};
use super::catalogue::Run;
use super::link::Link;

/// On a chain that skips heights, many links are needed.
const READS_AT_ONCE: usize = 32;

/// Consecutive bundles. The first and the last are not presumed.
#[derive(Default)]
pub struct Stretch {
    pub(super) runs: Vec<Run>,
    pub(super) last: Link,
}

impl Stretch {
    pub(super) fn push(&mut self, link: Link) {
        self.runs.extend((link.run.first < link.run.end).then(|| link.run.clone()));
        self.last = link;
    }

    pub fn last_block(&self) -> &weir_stream::Mark {
        &self.last.last
    }
}

/// The bundles from the one at `low` on that lie below block `end`. `find` gives the link at a base.
pub async fn survey<Found>(low: u64, end: u64, find: impl Fn(u64) -> Found) -> Result<Option<Stretch>>
where
    Found: Future<Output = Result<Option<Link>>>,
{
    let (mut there, mut absent) = (low, base_of(end));
    let Some(first) = find(low).await?.filter(|_| low < absent) else { return Ok(None) };
    let mut links = BTreeMap::from([(low, first)]);
    while absent - there > BUNDLE_BLOCKS {
        let middle = base_of(there.midpoint(absent));
        match find(middle).await? {
            Some(link) => (there, _) = (middle, links.insert(middle, link)),
            None => absent = middle,
        }
    }
    loop {
        let neighbours = links.iter().zip(links.iter().skip(1));
        let unclear = neighbours.filter(|((low, a), (high, b))| {
            *high - *low > BUNDLE_BLOCKS && b.run.first.checked_sub(a.run.end) != Some(*high - *low - BUNDLE_BLOCKS)
        });
        let middles: Vec<u64> = unclear.map(|((low, _), (high, _))| base_of(low.midpoint(*high))).collect();
        if middles.is_empty() {
            break;
        }
        let found: Vec<_> = stream::iter(middles.clone()).map(&find).buffered(READS_AT_ONCE).collect().await;
        for (base, link) in middles.into_iter().zip(found) {
            links.insert(base, link?.with_context(|| format!("the link of bundle {base} is missing"))?);
        }
    }
    let history = links[&there].run.digest.clone();
    let (mut stretch, mut next) = (Stretch::default(), (low, links[&low].run.first));
    for (base, link) in links {
        while next.0 < base {
            let ((block, first), digest) = (next, history.clone());
            next = (block + BUNDLE_BLOCKS, first + BUNDLE_BLOCKS);
            stretch.runs.push(Run { first, end: next.1, block, digest, is_presumed: true, ..Run::default() });
        }
        ensure!((link.run.block, link.run.first) == next, "the link of bundle {base} does not follow those before it");
        next = (base + BUNDLE_BLOCKS, link.run.end);
        stretch.push(link);
    }
    Ok(Some(stretch))
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Checks a survey of bundles of these sizes, and returns how many links it read.
    fn reads_for(sizes: &[u64], end: u64) -> usize {
        let mut runs: Vec<Run> = Vec::new();
        for (size, block) in sizes.iter().zip((500..).step_by(100)) {
            let first = runs.last().map_or(0, |run| run.end);
            runs.push(Run { first, end: first + size, block, ..Run::default() });
        }
        let reads = Cell::new(0);
        let find = |base: u64| {
            reads.set(reads.get() + 1);
            let run = runs.get((base as usize - 500) / 100).cloned();
            std::future::ready(Ok(run.map(|run| Link { run, ..Link::default() })))
        };
        let stretch = futures::executor::block_on(survey(500, end, find)).unwrap().unwrap_or_default();
        let place = |run: &Run| (run.block, run.first, run.end);
        let wanted = runs.iter().filter(|run| run.first < run.end && run.block + 100 <= end);
        assert!(stretch.runs.iter().map(place).eq(wanted.map(place)), "{sizes:?} below {end}");
        reads.get()
    }

    #[test]
    fn twenty_million_blocks_take_a_few_dozen_reads() {
        let mut sizes = vec![100; 200_000];
        sizes[0] = 37;
        assert!(reads_for(&sizes, 21_000_000) <= 19);
        sizes[123_456] = 99;
        assert!(reads_for(&sizes, 21_000_000) <= 36);
    }

    #[test]
    fn any_gaps_and_bounds_give_the_right_sequences() {
        for pattern in 0..3_usize.pow(6) {
            let sizes: Vec<u64> = (0..6).map(|digit| [100, 98, 0][pattern / 3_usize.pow(digit) % 3]).collect();
            for end in [0, 599, 600, 950, 5000] {
                reads_for(&sizes, end);
            }
        }
        reads_for(&[], 5000);
    }
}
