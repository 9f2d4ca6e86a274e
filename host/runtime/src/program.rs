//! What the runner needs of a plugin's code. The sandbox implements it, and so does the simulation.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use weir_stream::{BlockRef, Mark};

use crate::{LogLine, Manifest, State};

/// What one version of a plugin is loaded with, besides its module.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub params: BTreeMap<String, String>,
    pub allow_eth_call: bool,
    pub limits: Limits,
    /// The URL of the queue whose workers run its history, with `${VAR}` unexpanded.
    #[serde(default)]
    pub queue: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub memory_mib: u32,
    /// Wall-clock time for one step, less the time spent waiting for `eth-call`.
    pub step_ms: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { memory_mib: 256, step_ms: 10_000 }
    }
}

/// Turns a module's bytes into a program.
pub trait Loader: Send + Sync {
    /// It blocks while compiling.
    fn load(&self, module: &[u8], settings: &Settings) -> Result<Arc<dyn Program>>;
}

/// A compiled module with its settings.
pub trait Program: Send + Sync {
    fn manifest(&self) -> &Manifest;

    /// Something to run steps on, one at a time.
    fn guest(self: Arc<Self>) -> Box<dyn Guest>;
}

/// Each method returns a `weir.v1.Records` message, which the runner still has to check.
pub trait Guest: Send {
    fn process(&mut self, step: &Step, call: &mut Call) -> Result<Bytes, Fault>;
    fn invalidate(&mut self, invalidation: &Invalidation, call: &mut Call) -> Result<Bytes, Fault>;
}

/// Runs `eth-call` for a plugin. It retries passing faults itself, so an error halts the plugin.
pub trait Caller: Send + Sync {
    /// Gives each request's return data, or its revert data.
    fn call(
        &self,
        block: &BlockRef,
        requests: &[([u8; 20], Vec<u8>)],
        stop: &CancellationToken,
    ) -> Result<Vec<Result<Vec<u8>, Vec<u8>>>>;
}

/// What the host lends to a guest for one call.
#[derive(Default)]
pub struct Call {
    /// `None` while steps run side by side. A guest that then needs it fails with [`Fault::NeedsState`].
    pub state: Option<Box<State>>,
    pub caller: Option<Arc<dyn Caller>>,
    pub logs: Vec<LogLine>,
    pub stop: Option<Arc<CancellationToken>>,
}

/// All that the inputs hold for one block, or one pushed request.
#[derive(Debug, Clone)]
pub struct Step {
    pub mark: Mark,
    pub items: Vec<Item>,
}

#[derive(Debug, Clone)]
pub struct Item {
    pub input: u32,
    pub sequence: u64,
    pub data: Bytes,
}

/// One page of what a rollback removed from the plugin's own stream.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Invalidation {
    #[prost(uint32, tag = "1")]
    pub input: u32,
    #[prost(uint64, tag = "2")]
    pub sequence: u64,
    #[prost(message, required, tag = "3")]
    pub kept: Mark,
    #[prost(message, repeated, tag = "4")]
    pub voided: Vec<Voided>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Voided {
    #[prost(uint64, tag = "1")]
    pub sequence: u64,
    #[prost(message, required, tag = "2")]
    pub mark: Mark,
    #[prost(bytes = "bytes", tag = "3")]
    pub records: Bytes,
}

/// Why a call gave no records.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The same input would fail again.
    #[error("{0}")]
    Failed(String),
    /// It ran out of time or of instances, which a busy machine can cause.
    #[error("{0}")]
    Passing(String),
    #[error("it needs its state")]
    NeedsState,
    #[error("it was stopped")]
    Stopped,
}
