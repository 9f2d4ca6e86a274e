//! What a source, a plugin or a sink is doing, for `weir status`.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// It has not yet compared what is stored with the world outside.
    #[default]
    Starting,
    Running,
    /// It failed in a way that may pass, and will try again.
    Retrying,
    /// It stopped at its last good position, and needs an operator.
    Halted,
    Paused,
    /// It reached the end of its range.
    Done,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Report {
    pub state: Phase,
    /// Why it is retrying or halted. It holds no secret.
    pub error: Option<String>,
    /// For a source, the newest block known upstream.
    pub upstream_head: Option<u64>,
    /// For a reader, the block through which its work is done.
    pub block: Option<u64>,
    /// For a reader, the next sequence that it needs.
    pub position: Option<u64>,
    /// Whatever else this kind of part has to show.
    pub detail: serde_json::Map<String, serde_json::Value>,
}

/// A shared [`Report`]: the part writes it, and the node watches it.
#[derive(Debug, Clone, Default)]
pub struct Activity(Arc<watch::Sender<Report>>);

impl Activity {
    pub fn update(&self, change: impl FnOnce(&mut Report)) {
        self.0.send_modify(change);
    }

    /// Enters a phase that has no error.
    pub fn enter(&self, state: Phase) {
        self.update(|report| (report.state, report.error) = (state, None));
    }

    /// Enters [`Phase::Retrying`] or [`Phase::Halted`].
    pub fn fail(&self, state: Phase, error: &anyhow::Error) {
        self.update(|report| (report.state, report.error) = (state, Some(format!("{error:#}"))));
    }

    pub fn report(&self) -> Report {
        self.0.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Report> {
        self.0.subscribe()
    }
}
