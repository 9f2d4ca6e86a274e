//! Answers to `eth-call`, kept beside the fixtures so that a test needs no endpoint.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use alloy_primitives::Bytes;
use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;
use weir_runtime::Caller;
use weir_sources::{EthCaller, SourceConfig};
use weir_stream::{BlockRef, Space, Store};

use crate::embedded::write;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Answers {
    version: u32,
    /// By block number, contract and calldata. A test's forks keep their blocks' numbers.
    calls: BTreeMap<String, Result<Bytes, Bytes>>,
}

pub struct RecordedCalls {
    path: PathBuf,
    answers: Mutex<Answers>,
    endpoint: Option<(Arc<EthCaller>, TempDir)>,
    /// A made-up chain has no contracts, so every call reverts.
    is_synthetic: bool,
}

impl RecordedCalls {
    pub fn open(path: PathBuf, url: Option<&str>, is_synthetic: bool) -> Result<Self> {
        let mut answers = Answers { version: VERSION, calls: BTreeMap::new() };
        if path.exists() {
            answers =
                serde_json::from_slice(&fs::read(&path)?).with_context(|| format!("cannot read {}", path.display()))?;
            ensure!(
                answers.version == VERSION,
                "{} is of another version of weir\nhelp: delete it, and pass --rpc",
                path.display()
            );
        }
        let connect = |url: &str| {
            let folder = tempfile::tempdir()?;
            let specs = vec![format!("evm-rpc:{}", url.trim_start_matches("evm-rpc:"))];
            let config = SourceConfig { specs, ..SourceConfig::default() };
            let caller = weir_sources::eth_caller(&config, &Store::open(folder.path())?, Space::random())?;
            anyhow::Ok((caller.context("--rpc takes an endpoint's URL")?, folder))
        };
        Ok(Self { path, answers: answers.into(), endpoint: url.map(connect).transpose()?, is_synthetic })
    }
}

impl Caller for RecordedCalls {
    fn call(
        &self,
        block: &BlockRef,
        requests: &[([u8; 20], Vec<u8>)],
        stop: &CancellationToken,
    ) -> Result<Vec<Result<Vec<u8>, Vec<u8>>>> {
        let key = |(to, data): &([u8; 20], Vec<u8>)| {
            format!("{} {} {}", block.number, const_hex::encode_prefixed(to), const_hex::encode_prefixed(data))
        };
        let mut answers = self.answers.lock();
        let missing: Vec<_> =
            requests.iter().filter(|request| !answers.calls.contains_key(&key(request))).cloned().collect();
        match (missing.first(), &self.endpoint) {
            (Some(_), Some((endpoint, _))) => {
                let fetched = endpoint
                    .call(block, &missing, stop)?
                    .into_iter()
                    .map(|answer| answer.map(Into::into).map_err(Into::into));
                answers.calls.extend(missing.iter().map(key).zip(fetched));
                write(&self.path, serde_json::to_vec_pretty(&*answers)?)?;
            }
            (Some(first), None) if !self.is_synthetic => {
                bail!(
                    "the fixtures have no answer to the eth-call `{}`\nhelp: pass --rpc URL once, to record it",
                    key(first)
                )
            }
            _ => {}
        }
        let answer = |request| answers.calls.get(&key(request)).cloned().unwrap_or(Err(Bytes::new()));
        Ok(requests.iter().map(|request| answer(request).map(Into::into).map_err(Into::into)).collect())
    }
}
