//! What a node gives its plugins to run in.

use std::sync::Arc;

use anyhow::Result;
use tokio_util::sync::CancellationToken;
use weir_stream::{Chain, Store};

use crate::{Caller, Crews, Loader, Logs, Pace, Settings};

/// Gives what runs `eth-call` for a plugin with these inputs.
pub type Callers = dyn Fn(&[String]) -> Result<Arc<dyn Caller>> + Send + Sync;

/// What a plugin runs in.
#[derive(Clone)]
pub struct Environment {
    pub store: Store,
    pub loader: Arc<dyn Loader>,
    pub chains: Vec<Arc<dyn Chain>>,
    pub callers: Option<Arc<Callers>>,
    pub crews: Option<Arc<Crews>>,
    pub logs: Logs,
    pub pace: Pace,
    /// Interrupts a running step, which then leaves nothing behind.
    pub stop: CancellationToken,
}

impl Environment {
    pub fn new(store: Store, loader: Arc<dyn Loader>, chains: Vec<Arc<dyn Chain>>) -> Self {
        Self {
            store,
            loader,
            chains,
            callers: None,
            crews: None,
            logs: Logs::default(),
            pace: Pace::default(),
            stop: CancellationToken::new(),
        }
    }

    pub(crate) fn caller(&self, settings: &Settings, inputs: &[String]) -> Result<Option<Arc<dyn Caller>>> {
        self.callers.as_ref().filter(|_| settings.allow_eth_call).map(|callers| callers(inputs)).transpose()
    }
}
