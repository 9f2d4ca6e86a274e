//! How many replies must agree that a stretch has no logs, given what has been seen of the nodes behind a URL.

use parking_lot::Mutex;

/// While no node has been seen to lag.
pub const AGREEING_IN_TRUST: u32 = 2;
/// Once one has, the chance that is left to each stretch of having only been answered by such nodes.
const RISK: f64 = 1e-6;
/// Doubt ends after this many ranges with no sign of lag.
const DOUBTED_RANGES: u32 = 100;

#[derive(Default)]
pub struct Doubt(Mutex<Level>);

#[derive(Default)]
struct Level {
    agreeing: u32,
    ranges_left: u32,
}

impl Doubt {
    /// Notes that `lagging` of `asked` answers came from nodes that are behind. Few answers say little about the share.
    pub fn observe(&self, lagging: usize, asked: usize) {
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
