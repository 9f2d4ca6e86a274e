//! A plugin's recent log lines.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

const KEPT_LINES: usize = 1000;
const KEPT_LINE_BYTES: usize = 8 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LogLine {
    /// Counts the plugin's lines since the node started.
    pub number: u64,
    /// Microseconds since the Unix epoch.
    pub time: i64,
    pub block: Option<u64>,
    pub level: Level,
    pub message: String,
}

impl LogLine {
    /// The rest is filled in when the line is kept.
    pub fn new(level: Level, message: &str) -> Self {
        let message = message[..message.floor_char_boundary(KEPT_LINE_BYTES)].into();
        Self { number: 0, time: 0, block: None, level, message }
    }
}

/// The newest lines, in memory.
#[derive(Clone, Default)]
pub struct Logs(Arc<Mutex<VecDeque<LogLine>>>);

impl Logs {
    pub(crate) fn keep(&self, block: Option<u64>, new: impl IntoIterator<Item = LogLine>) {
        for line in new {
            let mut lines = self.0.lock();
            let number = lines.back().map_or(0, |last| last.number + 1);
            if lines.len() == KEPT_LINES {
                lines.pop_front();
            }
            lines.push_back(LogLine { number, time: weir_stream::now_micros(), block, ..line });
        }
    }

    /// The kept lines from number `from` on.
    pub fn since(&self, from: u64) -> Vec<LogLine> {
        self.0.lock().iter().filter(|line| line.number >= from).cloned().collect()
    }
}
