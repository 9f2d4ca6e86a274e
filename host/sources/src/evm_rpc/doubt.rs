//! Looks for nodes that lag behind a URL, and says how many replies must then agree that a stretch has no logs.

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use serde::de::IgnoredAny;

use super::endpoint::Call;
use super::hex::Quantity;
use super::json::Outline;
use super::logs::LogsLoader;
use super::range::logs_call;

/// While no node has been seen to lag.
pub const AGREEING_IN_TRUST: u32 = 2;
/// Once one has, the chance that is left to each stretch of having only been answered by such nodes.
const RISK: f64 = 1e-6;
/// Doubt ends after this many ranges with no sign of lag.
const DOUBTED_RANGES: u32 = 100;
/// How far back a block with logs is looked for, and how often `eth_getLogs` is asked for one of them.
const SAMPLE_BLOCKS: u64 = 8;
const SAMPLES: usize = 16;
const HEIGHT_SAMPLES: usize = 32;

#[derive(Default)]
pub struct Doubt(Mutex<Level>);

#[derive(Default)]
struct Level {
    agreeing: u32,
    ranges_left: u32,
}

impl Doubt {
    /// Notes that `lagging` of `asked` answers came from nodes that are behind. Few answers say little about the share.
    fn observe(&self, lagging: usize, asked: usize) {
        if lagging > 0 {
            let share = ((lagging + 1) as f64 / (asked + 2) as f64).max(0.5);
            let mut level = self.0.lock();
            *level = Level { agreeing: level.agreeing.max(RISK.log(share).ceil() as u32), ranges_left: DOUBTED_RANGES };
        }
    }

    /// Notes one answer from a node that is behind, and one from a node that is not.
    pub fn raise(&self) {
        self.observe(1, 2);
    }

    pub fn count_range(&self) {
        let mut level = self.0.lock();
        *level = match level.ranges_left {
            0 | 1 => Level::default(),
            left => Level { ranges_left: left - 1, ..*level },
        };
    }

    pub fn agreeing(&self) -> u32 {
        self.0.lock().agreeing.max(AGREEING_IN_TRUST)
    }
}

/// Checks that whatever answers `eth_getLogs` has the logs of the blocks near `last`. A witness cannot show that
/// if a gateway sends each call of a batch its own way, or if a node indexes logs later than it takes blocks.
pub async fn check_index(loader: &LogsLoader, last: u64) -> Result<()> {
    let blocks = &loader.blocks;
    let mut found = None;
    for heights in [last..last + 1, last.saturating_sub(SAMPLE_BLOCKS)..last] {
        if found.is_none() {
            found = blocks.outlines(heights).await?.into_iter().flatten().rfind(Outline::has_bloom);
        }
    }
    let Some((header, logs)) = blocks.of(found.into_iter().collect()).await?.pop() else { return Ok(()) };
    let Some(log) = logs.first() else { return Ok(()) };
    let number = header.number.0;
    let sample = logs_call(number, number, &format!(r#","address":["{}"]"#, log.address));
    let answers = blocks.client.all::<Vec<IgnoredAny>>(&vec![sample; SAMPLES]).await?;
    let empty = answers.iter().filter(|answer| matches!(answer, Ok(Some(logs)) if logs.is_empty())).count();
    ensure!(
        empty < SAMPLES,
        "eth_getLogs finds nothing in block {number}, which has logs\nhelp: wait for the node to index them, or add another endpoint"
    );
    loader.doubt.observe(empty, SAMPLES);
    Ok(())
}

/// Looks for a node that has not reached block `number`.
pub async fn check_heights(loader: &LogsLoader, number: u64) -> Result<()> {
    let heights = loader.blocks.client.all::<Quantity>(&vec![Call::new("eth_blockNumber", ""); HEIGHT_SAMPLES]).await?;
    let lagging = heights.iter().filter(|height| matches!(height, Ok(Some(height)) if height.0 < number)).count();
    loader.doubt.observe(lagging, HEIGHT_SAMPLES);
    Ok(())
}
