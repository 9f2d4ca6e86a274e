//! `eth_call` for plugins: pinned to a block's hash, batched, and cached for good.

use std::collections::HashMap;
use std::sync::Arc;

use alloy_primitives::keccak256;
use anyhow::{Context, Result, bail};
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use weir_stream::{Area, BlockRef, Space, Store};

use super::client::Client;
use super::endpoint::Call;
use super::health::backoff;
use super::hex::{Data, Fixed};
use super::json::Header;
use super::refusal::Cause;
use crate::SourceOptions;

/// The first byte of a cached outcome.
const RETURNED: u8 = 1;
const REVERTED: u8 = 2;
/// How often an error that is not known to pass is tried before the plugin halts.
const TRIES: u32 = 5;

/// The return data, or the revert data.
type Outcome = Result<Vec<u8>, Vec<u8>>;

pub struct EthCaller {
    client: Arc<Client>,
    store: Store,
    space: Space,
    runtime: Handle,
}

impl EthCaller {
    pub(crate) fn new(urls: &[String], options: &SourceOptions, store: &Store, space: Space) -> Result<Self> {
        let client = Client::shared(urls, options, space)?;
        Ok(Self { client, store: store.clone(), space, runtime: Handle::try_current()? })
    }

    /// Runs each `(to, data)` on the state after `block`. It blocks, and waits out rate limits and outages
    /// until `stop`. It fails if the block was orphaned, or no endpoint has its state.
    pub fn call(
        &self,
        block: &BlockRef,
        requests: &[([u8; 20], Vec<u8>)],
        stop: &CancellationToken,
    ) -> Result<Vec<Outcome>> {
        let hash = const_hex::encode_prefixed(&block.hash);
        let key = |(to, data): &([u8; 20], Vec<u8>)| {
            self.space.key(&[b"c", &keccak256([&block.hash[..], to, data].concat())[..]].concat())
        };
        let keys: Vec<Vec<u8>> = requests.iter().map(key).collect();
        let mut known: HashMap<&[u8], Outcome> = HashMap::new();
        let mut missing: HashMap<&[u8], Call> = HashMap::new();
        for (key, (to, data)) in keys.iter().zip(requests) {
            match self.store.get(Area::State, key)?.as_deref().and_then(<[u8]>::split_first) {
                Some((&RETURNED, data)) => _ = known.insert(key, Ok(data.into())),
                Some((&REVERTED, data)) => _ = known.insert(key, Err(data.into())),
                _ => {
                    let (to, data) = (Fixed(*to), const_hex::encode_prefixed(data));
                    let params = format!(r#"{{"to":"{to}","data":"{data}"}},{{"blockHash":"{hash}"}}"#);
                    missing.insert(key, Call { method: "eth_call", params });
                }
            }
        }
        if !missing.is_empty() {
            let mut fetched = Vec::new();
            let ended = self.runtime.block_on(stop.run_until_cancelled(self.fetch(block, missing, &mut fetched)));
            // What was answered is kept even if the rest failed, so that no call is made twice.
            let mut txn = self.store.begin();
            for (key, outcome) in fetched {
                let (kind, data) = outcome.as_ref().map_or_else(|data| (REVERTED, data), |data| (RETURNED, data));
                txn.put(Area::State, key.to_vec(), [&[kind], &data[..]].concat());
                known.insert(key, outcome);
            }
            txn.commit()?;
            ended.context("the plugin was stopped during eth_call")??;
        }
        keys.iter().map(|key| known.get(&key[..]).cloned().context("eth_call gave no answer")).collect()
    }

    async fn fetch<'a>(
        &self,
        block: &BlockRef,
        missing: HashMap<&'a [u8], Call>,
        fetched: &mut Vec<(&'a [u8], Outcome)>,
    ) -> Result<()> {
        let number = block.number;
        let (mut keys, mut calls): (Vec<_>, Vec<_>) = missing.into_iter().unzip();
        for faults in 0.. {
            let answers = self.client.all::<Data>(&calls).await?;
            let (mut open, mut refusal) = (Vec::new(), None);
            for ((key, call), answer) in keys.into_iter().zip(calls).zip(answers) {
                match answer {
                    Ok(Some(Data(data))) => fetched.push((key, Ok(data))),
                    Err(it) if it.cause == Cause::Reverted => fetched.push((key, Err(revert_data(&it.data)))),
                    other => {
                        refusal = other.err().or(refusal);
                        open.push((key, call));
                    }
                }
            }
            if open.is_empty() {
                break;
            }
            (keys, calls) = open.into_iter().unzip();
            let canonical = self.client.get::<Header>(Call::block_at(number, false)).await?;
            if canonical.is_some_and(|header| header.hash.0[..] != block.hash) {
                bail!("eth_call cannot run on block {number}, which a reorg has removed");
            }
            match refusal {
                Some(it) if it.cause == Cause::NoState => bail!(
                    "the endpoint no longer has the state of block {number}: {it}\n\
                     help: eth_call on old blocks needs an archive node"
                ),
                Some(it)
                    if faults >= TRIES
                        && canonical.is_some()
                        && !matches!(it.cause, Cause::NoBlock | Cause::TooMuch) =>
                {
                    bail!(
                        "eth_call failed on block {number}: {it}\nhelp: the endpoint must take eth_call with a block hash (EIP-1898)"
                    )
                }
                _ => {}
            }
            self.client.shun(self.client.leader());
            sleep(backoff(faults)).await;
        }
        Ok(())
    }
}

/// Nodes put it in the error's `data`, some after a word and some a level down.
fn revert_data(data: &Value) -> Vec<u8> {
    let text = data.as_str().or(data["data"].as_str()).unwrap_or_default();
    text.rsplit(' ').next().and_then(|hex| const_hex::decode(hex).ok()).unwrap_or_default()
}
